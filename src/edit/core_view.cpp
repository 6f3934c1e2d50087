#include "edit/core_view.h"

#include <algorithm>

#include "autodiff/custom_gradient.h"
#include "autodiff/dependence.h"
#include "base/save_and_restore.h"
#include "edit/drafts.h"
#include "edit/kinds.h"
#include "ir/calls.h"
#include "ir/edit_rules.h"
#include "ir/order.h"
#include "ops/elementwise.h"
#include "ops/shape.h"
#include "ops/slicing.h"
#include "ops/training.h"

namespace regraft {
namespace {

/// What is known of a draft's parameter may follow from a default, or from a constant that is differentiated against.
bool is_constant_throughout(Tensor parameter) {
  const Tensor operand = parameter->known() ? operand_for(parameter) : Tensor();
  if (!operand || is_differentiated_against(operand)) return false;
  return operand->producer().role == ir::Role::constant ||
         (operand->producer().role == ir::Role::input && is_constant_throughout(operand));
}

}  // namespace

/// Lowers single nodes. It can tell whether one would act otherwise in training.
class CoreView::Builder : public Lowering {
 public:
  Builder(ir::Graph& core, const ir::Graph& source, const ir::TensorMap& values) : Lowering(core), values_(values) {
    for (const ir::Node* node : source.nodes()) {
      if (node->role == ir::Role::weight) mode_.trained.insert(node->cell.get());
    }
  }

  Tensors outputs_of(const ir::Node& node, const Tensors& inputs) {
    was_asked_ = false;
    return build(node, inputs);
  }

  /// For the node that was just lowered, to so many parts.
  bool depends_on_mode(const ir::Node& node, const Tensors& inputs, size_t parts) {
    if (!was_asked_) return false;
    const SaveAndRestore trial(is_training_, true);
    const size_t first = graph().id_limit();
    build(node, inputs);
    return graph().id_limit() - first != parts;
  }

  Tensor lowered(Tensor earlier) const override {
    const auto found = values_.find(earlier);
    if (found == values_.end() || !found->second) fail("the type of {} is unknown", earlier);
    return found->second;
  }

  bool training() const override { return mode() != nullptr; }
  const TrainingMode* mode() const override {
    was_asked_ = true;
    return is_training_ ? &mode_ : nullptr;
  }

 private:
  const ir::TensorMap& values_;
  TrainingMode mode_;
  bool is_training_ = false;
  mutable bool was_asked_ = false;
};

CoreView::CoreView(ir::Graph& source, Purpose purpose)
    : source_(source),
      purpose_(purpose),
      core_(std::make_shared<ir::Graph>(source.evaluator(), ir::Graph::Stage::lowered)),
      builder_(std::make_unique<Builder>(*core_, source, values_)),
      // A saver's assignments are no part of a run.
      assigned_(assigned_by(purpose == Purpose::inference || source.outputs.empty()
                                ? source.nodes()
                                : ir::nodes_behind(source.outputs))) {
  for (const Tensor parameter : source.parameters()) {
    if (std::ranges::any_of(parameter->users(), [](const ir::Node* user) { return changes_state(*user); }))
      assigned_.insert(parameter);
  }
}

CoreView::~CoreView() = default;

bool CoreView::must_be_opaque(const ir::Node& node) const {
  const EditRules* rules = EditRules::of(node);
  if (node.role == ir::Role::input || node.output_count() == 0 || (rules && rules->is_default(node))) return true;
  if (std::ranges::any_of(node.outputs(), is_differentiated_against)) return true;
  if (node.cell) return assigned_.contains(node.output());
  if (purpose_ == Purpose::inference && rules && rules->has_own_form(node)) return true;
  const bool is_plain_core = node.def && (node.def->kind != OpKind::structural || node.is(ops::identity_op) ||
                                          ir::opened_call(node) || node.def->name == "deferred");
  const auto is_unseen = [&](Tensor input) { return input && (!value_of(input) || assigned_.contains(input)); };
  return (node.def && !is_plain_core) || !node.regions.empty() || !node.control_inputs().empty() ||
         is_flow_or_state(node) || kind_of(node) == NodeKind::list_resource ||
         std::ranges::any_of(node.inputs(), is_unseen);
}

Tensors CoreView::lower(const ir::Node& node) {
  Tensors inputs;
  for (const Tensor input : node.inputs()) inputs.push_back(input ? value_of(input) : input);
  const size_t first = core_->id_limit();
  Tensors outputs = try_out(node, inputs);
  if (outputs.empty()) return {};
  ir::Nodes parts = core_->nodes(first);
  // The rules drop what only shapes a gradient, and take ranks for granted.
  const auto misleads_rules = [](const ir::Node* part) {
    const bool takes_any_rank = part->is(ops::identity_op) || part->is(ops::cast_op);
    return part->is(ops::stop_gradient_op) || part->is(custom_gradient_op) ||
           (!takes_any_rank && !std::ranges::all_of(part->inputs(), &Tensor::has_rank));
  };
  try {
    if (purpose_ == Purpose::inference ? std::ranges::any_of(parts, misleads_rules)
                                       : builder_->depends_on_mode(node, inputs, core_->id_limit() - first))
      return {};
  } catch (const Error&) {
    return {};
  }
  for (const ir::Node* part : parts) origins_[part] = &node;
  parts_[&node] = std::move(parts);
  return outputs;
}

Tensors CoreView::try_out(const ir::Node& node, const Tensors& values) {
  try {
    Tensors outputs = builder_->outputs_of(node, values);
    outputs.resize(node.output_count());
    return outputs;
  } catch (const Error&) {
    return {};
  }
}

/// Inference gives up on a dtype where only a rank is missing, as behind branches whose ranks differ.
Type CoreView::guess_type(Tensor output) {
  const ir::Node& node = output->producer();
  const auto is_unseen = [&](Tensor input) { return input && !value_of(input); };
  if (node.role != ir::Role::computed || is_flow_or_state(node) || std::ranges::any_of(node.inputs(), is_unseen))
    return {};
  Tensors operands;
  for (const Tensor input : node.inputs()) operands.push_back(input ? value_of(input) : input);
  constexpr int kHighestRank = 5;
  for (int rank = node.regions.empty() ? -1 : 0; rank <= kHighestRank; ++rank) {
    for (size_t i = 0; rank >= 0 && i < operands.size(); ++i) {
      const Tensor given = node.input(i) ? value_of(node.input(i)) : Tensor();
      if (given && !given.has_rank() && !given->type().is_list())
        operands[i] = stand_in(*core_, {{given.dtype(), Dims(rank, Dim::unknown())}});
    }
    Tensors results;
    for (const bool side : {true, false}) {
      if (is_branch(node)) operands[0] = constant(*core_, Array::scalar(side));
      if (results.empty() && (side || is_branch(node))) results = try_out(node, operands);
    }
    const Tensor result = results.empty() ? Tensor() : results[output->index()];
    if (result && !result->type().is_list()) return rank < 0 ? result->type() : Type{result.dtype()};
  }
  return {};
}

void CoreView::add(const ir::Node& node) {
  const Tensors lowered = must_be_opaque(node) ? Tensors() : lower(node);
  for (const Tensor output : node.outputs()) {
    Tensor value = lowered.empty() ? Tensor() : lowered[output->index()];
    const bool is_constant = node.role == ir::Role::input && is_constant_throughout(output);
    Facts facts = is_constant ? output->facts() : Facts{output->type()};
    if (!value && purpose_ == Purpose::inference && facts.type.dtype == DType::unknown) facts.type = guess_type(output);
    bind(output, value ? value : stand_in(*core_, facts));
  }
}

ir::Nodes CoreView::add_all() {
  ir::Nodes nodes = in_order(source_);
  for (const ir::Node* node : nodes) add(*node);
  return nodes;
}

void CoreView::bind(Tensor tensor, Tensor value) {
  values_[tensor] = value;
  if (value) tensors_.emplace(value, tensor);
}

Tensor CoreView::value_of(Tensor tensor) const {
  const auto found = values_.find(tensor);
  return found == values_.end() ? Tensor() : found->second;
}

Tensor CoreView::tensor_of(Tensor value) const {
  const auto found = tensors_.find(value);
  return found == tensors_.end() ? Tensor() : found->second;
}

ir::Nodes CoreView::parts_of(const ir::Node& node) const { return is_opaque(node) ? ir::Nodes() : parts_.at(&node); }

const ir::Node* CoreView::origin_of(const ir::Node& part) const {
  const auto found = origins_.find(&part);
  return found == origins_.end() ? nullptr : found->second;
}

ir::Nodes in_order(const ir::Graph& graph) {
  ir::Nodes nodes = graph.nodes();
  std::ranges::stable_sort(nodes, {}, &ir::Node::position);
  std::unordered_set<Tensor> back_edges;
  for (const ir::Node* node : nodes) {
    if (kind_of(*node) == NodeKind::next_iteration) back_edges.insert(node->output());
  }
  return ir::ancestors(nodes, back_edges);
}

std::unordered_set<Tensor> assigned_by(const ir::Nodes& nodes) {
  std::unordered_set<Tensor> assigned;
  for (const ir::Node* node : nodes) {
    const bool may_assign_any = !node->regions.empty() && changes_state(*node);
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (!node->input(i) || !(may_assign_any || stores_into(*node, i))) continue;
      // A reference is handed into a loop or a branch that is spelt as edges.
      Tensor variable = node->input(i);
      while (is_kind(variable->producer(), {NodeKind::enter_loop, NodeKind::switch_branch}))
        variable = variable->producer().input(0);
      if (variable->producer().role > ir::Role::constant) assigned.insert(variable);
    }
  }
  return assigned;
}

bool only_moves(const ir::Node& part) {
  return part.def->kind == OpKind::view || part.is(ops::identity_op) || part.is(ops::transpose_op) ||
         part.is(ops::broadcast_to_op) || part.is(ops::slice_op) || part.is(ops::concatenate_op);
}

}  // namespace regraft
