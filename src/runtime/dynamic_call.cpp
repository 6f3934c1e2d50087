#include "runtime/dynamic_call.h"

#include <algorithm>

#include "array/memory_quota.h"

namespace regraft {

Kernel kernel_for(const Backend& backend, const KernelRequest& request) {
  const auto is_empty = [](const Type& type) { return type.element_count() == 0; };
  if (std::ranges::all_of(request.outputs, is_empty)) return {[](const Buffers&) {}};
  return backend.make_kernel(request);
}

void call_kernel(const Kernel& kernel, const std::vector<Array>& inputs, std::vector<Array>& outputs) {
  std::vector<const void*> sources;
  std::vector<void*> destinations;
  for (const Array& input : inputs) sources.push_back(input.data());
  for (Array& output : outputs) destinations.push_back(output.mutable_data());
  Array scratch;
  if (kernel.scratch_bytes > 0) scratch = Array::empty(DType::uint8, {static_cast<int64_t>(kernel.scratch_bytes)});
  if (MemoryQuota::DryRun::applies()) return;
  kernel.run({sources.data(), destinations.data(), scratch.mutable_data()});
}

bool DynamicCall::is_set_up_for(const std::vector<Array>& inputs) const {
  return std::ranges::equal(key_, inputs, [](const auto& key, const Array& input) {
    return key.first == input.shape() && (!key.second || key.second == input);
  });
}

void DynamicCall::set_up(const Backend& backend, const OpDef& op, const Params& params,
                         const std::vector<Array>& inputs) {
  key_.clear();
  std::vector<Facts> facts;
  for (const Array& input : inputs) {
    facts.push_back({Type::of(input), op.shape_operands.contains(facts.size()) ? input.clone() : Array()});
  }
  std::vector<const Facts*> operands;
  for (const Facts& each : facts) operands.push_back(&each);
  const Types types = op.infer(InferArgs(operands, params));

  outputs_.clear();
  for (const Type& type : types) outputs_.emplace_back(type.dtype, type.static_shape());
  if (op.kind != OpKind::view) kernel_ = kernel_for(backend, {op, params, operands, types});
  for (size_t i = 0; i < inputs.size(); ++i) key_.emplace_back(inputs[i].shape(), facts[i].known);
}

std::vector<Array> DynamicCall::operator()(const Backend& backend, const OpDef& op, const Params& params,
                                           const std::vector<Array>& inputs, int donor) {
  if (!is_set_up_for(inputs)) set_up(backend, op, params, inputs);
  if (op.kind == OpKind::view) return {inputs[0].reshaped(outputs_[0].second)};
  std::vector<Array> outputs;
  for (const auto& [dtype, shape] : outputs_) {
    const bool in_place =
        outputs.empty() && donor >= 0 && inputs[donor].is_sole_owner() && inputs[donor].shape() == shape;
    outputs.push_back(in_place ? inputs[donor] : Array::empty(dtype, shape));
  }
  call_kernel(kernel_, inputs, outputs);
  return outputs;
}

}  // namespace regraft
