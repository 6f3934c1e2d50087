#include <functional>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensors between(const Tensors& all, size_t first, size_t end) {
  return {all.begin() + static_cast<ptrdiff_t>(first), all.begin() + static_cast<ptrdiff_t>(end)};
}

Tensors joined(Tensors first, const Tensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Tensors lower_if(const OnnxNode& n) {
  return cond(
      n.input(0), [&] { return n.call("then_branch", {}); }, [&] { return n.call("else_branch", {}); });
}

/// Builds one iteration only to see what it gives. As in a real one, the values of the variables are not known.
std::vector<DType> dtypes_from_trial(const OnnxNode& n, const Tensors& initial,
                                     const std::function<Tensors(Tensor, const Tensors&)>& body) {
  const ir::RegionBuilder trial(n.graph());
  const Tensor iteration = trial.region()->add_parameter(facts_for(Type::of(DType::int64, {})));
  Tensors variables;
  for (const Tensor value : initial) variables.push_back(trial.region()->add_parameter(facts_for(value->type())));
  std::vector<DType> dtypes;
  for (const Tensor result : body(iteration, variables)) dtypes.push_back(result.dtype());
  return dtypes;
}

/// Whether a Loop's body only passes its condition on, or gives a constant true, so that the iteration count alone ends
/// it.
bool never_breaks(const ir::Graph& body) {
  Tensor condition = body.results()[0];
  while (is_standard(condition->producer(), "Identity") && !condition->producer().inputs().empty()) {
    condition = condition->producer().input(0);
    if (!condition) return false;
  }
  const std::shared_ptr<Cell>& cell = condition->producer().cell;
  return condition == body.parameters()[1] || (cell && cell->read().to_integers() == Shape{1});
}

/// One iteration of a Loop: the condition, the variables, and then the rows of the scan outputs.
Tensors run_body(const OnnxNode& n, Tensor iteration, const Tensors& variables) {
  const ir::Graph& body = n.subgraph("body");
  // A body may declare these two as vectors of one element.
  const auto as_declared = [&](Tensor scalar, size_t position) {
    const PartialShape& shape = body.parameters()[position]->declared.shape;
    return shape && !shape->empty() ? expand_dims(scalar, {0}) : scalar;
  };
  return n.call("body", joined({as_declared(iteration, 0), as_declared(to_tensor(n.graph(), true, DType::boolean), 1)},
                               variables));
}

/// A body may need its iteration number as a constant, or change the rank of a variable. As long as it does, and it is
/// known that there is another iteration, that iteration is built by itself.
Tensors loop_or_unroll(Iteration state, const std::function<Iteration(Tensor, const Tensors&)>& step) {
  constexpr int64_t kMostUnrolled = 64;
  for (int64_t done = 0;; ++done) {
    const auto remaining = [&](Tensor iteration, const Tensors& variables) {
      return step(done > 0 ? iteration + done : iteration, variables);
    };
    try {
      return loop(state.go_on, state.variables, remaining).variables;
    } catch (const Error&) {
      if (!state.go_on->known() || done == kMostUnrolled) throw;
    }
    if (state.go_on->known().to_integers() == Shape{0}) return state.variables;
    state = step(to_indices(graph_of(state.go_on), done), state.variables);
  }
}

// Where the standard has a Loop without a condition ignore that of its body, this honours it, as onnxruntime does.
Tensors lower_loop(const OnnxNode& n) {
  const ir::Graph& body = n.subgraph("body");
  Tensors variables = n.inputs_from(2, 0);
  const size_t carried = variables.size();
  if (body.parameters().size() < 2 || body.results().size() < carried + 1) {
    fail("the body must take an iteration number and a condition, and give a condition and {} variables", carried);
  }
  const Tensor limit = n.optional_input(0) ? to_scalar(n.input(0)) : Tensor();
  Tensor start = n.optional_input(1) ? to_scalar(n.input(1)) : to_tensor(n.graph(), true, DType::boolean);
  if (limit) start = start & (limit > 0);

  // With a known count, the scan outputs have a known length.
  const bool is_counted = limit && never_breaks(body);
  if (body.results().size() > carried + 1) {
    const Tensor length = is_counted ? where(start, limit, 0) : to_indices(n.graph(), 0);
    const std::vector<DType> dtypes = dtypes_from_trial(n, variables, std::bind_front(run_body, std::cref(n)));
    for (size_t i = carried + 1; i < dtypes.size(); ++i) variables.push_back(list_new(length, dtypes[i]));
  }

  const auto step = [&](Tensor iteration, const Tensors& current) -> Iteration {
    const Tensors results = run_body(n, iteration, between(current, 0, carried));
    Tensors next = between(results, 1, results.size());
    for (size_t i = carried; i < next.size(); ++i) {
      next[i] = is_counted ? list_set(current[i], iteration, next[i]) : list_push(current[i], next[i]);
    }
    if (is_counted) return {iteration + 1 < limit, next};
    return {limit ? to_scalar(results[0]) & (iteration + 1 < limit) : results[0], next};
  };
  Tensors outputs = loop_or_unroll({start, variables}, step);
  for (size_t i = carried; i < outputs.size(); ++i) outputs[i] = list_stack(outputs[i]);
  return outputs;
}

/// An attribute of Scan with an entry for each of `count` sequences, which is 0 by default.
Shape for_each_sequence(const OnnxNode& n, std::string_view name, size_t count) {
  Shape entries = n.has(name) ? n.integers(name) : Shape(count);
  if (entries.size() != count) fail("expected {} entries in the attribute {}, got {}", count, quote(name), entries);
  return entries;
}

/// Reverses those sequences whose entry in the attribute is 1.
Tensors in_directions(const OnnxNode& n, std::string_view name, Tensors sequences) {
  const Shape directions = for_each_sequence(n, name, sequences.size());
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (directions[i] != 0 && directions[i] != 1) fail("the attribute {} may only hold 0 and 1", quote(name));
    if (directions[i] == 1) sequences[i] = flip(sequences[i], {0});
  }
  return sequences;
}

/// How many of a Scan's operands are states. The sequences follow them.
size_t state_count(const OnnxNode& n, const Tensors& operands) {
  const auto sequences = n.attr<int64_t>("num_scan_inputs");
  if (sequences < 1 || sequences > std::ssize(operands)) {
    fail("the attribute 'num_scan_inputs' is {}, but there are {} inputs", sequences, operands.size());
  }
  return operands.size() - sequences;
}

Scanned scan_body(const OnnxNode& n, const Tensors& initial, const Tensors& sequences) {
  const auto step = [&](const Tensors& state, const Tensors& rows) -> Scanned {
    const Tensors results = n.call("body", joined(state, rows));
    if (results.size() < state.size())
      fail("the body must give {} states, but has {} outputs", state.size(), results.size());
    return {between(results, 0, state.size()), between(results, state.size(), results.size())};
  };
  return scan(step, {initial.begin(), initial.end()}, sequences);
}

/// Every operand has a batch axis, and each sample is scanned by itself, up to its own length.
Tensors scan_v8(const OnnxNode& n) {
  Tensors batches = n.inputs_from(1);
  const size_t states = state_count(n, batches);
  const size_t count = batches.size();
  const Tensor longest = dim_of(batches.back(), 1);
  if (n.optional_input(0)) batches.push_back(n.input(0));
  const auto sample = [&](const Tensors&, const Tensors& rows) -> Scanned {
    const Tensor length = rows.size() > count ? rows.back() : longest;
    Tensors sequences = between(rows, states, count);
    for (Tensor& sequence : sequences) sequence = slice(sequence, {0}, {length}, {0});
    auto [state, outputs] = scan_body(n, between(rows, 0, states), in_directions(n, "directions", sequences));
    for (Tensor& output : outputs) {
      output = pad(output, Shape(output.rank()), {longest - length, Array(Shape(output.rank() - 1))});
    }
    return {{}, joined(state, outputs)};
  };
  return scan(sample, {}, batches).outputs;
}

Tensors scan_v9(const OnnxNode& n) {
  const Tensors operands = n.inputs_from(0);
  const size_t states = state_count(n, operands);
  Tensors sequences = between(operands, states, operands.size());
  const Shape input_axes = for_each_sequence(n, "scan_input_axes", sequences.size());
  for (size_t i = 0; i < sequences.size(); ++i) sequences[i] = moveaxis(sequences[i], input_axes[i], 0);

  auto [state, outputs] =
      scan_body(n, between(operands, 0, states), in_directions(n, "scan_input_directions", sequences));
  outputs = in_directions(n, "scan_output_directions", outputs);
  const Shape output_axes = for_each_sequence(n, "scan_output_axes", outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = moveaxis(outputs[i], 0, output_axes[i]);
  return joined(state, outputs);
}

/// Calls the body on each element. An operand that is not a sequence is passed whole.
Tensors sequence_map(const OnnxNode& n) {
  const Tensors operands = n.inputs_from(0);
  Tensor count = list_size(operands[0]);
  for (const Tensor operand : operands) {
    if (operand->type().is_list())
      count = require(count, equal(list_size(operand), count), "the sequences differ in length");
  }
  const auto apply = [&](Tensor position) {
    Tensors arguments = operands;
    for (Tensor& argument : arguments) argument = argument->type().is_list() ? list_get(argument, position) : argument;
    return n.call("body", arguments);
  };
  Tensors lists;
  for (const DType dtype :
       dtypes_from_trial(n, {}, [&](Tensor iteration, const Tensors&) { return apply(iteration); })) {
    lists.push_back(list_new(count, dtype));
  }
  return repeat(count, lists, [&](Tensor iteration, const Tensors& current) {
    Tensors next = apply(iteration);
    for (size_t i = 0; i < next.size(); ++i) next[i] = list_set(current[i], iteration, next[i]);
    return next;
  });
}

constexpr Lowering kControlFlow[] = {
    {"If", 1, lower_if, Operands::from(1)},  {"Loop", 1, lower_loop, Operands::from(2)},
    {"Scan", 8, scan_v8, Operands::from(1)}, {"Scan", 9, scan_v9},
    {"SequenceMap", 17, sequence_map},
};

}  // namespace

Lowerings control_flow_lowerings() { return kControlFlow; }

}  // namespace regraft::onnx
