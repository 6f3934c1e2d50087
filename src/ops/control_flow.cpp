#include "ops/control_flow.h"

#include <algorithm>

#include "ops/branch_ranks.h"

namespace regraft::ops {
namespace {

bool is_lowered(const ir::Graph& graph) { return graph.stage() == ir::Graph::Stage::lowered; }

/// Files also use one-element vectors and numbers as conditions.
Tensor to_predicate(Tensor x) {
  x = to_tensor(graph_of(x), x, DType::boolean);
  if (x.has_rank() && !compatible(x->type().element_count(), 1)) fail("a condition must have one element, got {}", x);
  return x.has_rank() && x.rank() == 0 ? x : reshape(x, Shape{});
}

Tensors emit_failure(ir::Graph& graph, const Failure& failure, const Tensors& like) {
  std::vector<Facts> outputs;
  for (const Tensor value : like) outputs.push_back({value->type()});
  ir::Node& node = emit_typed(graph, {.def = &fail_op, .params = failure}, {}, std::move(outputs));
  keep_for_effect(node);
  return node.outputs();
}

Tensors emit_with_regions(ir::Graph& graph, ir::Operation operation, const Tensors& inputs, const Types& types) {
  std::vector<Facts> outputs;
  for (const Type& type : types) outputs.push_back(facts_for(type));
  ir::Node& node = emit_typed(graph, std::move(operation), inputs, std::move(outputs));
  const auto has_effects = [](const ir::Region& region) { return !region.graph->exit().control_inputs().empty(); };
  // In a user's graph a node runs only if it is needed.
  if (std::ranges::any_of(node.regions, has_effects) && (is_lowered(graph) || &node.graph() != &graph))
    keep_for_effect(node);
  return node.outputs();
}

/// Builds the branches of one If, which share a list of captures.
class Branches {
 public:
  explicit Branches(ir::Graph& graph) : graph_(graph) {}

  void build(int side, const std::function<Tensors()>& function) {
    ir::RegionBuilder builder(graph_);
    for (const Tensor outer : captures_) builder.capture(outer);
    for (const Tensor result : function()) builder.add_result(result);
    captures_ = builder.captured();
    regions_[side] = builder.region();
  }

  /// Returns the error if the branch is ill-typed, which is only a fault if it is taken.
  std::optional<Error> try_build(int side, const std::function<Tensors()>& function) {
    try {
      build(side, function);
      return std::nullopt;
    } catch (const Error& error) {
      if (!is_lowered(graph_) || error.kind() == Error::Kind::needs_constant) throw;
      return error;
    }
  }

  void build_failure(int side, const Error& error) {
    build(side, [&] { return emit_failure(graph_, {error.kind(), error.what()}, regions_[1 - side]->results()); });
  }

  Tensors finish(Tensor predicate, bool may_forget_ranks) {
    for (const auto& region : regions_) {
      for (size_t i = region->parameters().size(); i < captures_.size(); ++i)
        region->add_parameter(captures_[i]->facts());
    }
    Tensors inputs{predicate};
    inputs.insert(inputs.end(), captures_.begin(), captures_.end());
    ir::Operation operation{.def = &if_op, .regions = {{"then", regions_[0]}, {"else", regions_[1]}}};
    operation.captures = static_cast<int>(captures_.size());
    return emit_with_regions(graph_, std::move(operation), inputs, result_types(may_forget_ranks));
  }

 private:
  Types result_types(bool may_forget_ranks) const {
    const Tensors& first = regions_[0]->results();
    const Tensors& second = regions_[1]->results();
    if (first.size() != second.size()) fail("one branch gives {} values and the other {}", first.size(), second.size());
    Types types;
    for (size_t i = 0; i < first.size(); ++i) {
      std::optional<Type> joined = join(first[i]->type(), second[i]->type());
      if (const Type any{first[i].dtype()}; !joined && may_forget_ranks && compatible(any, first[i]->type()))
        joined = join(any, second[i]->type());
      if (!joined) {
        fail(first[i].dtype() == second[i].dtype() ? Error::Kind::needs_constant : Error::Kind::dtype,
             "result {} is {} in one branch and {} in the other", i, first[i]->type(), second[i]->type());
      }
      types.push_back(*joined);
    }
    return types;
  }

  ir::Graph& graph_;
  Tensors captures_;
  std::shared_ptr<ir::Graph> regions_[2];
};

Tensors emit_branches(Tensor predicate, const std::function<Tensors()>& if_true,
                      const std::function<Tensors()>& if_false, bool may_forget_ranks) {
  predicate = to_predicate(predicate);
  ir::Graph& graph = graph_of(predicate);
  if (is_lowered(graph) && predicate->known()) return predicate->known().values<bool>()[0] ? if_true() : if_false();

  Branches branches(graph);
  const std::optional<Error> true_error = branches.try_build(0, if_true);
  const std::optional<Error> false_error = branches.try_build(1, if_false);
  if (true_error && false_error) throw Error(*true_error);
  if (true_error) branches.build_failure(0, *true_error);
  if (false_error) branches.build_failure(1, *false_error);
  return branches.finish(predicate, may_forget_ranks);
}

/// Widens the variables' types to admit what one iteration gives. Returns whether any changed.
bool widen(Types& types, const Tensors& next) {
  if (next.size() != types.size()) fail("a loop has {} variables, but its body gives {}", types.size(), next.size());
  bool changed = false;
  for (size_t i = 0; i < types.size(); ++i) {
    const std::optional<Type> joined = join(types[i], next[i]->type());
    if (!joined) {
      fail("loop variable {} enters as {} but becomes {}; it must keep its dtype and rank", i, types[i],
           next[i]->type());
    }
    changed |= !alike(*joined, types[i]);
    types[i] = *joined;
  }
  return changed;
}

Tensors expand_if(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  const Tensors captures(inputs.begin() + 1, inputs.end());
  return cond(
      inputs[0], [&] { return lowerer.inline_region(node.region(0), captures); },
      [&] { return lowerer.inline_region(node.region(1), captures); });
}

Tensors expand_while(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  const auto first_capture = inputs.end() - node.captures;
  Looped looped = loop(inputs[0], {inputs.begin() + 1, first_capture},
                       [&](Tensor iteration, const Tensors& variables) -> Iteration {
                         Tensors arguments{iteration};
                         arguments.insert(arguments.end(), variables.begin(), variables.end());
                         arguments.insert(arguments.end(), first_capture, inputs.end());
                         const Tensors results = lowerer.inline_region(node.region(), arguments);
                         return {results[0], {results.begin() + 1, results.end()}};
                       });
  looped.variables.insert(looped.variables.begin(), looped.iterations);
  return looped.variables;
}

}  // namespace

constinit const OpDef if_op{.name = "if", .kind = OpKind::structural, .expand = expand_if};
constinit const OpDef while_op{.name = "while", .kind = OpKind::structural, .expand = expand_while};

constinit const OpDef fail_op{
    .name = "fail",
    .kind = OpKind::structural,
    .expand = [](const ir::Node& node, const Tensors&, Lowerer&) -> Tensors {
      // Inside `cond`, this becomes a failure at run time again.
      throw Error(node.params.as<Failure>().kind, node.params.as<Failure>().message);
    },
};

Tensors cond(Tensor predicate, const std::function<Tensors()>& if_true, const std::function<Tensors()>& if_false) {
  return emit_branches(predicate, if_true, if_false, false);
}

Tensors cond_across_ranks(Tensor predicate, const std::function<Tensors()>& if_true,
                          const std::function<Tensors()>& if_false) {
  return emit_branches(predicate, if_true, if_false, true);
}

Tensor require(Tensor x, Tensor condition, const std::string& message) {
  if (condition->known() && !condition->known().values<bool>()[0]) fail("{}", message);
  ir::Graph& graph = graph_of(x);
  if (!is_lowered(graph)) {
    return defer(graph, "require", {x, condition}, x->type(),
                 [message](ir::Graph&, const Tensors& in) { return require(in[0], in[1], message); });
  }
  // The If is kept for its effect, so x need not pass through it and lose what is known of it.
  const std::string context = graph.cursor.origin ? *graph.cursor.origin + ": " : "";
  cond(
      condition, [] { return Tensors{}; }, [&]() -> Tensors { fail("{}{}", context, message); });
  return x;
}

Looped loop(Tensor start, const Tensors& initial, const std::function<Iteration(Tensor, const Tensors&)>& body) {
  ir::Graph& graph = graph_of(start);
  const Type counter = Type::of(DType::int64, {});
  Tensors inputs{to_predicate(start)};
  inputs.insert(inputs.end(), initial.begin(), initial.end());
  Types types;
  for (const Tensor value : initial) types.push_back(value->type());

  ir::Operation operation{.def = &while_op};
  while (operation.regions.empty()) {
    ir::RegionBuilder builder(graph);
    builder.iteration = builder.region()->add_parameter({counter});
    Tensors variables;
    for (const Type& type : types) variables.push_back(builder.region()->add_parameter(facts_for(type)));
    const Iteration next = body(builder.iteration, variables);
    if (widen(types, next.variables)) continue;

    builder.add_result(to_predicate(next.go_on));
    for (const Tensor value : next.variables) builder.add_result(value);
    inputs.insert(inputs.end(), builder.captured().begin(), builder.captured().end());
    operation.captures = static_cast<int>(builder.captured().size());
    operation.regions = {{"body", builder.region()}};
  }
  types.insert(types.begin(), counter);
  const Tensors outputs = emit_with_regions(graph, std::move(operation), inputs, types);
  return {outputs[0], {outputs.begin() + 1, outputs.end()}};
}

Tensors repeat(Tensor count, const Tensors& initial, const std::function<Tensors(Tensor, const Tensors&)>& body) {
  const auto counted = [&](Tensor iteration, const Tensors& variables) -> Iteration {
    return {iteration + 1 < count, body(iteration, variables)};
  };
  return loop(count > 0, initial, counted).variables;
}

size_t variable_count(const ir::Node& loop) { return loop.output_count() - 1; }

Tensor add_loop_variable(ir::Node& loop, Tensor initial, const Type& type,
                         const std::function<Tensor(Tensor)>& update) {
  const size_t position = loop.output_count();
  ir::Graph& body = loop.region();
  const CursorScope inside(body, {&body, loop.origin});
  body.exit().add_input(update(body.insert_parameter(position, facts_for(type))));
  loop.insert_input(position, initial);
  return loop.add_output(facts_for(type));
}

}  // namespace regraft::ops
