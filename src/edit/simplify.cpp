// Making a graph smaller for inference. The compiler's own rules decide what is equal to what, on the graph's core
// view, and the nodes that stay are still those of the file.
#include "passes/simplify.h"

#include <algorithm>
#include <map>

#include "edit/batch_norms.h"
#include "edit/bodies.h"
#include "edit/branches.h"
#include "edit/calls.h"
#include "edit/core_view.h"
#include "edit/kinds.h"
#include "edit/stored_values.h"
#include "edit/transaction.h"
#include "ir/edit_rules.h"
#include "ir/order.h"
#include "ops/shape.h"
#include "ops/slicing.h"
#include "passes/patterns.h"
#include "regraft/inspect.h"

namespace regraft {
namespace {

/// Keeps track of a value while its graph is simplified.
constinit const OpDef tap_op{.name = "tap", .kind = OpKind::structural};

bool is_wanted(Tensor tensor) {
  return ir::is_declared_output(tensor) || std::ranges::count(tensor->users(), &tensor->graph().exit()) > 0;
}

/// The nodes that stay whether or not anything reads them. A file's other loose ends are of no use to its outputs.
ir::Nodes ends_of(ir::Graph& graph) {
  const bool has_interface = !graph.outputs.empty() || owner_of(graph);
  ir::Nodes ends = graph.nodes();
  std::erase_if(ends, [&](const ir::Node* node) {
    if (node->role == ir::Role::input) return false;
    if (!successors(*node).empty() || (node->cell && has_interface)) return true;
    if (std::ranges::any_of(node->outputs(), ir::is_declared_output)) return true;
    const bool may_serve_others = !node->dialect || node->output_count() == 0 || changes_state(*node) ||
                                  kind_of(*node) == NodeKind::call || !node->control_inputs().empty();
    return has_interface && (!may_serve_others || owner_of(graph));
  });
  return ends;
}

bool remove_unneeded(ir::Graph& graph, ir::Nodes ends) {
  for (const auto& [name, output] : graph.outputs) ends.push_back(&output->producer());
  ends.push_back(&graph.exit());
  std::vector<bool> is_needed(graph.id_limit());
  for (const ir::Node* node : ir::ancestors(ends)) is_needed[node->id()] = true;
  ir::Nodes unneeded = graph.nodes();
  std::erase_if(unneeded, [&](const ir::Node* node) { return is_needed[node->id()]; });
  if (!unneeded.empty()) remove_nodes(graph, unneeded);
  return !unneeded.empty();
}

/// A scale of ones or a bias of zeros, as an untrained layer has.
bool is_neutral_weight(const ir::Node& leaf) {
  if (leaf.role != ir::Role::weight || leaf.output()->users().size() != 1 || is_wanted(leaf.output())) return false;
  const ir::Node& reader = *leaf.output()->users()[0];
  const bool adds = is_kind(reader, {NodeKind::add, NodeKind::add_to_first_channels, NodeKind::add_to_last_channels});
  if (!adds && kind_of(reader) != NodeKind::multiply) return false;
  return std::ranges::all_of(leaf.cell->read().to_doubles(), [&](double x) { return x == (adds ? 0 : 1); });
}

/// Whether a core op leaves the elements where they lie.
bool keeps_order(const ir::Node& part) {
  if (!part.is(ops::transpose_op)) return part.def->kind == OpKind::view;
  ops::Axes long_axes = part.params.as<ops::OnAxes>().axes;
  std::erase_if(long_axes, [&](int64_t axis) { return part.input(0)->type().dim(axis) == 1; });
  return std::ranges::is_sorted(long_axes);
}

/// The start, the stop and the step of a slice, by axis. Empty unless they are constants.
using Bounds = std::map<int64_t, Shape>;

Bounds bounds_of(const ir::Node& slice) {
  Bounds bounds;
  const auto& [axes, steps] = slice.params.as<ops::Slicing>();
  for (size_t i = 0; i < axes.size() && slice.input(1)->known() && slice.input(2)->known(); ++i)
    bounds[axes[i]] = {slice.input(1)->known().to_integers()[i], slice.input(2)->known().to_integers()[i], steps[i]};
  return bounds;
}

/// One pass over a graph or a draft, from its ends backwards.
class Sweep {
 public:
  explicit Sweep(ir::Graph& graph) : graph_(graph), edit_(graph) {}

  /// Returns whether anything changed.
  bool run() {
    const ir::Nodes ends = ends_of(graph_);
    const ir::Nodes nodes = in_order(graph_);
    find_values(nodes);
    StoredValues stored(nodes, values_, is_wanted);
    const NodeSet pinned(ends.begin(), ends.end());
    for (auto next = nodes.rbegin(); next != nodes.rend(); ++next) {
      for (const Tensor output : (*next)->outputs()) {
        if (!is_read(output) || !values_.contains(output)) continue;
        if (const Tensor better = improve(output, stored)) replace(output, better);
      }
      if (!pinned.contains(*next) && !is_needed(**next)) is_dead_.insert(*next);
    }
    if (heirs_.empty()) return false;
    edit_.commit("cannot simplify the graph");
    remove_unneeded(graph_, ends);
    for (const auto& [old, made] : heirs_) {
      if (!old->producer().removed() || made->producer().removed() || !edit_.is_new(made->producer())) continue;
      graph_.set_name(made, old->name());
      if (!graph_.find_node(old->producer().name())) graph_.set_name(made->producer(), old->producer().name());
    }
    publish(graph_);
    return true;
  }

 private:
  /// Gives equal tensors the same core value.
  void find_values(const ir::Nodes& nodes) {
    // Whether one of these has a value depends on which side is taken, and not only on its operands.
    NodeSet in_flow;
    std::vector<std::pair<Tensor, const ir::Node*>> taps;
    for (const ir::Node* node : nodes) {
      view_.add(*node);
      note_movement(*node);
      if (is_neutral_weight(*node) && !view_.is_opaque(*node))
        view_.bind(node->output(), constant(view_.graph(), node->cell->read()));
      const auto is_in_flow = [&](const ir::Node* before) { return in_flow.contains(before); };
      if (is_kind(*node, {NodeKind::switch_branch, NodeKind::enter_loop}) ||
          std::ranges::any_of(predecessors(*node), is_in_flow)) {
        in_flow.insert(node);
        continue;
      }
      for (const Tensor output : node->outputs()) {
        if (!view_.value_of(output)) continue;
        ir::Node& tap = emit_typed(view_.graph(), {.def = &tap_op}, {view_.value_of(output)}, {});
        keep_for_effect(tap);
        taps.emplace_back(output, &tap);
      }
    }
    simplify(view_.graph());
    for (const auto& [tensor, tap] : taps) {
      Tensor value = tap->input(0);
      if (const std::optional<Dims>& sizes = value->facts().elements;
          sizes && std::ranges::none_of(*sizes, &Dim::is_unknown))
        value = find_equal_sizes(value);
      const Tensor base = first_of_same_shape(value);
      firsts_.emplace(base, tensor);
      if (!view_.is_opaque(tensor->producer())) values_[tensor] = base;
    }
  }

  /// Whether the node does no more than to reshape, to transpose or to slice its first input.
  void note_movement(const ir::Node& node) {
    if (view_.is_opaque(node) || node.inputs().empty() || node.output_count() != 1) return;
    const Tensor operand = view_.value_of(node.input(0));
    Tensor value = view_.value_of(node.output());
    if (!value) return;
    if (const ir::Node* transpose = value->produced_by(ops::transpose_op); transpose && transpose->input(0) == operand)
      orders_[&node] = transpose->params.as<ops::OnAxes>().axes;
    if (const ir::Node* slice = value->produced_by(ops::slice_op); slice && slice->input(0) == operand)
      slices_[&node] = bounds_of(*slice);
    while (value != operand && keeps_order(value->producer())) value = value->producer().input(0);
    if (value == operand) views_.insert(&node);
  }

  /// Sizes that are read from different tensors may be known to agree.
  Tensor find_equal_sizes(Tensor value) {
    Tensors& candidates = sizes_[to_string(value->type()) + to_string(*value->facts().elements)];
    const auto is_equal = [&](Tensor other) { return other->facts().elements == value->facts().elements; };
    const auto found = std::ranges::find_if(candidates, is_equal);
    return found == candidates.end() ? candidates.emplace_back(value) : *found;
  }

  /// The compiler's rules see through a chain of views only if its sizes are static.
  static Tensor first_of_same_shape(Tensor value) {
    Tensor found = value;
    for (int steps = 0; steps < kLongestChain && value->producer().def->kind == OpKind::view; ++steps) {
      value = value->producer().input(0);
      if (value.has_rank() && same_shape(value, found)) found = value;
    }
    return found;
  }

  bool is_read(Tensor tensor) const {
    return ir::is_declared_output(tensor) ||
           std::ranges::any_of(tensor->users(), [&](const ir::Node* user) { return !is_dead_.contains(user); });
  }

  bool is_needed(const ir::Node& node) const {
    return std::ranges::any_of(node.outputs(), [&](Tensor output) { return is_read(output); }) ||
           std::ranges::any_of(node.control_users(), [&](const ir::Node* user) { return !is_dead_.contains(user); });
  }

  void replace(Tensor old, Tensor made) {
    edit_.reroute(old, made, [&](const ir::Node& reader, size_t) { return !is_dead_.contains(&reader); });
    heirs_.emplace_back(old, made);
  }

  /// A tensor with the same value that takes fewer nodes, or null.
  Tensor improve(Tensor tensor, StoredValues& stored) {
    const ir::Node& node = tensor->producer();
    const EditRules* rules = EditRules::of(node);
    const bool keeps_name = node.dialect && node.dialect->names_tensors_by_node() && ir::is_declared_output(tensor);
    if (node.cell)
      return rules && rules->is_needless_node(node) ? store(node.cell->read(), node.role, &node) : Tensor();
    const Tensor first = firsts_.at(values_.at(tensor));
    // An output cannot go by the name of an input or of another output, so a file would get the copy back.
    const bool is_needed_copy = is_wanted(tensor) && node.inputs().size() == 1 && node.input(0) == first &&
                                (first->producer().role != ir::Role::computed || is_wanted(first));
    if (is_needed_copy || (keeps_name && first != tensor)) return {};
    if (first != tensor) return first;
    if (const Array value = keeps_name ? Array() : stored.value_of(tensor)) return store(value, stored.role_of(tensor));
    if (node.output_count() != 1 || !node.control_users().empty()) return {};
    if (const Tensor reshaped = merge_views(tensor)) return reshaped;
    if (const Tensor transposed = merge_transposes(tensor)) return transposed;
    if (const Tensor sliced = merge_slices(tensor)) return sliced;
    return fuse_bias(node);
  }

  Tensor store(const Array& value, ir::Role role, const ir::Node* like = nullptr) {
    const Tensor leaf = build_in(graph_, [&] { return emit_stored(graph_, std::make_shared<Cell>(value), role); });
    if (like && role != ir::Role::constant) leaf->producer().cell = like->cell;
    return leaf;
  }

  /// A node like `model` that computes what `old` is.
  Tensor add_like(const ir::Operation& model, const Tensors& inputs, Tensor old) {
    ir::Node& node = graph_.add(model, inputs, 0);
    node.position = old->producer().position;
    node.add_output(old->facts())->declared = old->declared;
    graph_.name_after(node, old->producer().name());
    return node.output();
  }

  /// A chain of views with a reshape in it is one reshape, whose shape is a constant if that can say it.
  Tensor merge_views(Tensor tensor) {
    const ir::Node* reshape = nullptr;
    Tensor base = tensor;
    for (int steps = 0; steps < kLongestChain && values_.contains(base) && views_.contains(&base->producer());
         ++steps) {
      if (base != tensor && (base->users().size() > 1 || is_wanted(base))) break;
      const ir::Node& node = base->producer();
      if (!reshape && kind_of(node) == NodeKind::reshape && node.inputs().size() == 2) reshape = &node;
      base = node.input(0);
    }
    if (!reshape) return {};
    for (const Tensor from : {base, reshape->input(0)}) {
      const bool is_as_now = from == tensor->producer().input(0) && reshape->input(1)->producer().cell;
      const Array shape = is_as_now ? Array() : constant_shape(*reshape, from, tensor);
      if (shape) return add_like(*reshape, {from, store(shape, ir::Role::constant)}, tensor);
    }
    return {};
  }

  /// Formats differ in what a size of 0 means, so each way to write the shape is tried out.
  Array constant_shape(const ir::Node& reshape, Tensor from, Tensor to) {
    const Type& type = view_.value_of(to)->type();
    const Type& given = view_.value_of(from)->type();
    if (!type.shape || !given.shape || reshape.input(1).dtype() == DType::unknown ||
        std::ranges::count(*type.shape, Dim(0)) > 0)
      return {};
    for (const bool copies_sizes : {false, true}) {
      Shape sizes;
      for (const Dim& size : type.dims()) {
        const bool is_copy = copies_sizes && sizes.size() < given.dims().size() && given.dims()[sizes.size()] == size;
        sizes.push_back(size.is_static() ? size.size() : is_copy ? 0 : -1);
      }
      const auto open = std::ranges::count(sizes, -1);
      // Beside a copy of a size that is 0, nothing tells what -1 stands for.
      if (open > 1 || (open == 1 && std::ranges::count(sizes, 0) > 0)) continue;
      Array shape = Array(sizes).cast(reshape.input(1).dtype());
      const Tensors tried = view_.try_out(reshape, {stand_in(view_.graph(), {given}), constant(view_.graph(), shape)});
      if (!tried.empty() && (!copies_sizes || tried[0].shape() == type.shape)) return shape;
    }
    return {};
  }

  Tensor merge_transposes(Tensor tensor) {
    const ir::Node& node = tensor->producer();
    if (!orders_.contains(&node) || !orders_.contains(&node.input(0)->producer())) return {};
    const Tensor middle = node.input(0);
    const Tensor base = middle->producer().input(0);
    ops::Axes order = orders_.at(&node);
    for (int64_t& axis : order) axis = orders_.at(&middle->producer())[axis];
    if (!node.dialect) return build_in(graph_, [&] { return ops::transpose(base, order); });
    // The order is an operand, or the attribute that has it now.
    if (node.inputs().size() == 2 && node.input(1)->known() &&
        node.input(1)->known().to_integers() == orders_.at(&node))
      return add_like(node, {base, store(Array(order).cast(node.input(1).dtype()), ir::Role::constant)}, tensor);
    ir::Operation changed = static_cast<const ir::Operation&>(node);
    if (node.inputs().size() != 1 || changed.attrs.size() != 1 ||
        !(changed.attrs.begin()->second == Attribute(orders_.at(&node))))
      return {};
    changed.attrs.begin()->second = order;
    return add_like(changed, {base}, tensor);
  }

  /// Slices of different axes are one, if their op takes its operands joined.
  Tensor merge_slices(Tensor tensor) {
    const ir::Node& outer = tensor->producer();
    if (!slices_.contains(&outer)) return {};
    const Tensor middle = outer.input(0);
    const ir::Node& inner = middle->producer();
    if (!slices_.contains(&inner) || middle->users().size() > 1 || is_wanted(middle) || !outer.dialect ||
        inner.op != outer.op || inner.inputs().size() != outer.inputs().size())
      return {};
    Bounds wanted = slices_.at(&inner);
    wanted.insert(slices_.at(&outer).begin(), slices_.at(&outer).end());
    if (wanted.size() < slices_.at(&inner).size() + slices_.at(&outer).size() || slices_.at(&inner).empty() ||
        slices_.at(&outer).empty())
      return {};
    std::vector<Array> operands;
    Tensors values{stand_in(view_.graph(), {view_.value_of(inner.input(0))->type()})};
    for (size_t i = 1; i < outer.inputs().size(); ++i) {
      Shape joined;
      for (const Tensor operand : {inner.input(i), outer.input(i)}) {
        const Tensor value = operand ? view_.value_of(operand) : operand;
        if (!value || !value->known() || !is_integer(value.dtype())) return {};
        std::ranges::copy(value->known().to_integers(), std::back_inserter(joined));
      }
      values.push_back(constant(view_.graph(), operands.emplace_back(Array(joined).cast(outer.input(i).dtype()))));
    }
    const Tensors tried = view_.try_out(outer, values);
    const ir::Node* slice = tried.empty() ? nullptr : tried[0]->produced_by(ops::slice_op);
    if (!slice || slice->input(0) != values[0] || bounds_of(*slice) != wanted) return {};
    Tensors inputs{inner.input(0)};
    for (const Array& operand : operands) inputs.push_back(store(operand, ir::Role::constant));
    return add_like(outer, inputs, tensor);
  }

  /// A stored row that is added to a product of matrices.
  Tensor fuse_bias(const ir::Node& sum) {
    if (kind_of(sum) != NodeKind::add || sum.inputs().size() != 2) return {};
    for (const size_t side : {0, 1}) {
      const Tensor product = sum.input(side);
      const Tensor bias = sum.input(1 - side);
      const ir::Node& node = product->producer();
      const EditRules* rules = EditRules::of(node);
      if (!rules || !values_.contains(product) || product->users().size() > 1 || is_wanted(product) ||
          !bias->producer().cell || !product.has_rank() || product.rank() != 2 || bias.rank() == 0 || bias.rank() > 2 ||
          bias->type().element_count() != product->type().dim(1) || bias->type().dim(-1) != product->type().dim(1))
        continue;
      if (const std::optional<ir::Operation> fused = rules->with_bias(node))
        return add_like(*fused, {node.input(0), node.input(1), bias}, sum.output());
    }
    return {};
  }

  static constexpr int kLongestChain = 16;

  ir::Graph& graph_;
  Transaction edit_;
  CoreView view_{graph_, CoreView::Purpose::inference};
  /// For the tensors that may be replaced.
  ir::TensorMap values_;
  /// The first tensor that has each value.
  ir::TensorMap firsts_;
  std::unordered_map<std::string, Tensors> sizes_;
  NodeSet views_;
  std::unordered_map<const ir::Node*, ops::Axes> orders_;
  std::unordered_map<const ir::Node*, Bounds> slices_;
  NodeSet is_dead_;
  std::vector<std::pair<Tensor, Tensor>> heirs_;
};

int64_t count_nodes(ir::Graph& root) {
  int64_t count = 0;
  for_each_graph(root, [&](const ir::Graph& graph) { count += std::ssize(visible_nodes(graph)); });
  return count;
}

void simplify_one(ir::Graph& graph, const std::unordered_set<Tensor>& assigned) {
  // A round is only needed for what the one before it has made constant.
  constexpr int kMostRounds = 16;
  for (int round = 0; round < kMostRounds; ++round) {
    if (remove_unneeded(graph, ends_of(graph))) publish(graph);
    bool has_changed = fold_constant_branches(graph) > 0;
    has_changed |= Sweep(graph).run();
    has_changed |= fold_scales_and_shifts(graph, assigned) > 0;
    if (!has_changed) break;
  }
}

/// From the innermost bodies outwards, with what only they needed.
void drop_unread_captures(ir::Graph& root) {
  std::vector<ir::Graph*> graphs;
  for_each_graph(root, [&](ir::Graph& graph) { graphs.push_back(&graph); });
  for (auto graph = graphs.rbegin(); graph != graphs.rend(); ++graph) {
    const ir::Nodes ends = ends_of(**graph);
    bool has_changed = false;
    for (ir::Node* node : (*graph)->nodes()) has_changed |= drop_unread_operands(*node);
    if (!has_changed) continue;
    remove_unneeded(**graph, ends);
    publish(**graph);
  }
}

}  // namespace

int64_t simplify_unchecked(Graph& graph) {
  ir::Graph& root = *graph.operator->();
  check_editable(root);
  open_calls(root);
  inline_opened_calls(root);
  const int64_t before = count_nodes(root);
  {
    const BulkEdit bulk(root);
    const std::unordered_set<Tensor> assigned = assigned_by(ir::nodes_behind(root.outputs));
    for_each_graph(root, [&](ir::Graph& each) { simplify_one(each, assigned); });
  }
  const BulkEdit bulk(root);
  drop_unread_captures(root);
  return before - count_nodes(root);
}

}  // namespace regraft
