// Random numbers and failures.
#include "formats/onnx/raise/table.h"
#include "ops/control_flow.h"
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

/// The hash of the CPU's kernel, so that a model which makes its own keys gives the same numbers.
Tensor raise_mix(const CoreNode& n) {
  n.need(18, "the bit operations that make random numbers");
  const auto scramble = [](Tensor x) {
    x = (x ^ right_shift(x, 30)) * uint64_t{0xbf58476d1ce4e5b9};
    x = (x ^ right_shift(x, 27)) * uint64_t{0x94d049bb133111eb};
    return x ^ right_shift(x, 31);
  };
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  const Tensor key = cast(n.input(0), DType::uint64);
  return cast(scramble(scramble(key + kGolden) + cast(n.input(1), DType::uint64) * kGolden), DType::int64);
}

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

constexpr Raising kEffects[] = {
    {&run_key_op, raise_run_key},
    {&mix_op, raise_mix, kPlain},
    {&fail_op, raise_fail},
};

}  // namespace

Raisings effect_raisings() { return kEffects; }

}  // namespace regraft::onnx
