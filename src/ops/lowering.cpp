#include "ops/lowering.h"

#include <algorithm>

#include "base/limits.h"
#include "base/save_and_restore.h"
#include "ir/order.h"
#include "ops/branch_ranks.h"
#include "ops/builder.h"
#include "ops/control_flow.h"
#include "ops/training.h"

namespace regraft {
namespace {

/// Opening a region costs about as much as lowering this many nodes.
constexpr ptrdiff_t kLeastRegionSize = 64;

Tensors look_up(const Tensors& values, const ir::TensorMap& mapping) {
  Tensors lowered;
  lowered.reserve(values.size());
  for (const Tensor value : values) {
    const auto found = mapping.find(value);
    if (value && found == mapping.end()) fail("{} depends on itself: the graph has a cycle", quote(value->name()));
    lowered.push_back(value ? found->second : Tensor());
  }
  return lowered;
}

}  // namespace

std::unordered_set<Tensor> gradient_targets_in(const ir::Nodes& nodes) {
  std::unordered_set<Tensor> xs;
  for (const ir::Node* node : nodes) {
    for (size_t i = 0; node->def && node->def->is_target && i < node->inputs().size(); ++i) {
      if (node->def->is_target(*node, i)) xs.insert(node->input(i));
    }
  }
  return xs;
}

Tensors Lowering::inline_region(const ir::Graph& region, const Tensors& arguments) {
  if (arguments.size() != region.parameters().size()) {
    fail("a subgraph or function has {} inputs, but is given {}", region.parameters().size(), arguments.size());
  }
  check_nesting(depth(), "subgraphs and functions");
  const ir::Nodes nodes = ir::live_nodes(region);
  // A loop's body is built more than once to find its types, so the work can double with each level of nesting.
  if (depth() > 0) check_node_count(inlined_ += std::max(std::ssize(nodes), kLeastRegionSize));
  const SaveAndRestore nested(region_, {depth() + 1, gradient_targets_in(nodes)});
  ir::TensorMap mapping;
  for (size_t i = 0; i < arguments.size(); ++i) bind(region.parameters()[i], arguments[i], mapping);
  if (options_.duplicates_tails && region_.gradient_targets.empty())
    return lower_tail(nodes, region.results(), mapping);
  lower_nodes(nodes, mapping);
  return look_up(region.results(), mapping);
}

Tensors Lowering::lower_tail(std::span<ir::Node* const> nodes, const Tensors& results, ir::TensorMap& mapping) {
  for (; !nodes.empty(); nodes = nodes.subspan(1)) {
    const ir::Node& node = *nodes.front();
    try {
      lower_nodes({nodes.front()}, mapping);
    } catch (const Error& error) {
      const bool is_branch = node.regions.size() == 2 && !node.inputs().empty() && mapping.contains(node.input(0));
      const Tensor condition = is_branch ? mapping.at(node.input(0)) : Tensor();
      if (error.kind() != Error::Kind::needs_constant || !condition || condition->known() ||
          condition.dtype() != DType::boolean || !condition->type().is_static())
        throw;
      check_node_count(inlined_ += std::max(std::ssize(nodes), kLeastRegionSize));
      const auto assuming = [&](bool value) {
        ir::TensorMap known = mapping;
        known[node.input(0)] =
            ops::broadcast_to(constant(target_, Array::scalar(value)), condition->type().static_shape());
        Tensors values = lower_tail(nodes, results, known);
        // Variables change only at the end of a whole run.
        if (std::ranges::any_of(target_.cursor.region->exit().control_inputs(),
                                [](const ir::Node* effect) { return effect->cell != nullptr; }))
          throw Error(error);
        return values;
      };
      return ops::cond_across_ranks(
          condition, [&] { return assuming(true); }, [&] { return assuming(false); });
    }
  }
  return look_up(results, mapping);
}

void Lowering::lower_nodes(const ir::Nodes& nodes, ir::TensorMap& mapping) {
  for (const ir::Node* node : nodes) {
    if (node->role != ir::Role::input || !mapping.contains(node->output())) lower_node(*node, mapping);
  }
}

void Lowering::bind(Tensor value, Tensor lowered, ir::TensorMap& mapping) {
  // Lowering may map several tensors to one, and each x of a gradient must collect only its own part.
  const bool is_target = lowered && region_.gradient_targets.contains(value);
  mapping[value] = is_target ? ops::identity(lowered) : lowered;
  if (is_target) mapping[value]->producer().op = kGradientTarget;
  if (options_.label_for && lowered && lowered->label.empty() && value->source)
    lowered->label = options_.label_for(value->source);
}

void Lowering::lower_node(const ir::Node& node, ir::TensorMap& mapping) {
  const bool is_source = node.graph().stage() == ir::Graph::Stage::source;
  ir::Graph::Cursor cursor = target_.cursor;
  cursor.origin = is_source ? std::make_shared<const std::string>(node.describe()) : node.origin;
  const CursorScope scope(target_, cursor);
  const bool has_own_mode = training() && node.dialect && !node.regions.empty() && node.dialect->has_own_mode(node);
  const SaveAndRestore entered(scope_, {&mapping, scope_.has_own_mode || has_own_mode});
  const ir::Node& exit = (cursor.region ? *cursor.region : target_).exit();
  const size_t known_effects = exit.control_inputs().size();
  try {
    const Tensors outputs = build(node, look_up(node.inputs(), mapping));
    for (size_t i = known_effects; i < exit.control_inputs().size(); ++i)
      ops::pass_out_moved_statistics(*exit.control_inputs()[i]);
    for (size_t i = 0; i < node.output_count(); ++i) {
      const Tensor lowered = i < outputs.size() ? outputs[i] : Tensor();
      if (!lowered && !node.output(i)->users().empty()) unsupported("output {} is not supported", i);
      bind(node.output(i), lowered, mapping);
    }
  } catch (const Error& error) {
    // Only the innermost node is named.
    if (!is_source || error.what() == last_message_) throw;
    last_message_ = error.within(*cursor.origin).what();
    throw Error(error.kind(), last_message_);
  }
}

Tensors Lowering::build(const ir::Node& node, const Tensors& inputs) {
  if (node.role == ir::Role::input) fail("this input is needed, but was not fed");
  if (node.role != ir::Role::computed) return {read_stored(node)};
  if (node.dialect) return node.dialect->lower(node, inputs, *this);
  if (node.def->expand) return node.def->expand(node, inputs, *this);
  return emit_many(target_, *node.def, inputs, node.params);
}

Tensor Lowering::read_stored(const ir::Node& node) {
  if (node.role != ir::Role::constant) return emit_stored(target_, node.cell, node.role);
  if (node.graph().stage() == ir::Graph::Stage::source) constants.emplace_back(node.cell, node.cell->version());
  return constant(target_, node.cell->read());
}

void replay(ir::Graph& target, const Tensors& wanted, ir::TensorMap& mapping) {
  replay_nodes(target, ir::ancestors_of(wanted), mapping);
}

void replay_nodes(ir::Graph& target, const ir::Nodes& nodes, ir::TensorMap& mapping) {
  Lowering(target).lower_nodes(nodes, mapping);
}

}  // namespace regraft
