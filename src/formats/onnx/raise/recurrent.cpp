#include "nn/recurrent.h"

#include <algorithm>

#include "formats/onnx/activations.h"
#include "formats/onnx/raise/table.h"
#include "ops/control_flow.h"
#include "ops/list.h"
#include "ops/reduction.h"
#include "ops/shape.h"
#include "passes/patterns.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Attributes attributes_of(const Recurrent& how, int64_t units) {
  std::vector<Activation> activations{how.gate, how.candidate, how.output};
  if (how.cell != RecurrentCell::lstm) activations.pop_back();
  if (how.cell == RecurrentCell::simple) activations.erase(activations.begin());
  std::vector<std::string> names;
  std::vector<double> alphas;
  std::vector<double> betas;
  for (const Activation& activation : activations) {
    const NamedActivation& named = *std::ranges::find(kNamedActivations, activation.kind,
                                                      [](const NamedActivation& each) { return each.activation.kind; });
    names.emplace_back(named.name);
    if (named.parameter_count > 0) alphas.push_back(activation.alpha);
    if (named.parameter_count > 1) betas.push_back(activation.beta);
  }

  Attributes attrs{{"hidden_size", units}, {"activations", names}};
  if (!alphas.empty()) attrs["activation_alpha"] = alphas;
  if (!betas.empty()) attrs["activation_beta"] = betas;
  if (how.reverse) attrs["direction"] = std::string("reverse");
  if (how.clip) attrs["clip"] = *how.clip;
  if (how.cell == RecurrentCell::gru) attrs["linear_before_reset"] = how.reset_after;
  if (how.coupled_gates) attrs["input_forget"] = true;
  return attrs;
}

/// ONNX's operands have an axis for the direction.
Tensors raise_recurrent(const CoreNode& n) {
  enum Input { kSequence, kInputWeights, kRecurrentWeights, kInputBias, kRecurrentBias, kHidden, kMemory, kPeepholes };
  const auto& how = n.params<Recurrent>();
  const Dim units = n.type().dim(2);
  if (n.dtype() == DType::float64 || !units.is_static()) return {};
  const auto directed = [](Tensor x) { return expand_dims(x, {0}); };
  const auto initial = [&](int input) { return filling_of(n.input(input)) == 0 ? Tensor() : directed(n.input(input)); };
  const Tensor lengths = how.has_lengths ? n.inputs().back() : Tensor();
  const Tensors inputs{n.input(kSequence),
                       directed(n.input(kInputWeights)),
                       directed(n.input(kRecurrentWeights)),
                       directed(concatenate({n.input(kInputBias), n.input(kRecurrentBias)})),
                       lengths ? cast(minimum(lengths, dim_of(n.input(kSequence), 0)), DType::int32) : Tensor(),
                       initial(kHidden),
                       how.cell == RecurrentCell::lstm ? initial(kMemory) : Tensor(),
                       how.has_peepholes ? directed(n.input(kPeepholes)) : Tensor()};
  Types types;
  for (const Tensor output : n.node().outputs()) {
    Dims& dims = *types.emplace_back(output->type()).shape;
    dims.insert(dims.end() - 2, 1);
  }

  constexpr std::string_view kOps[] = {"RNN", "GRU", "LSTM"};
  Tensors outputs =
      standard_many(n.graph(), kOps[static_cast<int>(how.cell)], inputs, types, attributes_of(how, units.size()));
  for (Tensor& output : outputs) output = squeeze(output, {-3});
  // For an empty sequence onnxruntime gives zeros, and not the state that it started with.
  for (int i = 1; lengths && i < std::ssize(outputs); ++i) {
    const Tensor start = n.input(kHidden + i - 1);
    if (filling_of(start) != 0) outputs[i] = where(expand_dims(lengths, {1}) > 0, outputs[i], start);
  }
  return outputs;
}

Tensor raise_recurrence(const CoreNode& n) {
  const auto [axis, reverse] = n.params<Running>();
  const Tensor factors = moveaxis(n.input(0), axis, 0);
  const Tensor terms = moveaxis(n.input(1), axis, 0);
  const Tensor count = dim_of(terms, 0);
  const Tensor row_shape = dims_between(terms, 1, terms.rank());
  const bool backwards = reverse;
  const auto step = [&](Tensor iteration, const Tensors& state) -> Tensors {
    const Tensor position = backwards ? count - 1 - iteration : iteration;
    // The first factor is not used, and may be infinite.
    const Tensor row = where(iteration > 0, take(factors, position), 0) * state[0] + take(terms, position);
    return {row, list_set(state[1], position, row)};
  };
  const Tensor rows = repeat(count, {zeros(row_shape, terms), list_new(count, n.dtype())}, step)[1];
  return moveaxis(list_stack(rows, row_shape), 0, axis);
}

constexpr Raising kRecurrentRaisings[] = {
    {&recurrent_op, raise_recurrent},
    {&recurrence_op, raise_recurrence, kSignless},
};

}  // namespace

Raisings recurrent_raisings() { return kRecurrentRaisings; }

}  // namespace regraft::onnx
