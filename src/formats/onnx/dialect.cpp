#include "formats/onnx/dialect.h"

#include <algorithm>

#include "formats/onnx/lower/table.h"
#include "ir/graph.h"
#include "ir/registry.h"

namespace regraft::onnx {
namespace {

/// A call may leave off trailing inputs.
Tensors inline_call(const ir::Node& call, Tensors arguments, Lowerer& lowerer) {
  arguments.resize(std::max(arguments.size(), call.region().parameters().size()));
  return lowerer.inline_region(call.region(), arguments);
}

}  // namespace

const Record* record_of(const ir::Node& node) {
  return node.dialect && node.dialect->name() == "onnx" ? static_cast<const Record*>(node.extra.get()) : nullptr;
}

Container recorded_container(Tensor tensor) {
  const Record* record = record_of(tensor->producer());
  return record && tensor->index() < std::ssize(record->results) ? record->results[tensor->index()] : Container::tensor;
}

bool is_standard(const ir::Node& node, std::string_view op) {
  const Record* record = node.op == op ? record_of(node) : nullptr;
  return record && record->domain.empty() && !record->is_call;
}

Tensors OnnxDialect::lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const {
  if (const std::optional<std::string> reason = obstacle(node)) unsupported("{}", *reason);
  if (record_of(node)->is_call) return inline_call(node, inputs, lowerer);
  if (const auto registered = find_registered(node, record_of(node)->domain))
    return (*registered)(node, inputs, lowerer);
  const OnnxNode view(node, inputs, lowerer);
  Tensors outputs = find_lowering(node)->lower(view);
  view.check_all_was_read();
  return outputs;
}

std::optional<std::string> OnnxDialect::obstacle(const ir::Node& node) const {
  const Record& record = *record_of(node);
  if (!record.obstacle.empty()) return record.obstacle;
  if (node.role != ir::Role::computed || record.is_call || find_lowering(node)) return std::nullopt;
  if (find_registered(node, record.domain)) return std::nullopt;
  const std::string domain = quote(record.domain.empty() ? "ai.onnx" : record.domain);
  if (record.opset == 0) return text("the model does not import an opset of this op's domain, {}", domain);
  return text("this op is not supported in opset {} of {}; feed or replace its outputs, or register it", record.opset,
              domain);
}

bool OnnxDialect::differentiable(const ir::Node& node, size_t input) const {
  const Lowering* lowering = find_lowering(node);
  return !lowering || lowering->differentiable.contains(input) || find_registered(node, record_of(node)->domain);
}

bool OnnxDialect::passes_straight_through(const ir::Node& node, size_t input) const {
  const auto is_one_of = [](const ir::Node& candidate, std::initializer_list<std::string_view> ops) {
    return std::ranges::count(ops, candidate.op) > 0;
  };
  const Tensor levels = node.input(input);
  if (!levels || levels->index() != 0) return false;
  const bool is_reader = is_one_of(node, {"MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "QAttention"})
                             ? input < 2
                             : input == 0 && is_one_of(node, {"DequantizeLinear", "Cast"});
  return is_reader &&
         is_one_of(levels->producer(), {"QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"});
}

bool OnnxDialect::has_own_mode(const ir::Node& node) const {
  const auto trains = [](const ir::Region& branch) {
    return std::ranges::any_of(branch.graph->nodes(), [](const ir::Node* inner) {
      return is_standard(*inner, "BatchNormalization") && inner->output_count() > 1;
    });
  };
  return is_standard(node, "If") && std::ranges::count_if(node.regions, trains) == 1;
}

std::vector<std::pair<Tensor, double>> OnnxDialect::momenta_of(const ir::Node& node) const {
  if (!is_standard(node, "BatchNormalization") || node.inputs().size() < 4 || !node.input(3)) return {};
  const double* momentum = node.attrs.contains("momentum") ? std::get_if<double>(&node.attrs.at("momentum")) : nullptr;
  if (!momentum) return {};
  return {{node.input(3), *momentum}};
}

}  // namespace regraft::onnx
