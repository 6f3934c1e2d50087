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

Tensor raise_hash(const CoreNode& n) {
  n.need(18, "the bit operations that make random numbers");
  return raise_mix(n);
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

constexpr Raising kEffectRaisings[] = {
    {&run_key_op, raise_run_key},
    {&mix_op, raise_hash, kPlain},
    {&fail_op, raise_fail},
};

}  // namespace

Raisings effect_raisings() { return kEffectRaisings; }

}  // namespace regraft::onnx
