// The public loops, on `loop` and lists.
#include "ops/control_flow.h"
#include "ops/list.h"

namespace regraft::ops {
namespace {

/// Makes tensors of a user's initial values. Numbers default to int64 and float32.
Tensors to_variables(ir::Graph& graph, const std::vector<Operand>& initial) {
  Tensors variables;
  for (const Operand& value : initial) {
    const bool is_array = value.literal() && value.literal().rank() > 0;
    variables.push_back(is_array ? constant(graph, value.literal()) : unify(graph, {value})[0]);
  }
  return variables;
}

}  // namespace

Tensors while_loop(const std::function<Tensor(const Tensors&)>& condition,
                   const std::function<Tensors(const Tensors&)>& body, const std::vector<Operand>& initial) {
  const Tensors first = to_variables(graph_of(initial), initial);
  const auto iteration = [&](Tensor, const Tensors& variables) -> Iteration {
    Tensors next = body(variables);
    if (next.size() != first.size()) fail("a loop has {} variables, but its body gives {}", first.size(), next.size());
    return {condition(next), next};
  };
  return loop(condition(first), first, iteration).variables;
}

Scanned scan(const std::function<Scanned(const Tensors&, const Tensors&)>& step, const std::vector<Operand>& initial,
             const Tensors& sequences, bool reverse) {
  if (sequences.empty()) fail("scan needs at least one sequence");
  ir::Graph& graph = graph_of(sequences[0]);
  Tensor length = dim_of(sequences[0], 0);
  for (size_t i = 1; i < sequences.size(); ++i) {
    length = require(length, equal(dim_of(sequences[i], 0), length), "the sequences of a scan differ in length");
  }
  const auto step_at = [&](Tensor position, const Tensors& state) {
    Tensors rows;
    for (const Tensor sequence : sequences) rows.push_back(take(sequence, position));
    return step(state, rows);
  };

  // A trial step, which is thrown away, tells how many outputs there are.
  Tensors variables = to_variables(graph, initial);
  const auto states = std::ssize(variables);
  std::vector<DType> dtypes;
  {
    const ir::RegionBuilder trial(graph);
    const Tensor position = trial.region()->add_parameter({Type::of(DType::int64, {})});
    for (const Tensor output : step_at(position, variables).outputs) dtypes.push_back(output.dtype());
  }
  for (const DType dtype : dtypes) variables.push_back(list_new(length, dtype));

  variables = repeat(length, variables, [&](Tensor iteration, const Tensors& current) {
    const Tensor position = reverse ? length - 1 - iteration : iteration;
    Scanned next = step_at(position, {current.begin(), current.begin() + states});
    if (std::ssize(next.state) != states)
      fail("a scan has {} states, but its step gives {}", states, next.state.size());
    for (size_t i = 0; i < dtypes.size(); ++i)
      next.state.push_back(list_set(current[states + i], position, next.outputs.at(i)));
    return next.state;
  });
  Scanned result{{variables.begin(), variables.begin() + states}, {}};
  for (size_t i = states; i < variables.size(); ++i) result.outputs.push_back(list_stack(variables[i]));
  return result;
}

}  // namespace regraft::ops
