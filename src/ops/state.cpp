#include "ops/state.h"
#include "ops/surrogate.h"

#include <cmath>
#include <numbers>

#include "ops/elementwise.h"
#include "ops/shape.h"
#include "regraft/graph.h"

namespace regraft::ops {
namespace {

Tensors expand_assign(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  const ir::Node& variable = node.input(0)->producer();
  if (!variable.cell) fail("{} is assigned to, so it must be a variable that is not fed", variable.describe());
  const Type stored = Type::of(variable.cell->read());
  if (!compatible(stored, inputs[1]->type())) fail("cannot assign {} to a variable of {}", inputs[1]->type(), stored);
  ir::Node& assignment = emit_typed(lowerer.graph(), {.def = &assign_op, .cell = variable.cell}, {inputs[1]}, {});
  if (&assignment.graph() != &lowerer.graph()) unsupported("a variable cannot be assigned inside a loop or a branch");
  keep_for_effect(assignment);
  return {};
}

}  // namespace

constinit const OpDef assign_op{.name = "assign", .kind = OpKind::structural, .expand = expand_assign};

constinit const OpDef run_key_op{
    .name = "run_key",
    .kind = OpKind::structural,
    .infer = [](const InferArgs&) -> Types { return {Type::of(DType::int64, {})}; },
};

constinit const OpDef mix_op{.name = "mix", .kind = OpKind::elementwise, .infer = numeric_elementwise};

ir::Node& emit_assign(Tensor variable, Tensor value) {
  return emit_typed(graph_of(variable), {.def = &assign_op}, {variable, value}, {});
}

Tensor mix(const Operand& a, const Operand& b) { return emit(mix_op, unify({a, b})); }

Tensor random_key(ir::Graph& graph, std::optional<int64_t> seed) {
  // The loops around a node are only known for good once it is lowered.
  if (graph.stage() == ir::Graph::Stage::source) {
    return defer(graph, "random_key", {}, Type::of(DType::int64, {}),
                 [seed](ir::Graph& lowered, const Tensors&) { return random_key(lowered, seed); });
  }
  const Tensor run = emit_many(graph, run_key_op, {})[0];
  Tensor key = seed ? mix(mix(run, -1), *seed) : mix(run, graph.random_streams++);
  for (const ir::RegionBuilder* region = run->graph().builder; region; region = region->enclosing()) {
    if (region->iteration) key = mix(key, region->iteration);
  }
  return key;
}

Tensor bits_from(Tensor key, Tensor shape) { return reshape(mix(key, iota(prod(shape))), shape); }

Tensor uniform_from(Tensor key, Tensor shape, DType dtype) {
  if (!is_float(dtype)) fail(Error::Kind::dtype, "random numbers must be floats, not {}", dtype);
  // As many bits as the dtype holds exactly, so that nothing rounds up to 1.
  int bits = dtype == DType::float64 ? 53 : 24;
  if (size_of(dtype) == 2) bits = dtype == DType::float16 ? 11 : 8;
  return cast(bits_from(key, shape) & ((int64_t{1} << bits) - 1), dtype) * std::ldexp(1.0, -bits);
}

Tensor normal_from(Tensor key, Tensor shape, DType dtype) {
  const DType wide = is_float(dtype) ? promote(dtype, DType::float32) : dtype;
  // The Box-Muller transform.
  const Tensor radius = sqrt(-2 * log1p(-uniform_from(mix(key, 0), shape, wide)));
  return cast(radius * cos(2 * std::numbers::pi * uniform_from(mix(key, 1), shape, wide)), dtype);
}

Tensor random_uniform(ir::Graph& graph, const Sizes& shape, DType dtype, std::optional<int64_t> seed) {
  return uniform_from(random_key(graph, seed), to_vector(graph, shape), dtype);
}

Tensor random_normal(ir::Graph& graph, const Sizes& shape, DType dtype, std::optional<int64_t> seed) {
  return normal_from(random_key(graph, seed), to_vector(graph, shape), dtype);
}

Tensor random_uniform(const Graph& graph, const Sizes& shape, const Operand& low, const Operand& high, DType dtype) {
  const Tensor unit = random_uniform(*graph.operator->(), shape, dtype);
  const Tensor from = to_tensor(graph_of(unit), low, dtype);
  const Tensor to = to_tensor(graph_of(unit), high, dtype);
  const Tensor drawn = from + (to - from) * unit;
  // Rounding can reach the open end.
  return differentiate_as(where(equal(drawn, to), from, drawn), drawn);
}

Tensor random_normal(const Graph& graph, const Sizes& shape, const Operand& mean, const Operand& stddev, DType dtype) {
  const Tensor unit = random_normal(*graph.operator->(), shape, dtype);
  return to_tensor(graph_of(unit), mean, dtype) + to_tensor(graph_of(unit), stddev, dtype) * unit;
}

}  // namespace regraft::ops
