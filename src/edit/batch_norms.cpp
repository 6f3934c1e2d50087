// Folding a batch norm into the weights of the convolution or matrix product before it, or of the one after it.
//
// The weights are never changed in place, since other nodes and compiled functions may share them.
#include "edit/batch_norms.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "array/narrow_dtypes.h"
#include "autodiff/dependence.h"
#include "edit/bodies.h"
#include "edit/calls.h"
#include "edit/core_view.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "ir/copy.h"
#include "ir/edit_rules.h"
#include "ir/order.h"
#include "ir/queries.h"
#include "ops/elementwise.h"
#include "regraft/graph.h"

namespace regraft {
namespace {

// Exporters spell an inference-mode batch norm as one op or as a multiplication and an addition, and may put a bias
// before it. All of these scale and shift each channel, so any run of them is one scale and one shift.

using Variables = std::unordered_set<Tensor>;

/// The longest run of nodes after a tensor that only scale and shift its channels.
class ChannelAffine {
 public:
  using Values = std::vector<double>;

  /// Nothing unless the run has a node, and a finite scale. `bias`, if not null, comes before the first node.
  static std::optional<ChannelAffine> after(Tensor start, int axis, const Variables& assigned, Tensor bias = {});

  /// Whether it has a scale for each channel, and not only a shift or one factor.
  bool scales_channels() const { return scales_channels_; }
  const ir::Nodes& nodes() const { return nodes_; }
  Tensor result() const { return nodes_.back()->output(); }
  const Values& scale() const { return scale_; }
  const Values& shift() const { return shift_; }
  /// A value for each channel, shaped to broadcast against the result.
  Array aligned(const Values& values) const;

 private:
  ChannelAffine(int axis, int64_t channels, const Variables& assigned)
      : assigned_(&assigned), axis_(axis), channels_(channels), scale_(channels, 1), shift_(channels, 0) {}

  std::optional<Values> vector_of(Tensor operand) const;
  std::optional<Values> broadcast_vector_of(Tensor operand, Tensor x) const;
  bool shift_by(const std::optional<Values>& values, double sign);
  bool scale_by(const std::optional<Values>& values, double power);
  bool take(const ir::Node& node, Tensor x);
  bool take_batch_norm(const BatchNormLayer& norm);
  bool take_arithmetic(const ir::Node& node, Tensor x);

  const Variables* assigned_;
  int axis_;
  int64_t channels_;
  ir::Nodes nodes_;
  Values scale_;
  Values shift_;
  bool scales_channels_ = false;
};

/// The one node that sees a tensor, if it has no control edges and only its first output is used.
ir::Node* sole_reader(Tensor tensor) {
  if (tensor->users().size() != 1 || ir::is_declared_output(tensor)) return nullptr;
  ir::Node* node = tensor->users()[0];
  if (node->output_count() == 0 || !node->control_inputs().empty() || !node->control_users().empty()) return nullptr;
  for (const Tensor output : node->outputs()) {
    if (output->index() > 0 && ir::is_used(output)) return nullptr;
  }
  return node->output().dtype() == tensor.dtype() && !node->output()->failure ? node : nullptr;
}

/// The nodes that compute a tensor from stored values alone, the same in every run. Empty if there is more to it, or
/// if a gradient is taken against any of it, which folding would cut off.
ir::Nodes fixed_sources(Tensor tensor, const Variables& assigned = {}) {
  ir::Nodes sources;
  for (ir::Nodes pending{&tensor->producer()}; !pending.empty();) {
    ir::Node& node = *pending.back();
    pending.pop_back();
    if (std::ranges::count(sources, &node) > 0) continue;
    if (const Tensor outer = node.role == ir::Role::input ? unchanging_operand(node.output()) : Tensor()) {
      if (is_differentiated_against(node.output())) return {};
      pending.push_back(&outer->producer());
      continue;
    }
    const bool is_plain = node.def ? node.def->kind != OpKind::structural
                                   : is_kind(node, {NodeKind::add, NodeKind::subtract, NodeKind::multiply,
                                                    NodeKind::divide, NodeKind::reshape, NodeKind::weight_transform});
    constexpr size_t kMostSources = 64;
    if (!(node.cell || is_plain) || !node.control_inputs().empty() || sources.size() == kMostSources) return {};
    if (std::ranges::any_of(node.outputs(), is_differentiated_against) || assigned.contains(node.output())) return {};
    sources.push_back(&node);
    for (const Tensor input : node.inputs()) {
      if (input) pending.push_back(&input->producer());
    }
  }
  return sources;
}

Array fixed_value(Tensor tensor) {
  const ir::Node& node = tensor->producer();
  if (node.cell) return node.cell->read();
  if (!owner_of(node.graph())) return tensor.graph().compile({tensor}, {})({})[0];
  if (node.role == ir::Role::input) return fixed_value(unchanging_operand(tensor));
  // A node of a body cannot be run where it lies.
  Graph alone;
  ir::TensorMap copies;
  for (const Tensor input : node.inputs()) {
    if (input) copies[input] = alone.constant(fixed_value(input));
  }
  ir::transplant({&tensor->producer()}, *alone.operator->(), copies);
  alone->invalidate_facts();
  return alone.run(copies.at(tensor));
}

std::optional<ChannelAffine> ChannelAffine::after(Tensor start, int axis, const Variables& assigned, Tensor bias) {
  if (!is_float(start.dtype()) || !sole_reader(start) || !start->type().dim(axis).is_static()) return {};
  ChannelAffine run(axis, start->type().dim(axis).size(), assigned);
  // The bias of a Gemm may be a matrix, and run along the rows.
  const bool is_matrix = bias && bias.has_rank() && bias.rank() > 1;
  if (bias && !run.shift_by(is_matrix ? run.broadcast_vector_of(bias, start) : run.vector_of(bias), 1)) return {};
  for (Tensor x = start; sole_reader(x) && run.take(*sole_reader(x), x); x = run.result())
    run.nodes_.push_back(sole_reader(x));
  const bool is_finite = std::ranges::all_of(run.scale_, [](double value) { return std::isfinite(value); });
  return !run.nodes_.empty() && is_finite ? std::optional(std::move(run)) : std::nullopt;
}

Array ChannelAffine::aligned(const Values& values) const {
  Shape shape(result().rank() - axis_, 1);
  shape[0] = channels_;
  return {values, shape};
}

/// A value for each channel, if the operand is fixed and has one element, or one for each along its only long axis.
std::optional<ChannelAffine::Values> ChannelAffine::vector_of(Tensor operand) const {
  if (!operand || !operand->type().is_static() || !is_float(operand.dtype())) return {};
  const Shape shape = operand->type().static_shape();
  const int64_t count = element_count(shape);
  if (count == 0 || (count > 1 && (count != channels_ || std::ranges::max(shape) != count))) return {};
  if (fixed_sources(operand, *assigned_).empty()) return {};
  Values values = fixed_value(operand).to_doubles();
  values.resize(channels_, values[0]);
  return values;
}

/// As `vector_of`, for an operand that is broadcast against `x`.
std::optional<ChannelAffine::Values> ChannelAffine::broadcast_vector_of(Tensor operand, Tensor x) const {
  if (!operand || !operand->type().is_static() || operand.rank() > x.rank()) return {};
  const int axis = axis_ - (x.rank() - operand.rank());
  const Dim along_channels = axis < 0 ? 1 : operand->type().dim(axis);
  return along_channels == operand->type().element_count() ? vector_of(operand) : std::nullopt;
}

bool ChannelAffine::shift_by(const std::optional<Values>& values, double sign) {
  for (int64_t c = 0; values && c < channels_; ++c) shift_[c] += sign * (*values)[c];
  return values.has_value();
}

bool ChannelAffine::scale_by(const std::optional<Values>& values, double power) {
  for (int64_t c = 0; values && c < channels_; ++c) {
    const double factor = std::pow((*values)[c], power);
    scale_[c] *= factor;
    shift_[c] *= factor;
  }
  return values.has_value();
}

bool ChannelAffine::take(const ir::Node& node, Tensor x) {
  const std::optional<BatchNormLayer> norm = node.input(0) == x ? as_batch_norm(node) : std::nullopt;
  return norm ? norm->channel_axis == axis_ && take_batch_norm(*norm) : take_arithmetic(node, x);
}

bool ChannelAffine::take_batch_norm(const BatchNormLayer& norm) {
  const auto scale = norm.scale ? vector_of(norm.scale) : Values(channels_, 1);
  const auto offset = norm.offset ? vector_of(norm.offset) : Values(channels_, 0);
  const auto mean = vector_of(norm.mean);
  auto variance = vector_of(norm.variance);
  if (!scale || !offset || !mean || !variance) return false;
  for (double& value : *variance) value += norm.epsilon;
  scales_channels_ = true;
  return shift_by(mean, -1) && scale_by(variance, -0.5) && scale_by(scale, 1) && shift_by(offset, 1);
}

bool ChannelAffine::take_arithmetic(const ir::Node& node, Tensor x) {
  if (node.inputs().size() != 2) return false;
  const bool is_first = node.input(0) == x;
  const Tensor other = node.input(is_first ? 1 : 0);
  const NodeKind kind = kind_of(node);
  if (kind == NodeKind::add_to_first_channels || kind == NodeKind::add_to_last_channels)
    return is_first && axis_ == (kind == NodeKind::add_to_first_channels ? 1 : x.rank() - 1) &&
           shift_by(vector_of(other), 1);
  if (kind == NodeKind::add) return shift_by(broadcast_vector_of(other, x), 1);
  if (kind == NodeKind::subtract) return is_first && shift_by(broadcast_vector_of(other, x), -1);
  const bool divides = is_first && kind == NodeKind::divide;
  if (!divides && kind != NodeKind::multiply) return false;
  if (!scale_by(broadcast_vector_of(other, x), divides ? -1 : 1)) return false;
  scales_channels_ |= other->type().element_count() == channels_;
  return true;
}

using Values = ChannelAffine::Values;

/// A linear layer that is nothing more, and whose weights are fixed.
std::optional<LinearLayer> as_product(const ir::Node& node, const Variables& assigned) {
  if (node.output_count() != 1 || !node.control_inputs().empty() || !node.control_users().empty()) return {};
  const std::optional<LinearLayer> layer = as_linear(node);
  if (!layer || layer->has_activation || node.output().rank() == 0 || node.output()->failure) return {};
  return node.input(1)->type().is_static() && !fixed_sources(node.input(1), assigned).empty() ? layer : std::nullopt;
}

/// Whether the product's weights are sure to stay finite under any of these factors. Those in float16 end at 65504.
bool can_scale(const ir::Node& product, const Values& scale) {
  if (product.input(1).dtype() != DType::float16) return true;
  const auto largest = [](const Values& values) {
    double found = 0;
    for (const double value : values) found = std::max(found, std::abs(value));
    return found;
  };
  return largest(fixed_value(product.input(1)).to_doubles()) * largest(scale) <= limits_of(DType::float16).highest;
}

class BatchNormFolder {
 public:
  /// With `takes_any`, a shift or a single factor is folded too if that saves a node.
  BatchNormFolder(ir::Graph& home, const Variables& assigned, bool takes_any)
      : graph_(home.root().shared_from_this()), home_(home), edit_(home), takes_any_(takes_any), assigned_(assigned) {
    for (const ir::Node* node : ir::nodes_behind(home.outputs)) needed_.insert(node);
  }

  int64_t run(FoldInto into) {
    int64_t count = 0;
    std::unordered_set<const ir::Node*> folded;
    for (ir::Node* node : ir::ancestors(home_.nodes())) {
      const size_t first = leftovers_.size();
      const auto fold = [&] {
        return into == FoldInto::previous ? fold_after(*node) || fold_across(*node) : fold_onwards(*node);
      };
      if (folded.contains(node) || !build_in(home_, fold)) continue;
      folded.insert(leftovers_.begin() + static_cast<ptrdiff_t>(first), leftovers_.end());
      ++count;
    }
    if (count == 0) return 0;
    edit_.commit("cannot fold the batch norms");
    std::erase_if(leftovers_, [&](const ir::Node* node) { return &node->graph() != &home_; });
    remove_unused(home_, leftovers_);
    for (const auto& [node, node_name, tensor_name] : pending_names_) {
      home_.set_name(*node, node_name);
      home_.set_name(node->output(), tensor_name);
    }
    publish(home_);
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
    const std::optional<LinearLayer> product = as_product(node, assigned_);
    if (!product) return false;
    const Tensor bias = node.inputs().size() > 2 ? node.input(2) : Tensor();
    const std::optional<ChannelAffine> run =
        ChannelAffine::after(node.output(), product->channel_axis, assigned_, bias);
    if (!run || !can_scale(node, run->scale())) return false;
    const bool saves_a_node = product->takes_bias || is_zero(run->shift()) || run->nodes().size() > 1;
    if (takes_any_ ? !saves_a_node || !has_own_weights(node, *run) : !run->scales_channels()) return false;

    Tensors inputs{node.input(0), scaled_weights(node, product->out_axis, run->scale())};
    if (product->takes_bias) inputs.push_back(store(node, "/folded_bias", Array(run->shift())));
    ir::Node& copy = home_.add(node, inputs, 0);
    copy.position = node.position;
    copy.add_output(node.output()->facts())->declared = node.output()->declared;
    home_.name_after(copy, node.name() + "/folded");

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

  /// Whether the weights that a fold would take in are read by nothing else that the outputs need. Those of the graph
  /// around a body are not known to be.
  bool has_own_weights(const ir::Node& product, const ChannelAffine& run) const {
    const auto is_shared = [&](const ir::Node* source) {
      const auto is_needed = [&](const ir::Node* user) { return needed_.empty() || needed_.contains(user); };
      const Tensor value = source->output();
      const bool matters = source->role == ir::Role::weight || (is_float(value.dtype()) && value.shape() != Dims{});
      return matters && (&source->graph() != &home_ || std::ranges::count_if(value->users(), is_needed) > 1);
    };
    ir::Nodes sources;
    for (size_t i = 1; i < product.inputs().size(); ++i) {
      if (product.input(i)) std::ranges::copy(fixed_sources(product.input(i)), std::back_inserter(sources));
    }
    for (const ir::Node* step : run.nodes()) {
      for (const Tensor input : step->inputs()) {
        std::ranges::copy_if(fixed_sources(input), std::back_inserter(sources),
                             [](const ir::Node* source) { return source->role == ir::Role::weight; });
      }
    }
    return std::ranges::none_of(sources, is_shared);
  }

  /// A product that gives some of the channels of a tensor, or some of their pixels.
  struct Share {
    ir::Node* node;
    int out_axis;
    int64_t first_channel;
    int64_t channels;
  };

  /// Lists the products whose results are only joined and moved about on their way to this tensor, if there is no more
  /// to it.
  bool find_shares(Tensor tensor, int axis, int64_t first_channel, std::vector<Share>& shares) const {
    ir::Node& node = tensor->producer();
    if (!sole_reader(tensor) || !tensor.has_rank() || !tensor->type().dim(axis).is_static()) return false;
    if (const std::optional<LinearLayer> product = as_product(node, assigned_)) {
      const Tensor bias = node.inputs().size() > 2 ? node.input(2) : Tensor();
      const int64_t channels = tensor->type().dim(axis).size();
      shares.push_back({&node, product->out_axis, first_channel, channels});
      return product->channel_axis == axis &&
             (!bias || (bias.shape() == Dims{channels} && !fixed_sources(bias, assigned_).empty()));
    }
    const EditRules* rules = EditRules::of(node);
    if (rules && rules->moves_pixels(node))
      return axis == tensor.rank() - 1 && find_shares(node.input(0), axis, first_channel, shares);
    const std::optional<int64_t> joined = rules && !tensor->failure ? rules->concatenation_axis(node) : std::nullopt;
    if (!joined) return false;
    for (const Tensor part : node.inputs()) {
      if (!is_float(part.dtype())) continue;
      if (!find_shares(part, axis, first_channel, shares)) return false;
      if (wrap_axis(*joined, tensor.rank()) == axis) first_channel += part->type().dim(axis).size();
    }
    return true;
  }

  /// For a concatenation of products, or the end of a dilated convolution that is spelt out. The shift stays after it.
  bool fold_across(const ir::Node& node) {
    const EditRules* rules = EditRules::of(node);
    if (!rules || node.output_count() != 1 || !node.output().has_rank() || node.output().rank() < 2) return false;
    return (rules->moves_pixels(node) || rules->concatenation_axis(node)) &&
           (fold_across(node, 1) || fold_across(node, node.output().rank() - 1));
  }

  bool fold_across(const ir::Node& node, int axis) {
    const std::optional<ChannelAffine> run = ChannelAffine::after(node.output(), axis, assigned_);
    std::vector<Share> shares;
    if (!run || !run->scales_channels() || !find_shares(node.output(), axis, 0, shares)) return false;
    if (takes_any_ && run->nodes().size() == 1 && !as_batch_norm(*run->nodes()[0])) return false;
    const auto can_take_it = [&](const Share& each) {
      return can_scale(*each.node, run->scale()) && (!takes_any_ || has_own_weights(*each.node, *run));
    };
    if (!std::ranges::all_of(shares, can_take_it)) return false;

    for (const auto& [product, out_axis, first, channels] : shares) {
      const Values scale(run->scale().begin() + first, run->scale().begin() + first + channels);
      for (size_t i = 1; i < product->inputs().size() && product->input(i); ++i) {
        const Tensor scaled = scaled_weights(*product, i == 1 ? out_axis : 0, scale, i);
        std::ranges::copy(fixed_sources(product->input(i)), std::back_inserter(leftovers_));
        edit_.set_input(*product, i, scaled);
      }
    }
    const Tensor old = run->result();
    const Tensor sum = node.output() + store(*shares[0].node, "/folded_shift", run->aligned(run->shift()));
    edit_.reroute(old, sum);
    pending_names_.push_back({&sum->producer(), old->producer().name(), old.name()});
    leave(run->nodes());
    return true;
  }

  bool fold_onwards(const ir::Node& node) {
    if (node.output_count() == 0 || !node.output().has_rank() || node.output().rank() < 2) return false;
    return fold_onwards(node.output(), 1) || fold_onwards(node.output(), node.output().rank() - 1);
  }

  /// product(relu(x * s + b), w) is product(relu(x + b / s), s * w), for a positive s. The shift stays where it is, or
  /// it would reach the padding.
  bool fold_onwards(Tensor x, int axis) {
    const std::optional<ChannelAffine> run = ChannelAffine::after(x, axis, assigned_);
    ir::Node* next = run && run->scales_channels() ? sole_reader(run->result()) : nullptr;
    if (!next) return false;
    ir::Node* activation = is_kind(*next, {NodeKind::relu, NodeKind::relu6}) ? next : nullptr;
    const Tensor operand = activation ? activation->output() : run->result();
    ir::Node* node = sole_reader(operand);
    const std::optional<LinearLayer> product =
        node && node->input(0) == operand ? as_product(*node, assigned_) : std::nullopt;
    const Values& scale = run->scale();
    if (!product || product->channel_axis != axis || node->output().rank() != x.rank()) return false;
    if (node->input(1)->type().dim(product->in_axis) != std::ssize(scale) || !can_scale(*node, scale)) return false;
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
    return visible_from(home_, is_trainable ? graph_.variable(name, converted) : graph_.constant(converted, name));
  }

  Tensor scaled_weights(const ir::Node& product, int axis, const Values& scale, size_t input = 1) {
    const Array weights = fixed_value(product.input(input));
    const int64_t stride = element_count({weights.shape().begin() + axis + 1, weights.shape().end()});
    Values values = weights.to_doubles();
    for (int64_t i = 0; i < weights.size(); ++i) values[i] *= scale[i / stride % std::ssize(scale)];
    return store(product, input == 1 ? "/folded_weights" : "/folded_bias", {values, weights.shape()});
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
  ir::Graph& home_;
  Transaction edit_;
  bool takes_any_;
  const Variables& assigned_;
  NodeSet needed_;
  ir::Nodes leftovers_;
  std::vector<PendingName> pending_names_;
};

}  // namespace

int64_t fold_scales_and_shifts(ir::Graph& graph, const Variables& assigned) {
  return BatchNormFolder(graph, assigned, true).run(FoldInto::previous);
}

int64_t Graph::fold_batch_norms(FoldInto into) {
  check_editable(*graph_);
  open_calls(*graph_);
  // A saver's assignments are no part of a run.
  const Variables assigned = assigned_by(ir::nodes_behind(graph_->outputs));
  const BulkEdit bulk(*graph_);
  int64_t count = 0;
  for_each_graph(*graph_, [&](ir::Graph& graph) { count += BatchNormFolder(graph, assigned, false).run(into); });
  return count;
}

}  // namespace regraft
