// Random numbers and failures.
#include "formats/onnx/raise/table.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/shape.h"
#include "ops/state.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor random_integer(ir::Graph& graph, double low, double high) {
  const Attributes attrs{{"shape", Shape{1}}, {"dtype", DType::float64}, {"low", low}, {"high", high}};
  return cast(standard_many(graph, "RandomUniform", {}, {Type::of(DType::float64, {1})}, attrs)[0], DType::int64);
}

/// Only the key is drawn by the runtime. What follows from it stays a pure function, so that a backward pass which
/// computes a dropout mask again gets the same one.
Tensor raise_run_key(const CoreNode& n) { return squeeze(random_integer(n.graph(), 0, 0x1p53), {0}); }

/// ONNX has no assertion, so this reads past the end of a vector. The index is random, or a runtime would compute it
/// ahead and refuse the whole model.
Tensors raise_fail(const CoreNode& n) {
  const Tensor poison = take(vector_of(n.graph(), {0}), random_integer(n.graph(), 1, 2));
  poison->label = "this_branch_is_invalid_for_these_inputs";
  Tensors outputs;
  for (const Tensor output : n.node().outputs()) {
    const Type& type = output->type();
    Shape shape;
    for (const Dim& size : type.shape.value_or(Dims{})) shape.push_back(size.is_static() ? size.size() : 1);
    const Tensor value = broadcast_to(cast(squeeze(poison, {0}), type.dtype), shape);
    outputs.push_back(type.is_list() ? standard("SequenceConstruct", {value}, type) : value);
  }
  return outputs;
}

constexpr Raising kEffectRaisings[] = {
    {&run_key_op, raise_run_key},
    {&mix_op, raise_mix, kPlain},
    {&fail_op, raise_fail},
};

}  // namespace

Tensors mix_by_arithmetic(const ir::Node& node) {
  if (!node.is(mix_op)) return {};
  // After Widynski's Squares generator: sums and shifts alone would leave the numbers on a lattice.
  const auto scramble = [](Tensor counter) {
    constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
    constexpr uint64_t kHalf = uint64_t{1} << 32;
    const Tensor addends[] = {counter * kGolden, counter * kGolden + kGolden};
    Tensor x = addends[0];
    for (int round = 0; round < 5; ++round) {
      x = x * x + addends[round % 2];
      x = truncate_divide(x, kHalf) + x * kHalf;
    }
    return x;
  };
  const Tensor key = scramble(cast(node.input(0), DType::uint64));
  return {cast(scramble(key + cast(node.input(1), DType::uint64)), DType::int64)};
}

Raisings effect_raisings() { return kEffectRaisings; }

}  // namespace regraft::onnx
