// The assignments that users write.
#include "ops/shape.h"
#include "ops/state.h"
#include "ops/training.h"

namespace regraft::ops {

Node assign(Tensor variable, const Operand& value) {
  const ir::Node& leaf = variable->producer();
  if (!leaf.cell || leaf.role == ir::Role::constant)
    fail("{} is not a variable, so no run can assign to it; Graph.variable makes one", variable);
  ir::Graph& graph = graph_of(variable);
  if (graph.cursor.region) unsupported("a variable cannot be assigned inside a loop or a branch");
  const Type stored = Type::of(leaf.cell->read());
  const DType given = value.literal() ? value.literal().dtype() : value.tensor().dtype();
  if (is_inexact(given) && !is_inexact(stored.dtype))
    fail(Error::Kind::dtype, "cannot assign {} to {}; cast it first", given, variable);
  Tensor next = to_tensor(graph, value, stored.dtype);
  if (next.has_rank() && next.rank() == 0) next = broadcast_to(next, stored.static_shape());
  if (!compatible(stored, next->type())) fail("cannot assign {} to {}", next->type(), variable);
  return Node(&emit_assign(variable, next));
}

Node assign(const Tensors& variables, const std::vector<Operand>& values) {
  if (variables.empty() || variables.size() != values.size())
    fail("there are {} values for {} variables", values.size(), variables.size());
  ir::Nodes assignments;
  for (size_t i = 0; i < variables.size(); ++i) {
    if (&graph_of(variables[i]) != &graph_of(variables[0])) fail("{} belongs to another graph", variables[i]);
    assignments.push_back(assign(variables[i], values[i]).operator->());
  }
  return Node(&step(graph_of(variables[0]), {}, assignments, {.only_groups = true}));
}

}  // namespace regraft::ops
