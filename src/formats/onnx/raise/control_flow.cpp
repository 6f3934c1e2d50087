#include "formats/onnx/raise/control_flow.h"

#include <algorithm>
#include <unordered_set>

#include "formats/onnx/raise/list.h"
#include "ir/order.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// (the rows so far, one more row). The result of a loop variable that is to be a scan output.
constexpr std::string_view kCollected = "(collected)";

Tensor truth(ir::Graph& graph) { return constant(graph, Array::scalar(true)); }

/// The tensor outside a region that a constant or a captured value inside it stands for, or null.
Tensor outside(const ir::Node& owner, Tensor inner) {
  if (inner->known()) return constant(owner.graph(), inner->known());
  for (int back = 1; back <= owner.captures; ++back) {
    if (owner.region().parameters().end()[-back] == inner) return owner.inputs().end()[-back];
  }
  return {};
}

/// A Loop does not tell how many iterations it made. And one that is given their number needs no condition, so here a
/// While gets that number in place of its first input.
void count_iterations_of(ir::Node& loop) {
  const CursorScope beside(loop);
  ir::Graph& body = loop.region();
  if (const Tensor count = iteration_count(loop)) {
    ir::replace_uses(loop.output(0), count);
    loop.set_input(0, count);
    const CursorScope inside(body, {&body, loop.origin});
    body.exit().set_input(0, truth(body));
  } else if (!loop.output(0)->users().empty()) {
    const auto increment = [](Tensor iterations) { return iterations + 1; };
    ir::replace_uses(loop.output(0), add_loop_variable(loop, to_indices(body, 0), loop.output(0)->type(), increment));
  }
}

/// Each output of a subgraph must come from a node of its own in that subgraph.
void set_results(const ir::Node& owner, ir::Graph& region, Tensors results, Target& target) {
  const CursorScope inside(region, {&region, owner.origin});
  std::unordered_set<Tensor> seen;
  for (Tensor& result : results) {
    if (result->producer().role == ir::Role::computed && seen.insert(result).second) continue;
    result =
        result->type().is_list() ? copy_sequence(result, target.opset) : standard("Identity", {result}, result->type());
  }
  while (!region.results().empty()) region.exit().erase_input(region.results().size() - 1);
  for (const Tensor result : results) region.exit().add_input(result);
  ir::remove_dead_nodes(region);
}

void replace_node(const ir::Node& node, std::string_view op, const Tensors& inputs, const Tensors& outputs,
                  std::vector<ir::Region> regions) {
  Types types;
  for (const Tensor output : outputs) types.push_back(output->type());
  const Tensors raised = standard_many(node.graph(), op, inputs, types);
  raised[0]->producer().regions = std::move(regions);
  raised[0]->producer().captures = node.captures;
  for (size_t i = 0; i < outputs.size(); ++i) ir::replace_uses(outputs[i], raised[i]);
}

void raise_if(const ir::Node& node, Target& target) {
  for (size_t i = 0; i < node.output_count(); ++i) {
    if (!compatible(node.region(0).results()[i]->type(), node.region(1).results()[i]->type())) {
      CoreNode(node, target).need(11, "branches that give different shapes");
    }
  }
  for (const ir::Region& region : node.regions) set_results(node, *region.graph, region.graph->results(), target);
  replace_node(node, "If", node.inputs(), node.outputs(),
               {{"then_branch", node.regions[0].graph}, {"else_branch", node.regions[1].graph}});
}

void raise_while(ir::Node& loop, Target& target) {
  ir::Graph& body = loop.region();
  const auto is_collected = [](Tensor result) { return raised_as(result, kCollected) != nullptr; };
  // The first Loop must carry something.
  if (target.opset < 11 && std::all_of(body.results().begin() + 1, body.results().end(), is_collected)) {
    add_loop_variable(loop, truth(body), Type::of(DType::boolean, {}), [](Tensor same) { return same; });
  }
  const bool is_counted = loop.input(0).dtype() == DType::int64;
  Tensors inputs = is_counted ? Tensors{loop.input(0), truth(body)} : Tensors{{}, loop.input(0)};
  Tensors outputs;
  Tensors results{body.results()[0]};
  std::vector<size_t> collected;
  for (size_t i = 1; i < loop.output_count(); ++i) {
    if (is_collected(body.results()[i])) {
      collected.push_back(i);
      continue;
    }
    inputs.push_back(loop.input(i));
    outputs.push_back(loop.output(i));
    results.push_back(body.results()[i]);
  }
  for (const size_t i : collected) {
    outputs.push_back(loop.output(i));
    results.push_back(body.results()[i]->producer().input(1));
  }
  inputs.insert(inputs.end(), loop.inputs().end() - loop.captures, loop.inputs().end());

  set_results(loop, body, results, target);
  std::for_each(collected.rbegin(), collected.rend(), [&](size_t i) { body.erase_parameter(i); });
  body.insert_parameter(1, facts_for(Type::of(DType::boolean, {})));
  replace_node(loop, "Loop", inputs, outputs, loop.regions);
}

void check_lists(const ir::Node& node, Target& target) {
  const Tensors outputs = node.outputs();
  if (std::ranges::none_of(outputs, [](Tensor output) { return output->type().is_list(); })) return;
  const CoreNode view(node, target);
  if (node.is(while_op)) view.need(13, "a loop that carries a list, such as the tape of its gradient");
  if (node.is(if_op)) view.need(13, "a branch that gives a list");
  view.need(11, "a list");
}

}  // namespace

Tensor iteration_count(const ir::Node& loop) {
  const ir::Graph& body = loop.region();
  const ir::Node* test = body.results()[0]->produced_by(less_op);
  const ir::Node* next = test ? test->input(0)->produced_by(add_op) : nullptr;
  if (!next || next->input(0) != body.parameters()[0] || known_integers(next->input(1)) != Shape{1}) return {};
  const Tensor limit = outside(loop, test->input(1));
  if (!limit) return {};
  const ir::Node* start = loop.input(0)->produced_by(less_op);
  const bool starts_by_limit = start && known_integers(start->input(0)) == Shape{0} && start->input(1) == limit;
  if (!starts_by_limit) return where(loop.input(0), maximum(limit, 1), 0);
  return is_nonnegative(limit) ? limit : maximum(limit, 0);
}

Tensor collect(ir::Node& loop, Tensor row) {
  Type rows{row.dtype(), Dims{Dim::unknown()}};
  for (const Dim& size : row->type().dims()) rows.shape->push_back(size.is_static() ? size : Dim::unknown());
  return add_loop_variable(loop, truth(loop.graph()), rows, [&](Tensor earlier) {
    return standard(kCollected, {earlier, row}, rows);
  });
}

void count_iterations(ir::Graph& graph) {
  for (ir::Node* node : ir::live_nodes(graph)) {
    for (const ir::Region& region : node->regions) count_iterations(*region.graph);
    if (node->is(while_op)) count_iterations_of(*node);
  }
}

void raise_control_flow(ir::Graph& graph, Target& target) {
  for (ir::Node* node : ir::live_nodes(graph)) {
    if (node->role == ir::Role::computed) check_lists(*node, target);
    for (const ir::Region& region : node->regions) raise_control_flow(*region.graph, target);
    const CursorScope beside(*node);
    if (node->is(if_op)) raise_if(*node, target);
    if (node->is(while_op)) raise_while(*node, target);
  }
  ir::remove_dead_nodes(graph);
}

}  // namespace regraft::onnx
