// Folding a batch norm into the weights of the convolution or matrix product before it, or of the one after it.
//
// The weights are never changed in place, since other nodes and compiled functions may share them.
#include <algorithm>

#include "edit/channel_affine.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "ir/order.h"
#include "ops/elementwise.h"
#include "regraft/graph.h"

namespace regraft {
namespace {

using Values = ChannelAffine::Values;

/// A linear layer that is nothing more, and whose weights are fixed.
std::optional<LinearLayer> as_product(const ir::Node& node) {
  if (node.output_count() != 1 || !node.control_inputs().empty() || !node.control_users().empty()) return {};
  const std::optional<LinearLayer> layer = as_linear(node);
  if (!layer || layer->has_activation || node.output().rank() == 0 || node.output()->failure) return {};
  return node.input(1)->type().is_static() && !fixed_sources(node.input(1)).empty() ? layer : std::nullopt;
}

class BatchNormFolder {
 public:
  explicit BatchNormFolder(Graph graph) : graph_(std::move(graph)), edit_(*graph_.operator->()) {}

  int64_t run(FoldInto into) {
    int64_t count = 0;
    std::unordered_set<const ir::Node*> folded;
    for (ir::Node* node : ir::ancestors(graph_->nodes())) {
      const size_t first = leftovers_.size();
      if (folded.contains(node) || !(into == FoldInto::previous ? fold_after(*node) : fold_onwards(*node))) continue;
      folded.insert(leftovers_.begin() + static_cast<ptrdiff_t>(first), leftovers_.end());
      ++count;
    }
    edit_.commit("cannot fold the batch norms");
    remove_unused(*graph_.operator->(), leftovers_);
    for (const auto& [node, node_name, tensor_name] : pending_names_) {
      graph_->set_name(*node, node_name);
      graph_->set_name(node->output(), tensor_name);
    }
    return count;
  }

 private:
  /// A new node, and the names that it takes once the old ones are gone.
  struct PendingName {
    ir::Node* node;
    std::string node_name;
    std::string tensor_name;
  };

  /// product(x, w) * s + b is product(x, w * s) + b.
  bool fold_after(ir::Node& node) {
    const std::optional<LinearLayer> product = as_product(node);
    if (!product) return false;
    const Tensor bias = node.inputs().size() > 2 ? node.input(2) : Tensor();
    const std::optional<ChannelAffine> run = ChannelAffine::after(node.output(), product->channel_axis, bias);
    if (!run) return false;

    Tensors inputs{node.input(0), scaled_weights(node, product->out_axis, run->scale())};
    if (product->takes_bias) inputs.push_back(store(node, "/folded_bias", Array(run->shift())));
    ir::Node& copy = graph_->add(node, inputs, 0);
    copy.position = node.position;
    copy.add_output(node.output()->facts())->declared = node.output()->declared;
    graph_->name_after(copy, node.name() + "/folded");

    const Tensor old = run->result();
    if (product->takes_bias || is_zero(run->shift())) {
      edit_.reroute(old, copy.output());
      const bool needs_node_name = node.dialect && node.dialect->names_tensors_by_node();
      pending_names_.push_back({&copy, (needs_node_name ? old->producer() : node).name(), old.name()});
    } else {
      const Tensor sum = copy.output() + store(node, "/folded_bias", run->aligned(run->shift()));
      edit_.reroute(old, sum);
      pending_names_.push_back({&sum->producer(), old->producer().name(), old.name()});
      pending_names_.push_back({&copy, node.name(), node.output().name()});
    }
    leave({&node});
    leave(run->nodes());
    return true;
  }

  bool fold_onwards(const ir::Node& node) {
    if (node.output_count() == 0 || node.cell || !node.output().has_rank() || node.output().rank() < 2) return false;
    return fold_onwards(node.output(), 1) || fold_onwards(node.output(), node.output().rank() - 1);
  }

  /// product(relu(x * s + b), w) is product(relu(x + b / s), s * w), for a positive s. The shift stays where it is, or
  /// it would reach the padding.
  bool fold_onwards(Tensor x, int axis) {
    const std::optional<ChannelAffine> run = ChannelAffine::after(x, axis);
    ir::Node* next = run ? sole_reader(run->result()) : nullptr;
    if (!next) return false;
    ir::Node* activation = is_kind(*next, {NodeKind::relu, NodeKind::relu6}) ? next : nullptr;
    const Tensor operand = activation ? activation->output() : run->result();
    ir::Node* node = sole_reader(operand);
    const std::optional<LinearLayer> product = node && node->input(0) == operand ? as_product(*node) : std::nullopt;
    const Values& scale = run->scale();
    if (!product || product->channel_axis != axis || node->output().rank() != x.rank()) return false;
    if (node->input(1)->type().dim(product->in_axis) != std::ssize(scale)) return false;
    if (std::ranges::any_of(scale, [&](double factor) { return activation ? factor <= 0 : factor == 0; })) return false;

    const auto unscaled = [&](const char* suffix, Values values) {
      std::ranges::transform(values, scale, values.begin(), std::divides());
      return store(*node, suffix, run->aligned(values));
    };
    if (!is_zero(run->shift())) x = x + unscaled("/folded_shift", run->shift());
    if (activation) x = ops::relu(x);
    if (activation && kind_of(*activation) == NodeKind::relu6)
      x = ops::minimum(x, unscaled("/folded_limit", Values(scale.size(), 6)));
    leave(run->nodes());
    if (activation) leave({activation});
    std::ranges::copy(fixed_sources(node->input(1)), std::back_inserter(leftovers_));
    edit_.set_input(*node, 1, scaled_weights(*node, product->in_axis, scale));
    edit_.set_input(*node, 0, x);
    return true;
  }

  static bool is_zero(const Values& values) {
    return std::ranges::all_of(values, [](double value) { return value == 0; });
  }

  /// A new leaf for a product, which is trainable if its weights were.
  Tensor store(const ir::Node& product, const char* suffix, const Array& value) {
    const std::string name = graph_->unique_name(product.name() + suffix);
    const Array converted = value.cast(product.output().dtype());
    const bool is_trainable =
        std::ranges::count(fixed_sources(product.input(1)), ir::Role::weight, &ir::Node::role) > 0;
    return is_trainable ? graph_.variable(name, converted) : graph_.constant(converted, name);
  }

  Tensor scaled_weights(const ir::Node& product, int axis, const Values& scale) {
    const Array weights = fixed_value(product.input(1));
    const int64_t stride = element_count({weights.shape().begin() + axis + 1, weights.shape().end()});
    Values values = weights.to_doubles();
    for (int64_t i = 0; i < weights.size(); ++i) values[i] *= scale[i / stride % std::ssize(scale)];
    return store(product, "/folded_weights", {values, weights.shape()});
  }

  /// Marks nodes for removal, with those that may have served only them.
  void leave(const ir::Nodes& nodes) {
    for (ir::Node* node : nodes) {
      leftovers_.push_back(node);
      for (const Tensor input : node->inputs()) {
        if (input) std::ranges::copy(fixed_sources(input), std::back_inserter(leftovers_));
      }
    }
  }

  Graph graph_;
  Transaction edit_;
  ir::Nodes leftovers_;
  std::vector<PendingName> pending_names_;
};

}  // namespace

int64_t Graph::fold_batch_norms(FoldInto into) { return BatchNormFolder(*this).run(into); }

}  // namespace regraft
