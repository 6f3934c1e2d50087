// Finding the products of activations with stored weights, and the names that their author gave them.
#include "edit/linear_layers.h"

#include <re2/re2.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "edit/calls.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "ir/order.h"
#include "ir/variables.h"
#include "ops/matmul.h"
#include "regraft/named.h"

namespace regraft {
namespace {

bool is_of_adapter(const ir::Node& node) {
  return !node.dialect && node.name().find(kAdapterMark) != std::string::npos;
}

int64_t stored_size(Tensor leaf) { return leaf ? leaf->producer().cell->read().size() : 0; }

int64_t size_along(const Shape& shape, const ops::Axes& axes) {
  int64_t size = 1;
  for (const int64_t axis : axes) size *= shape[axis];
  return size;
}

/// A convolution without groups. Its window is checked with those of all other products.
std::vector<ops::Product> convolution_products(const ir::Node& node) {
  const std::optional<LinearLayer> layer = as_linear(node);
  if (!layer || !node.input(0) || !node.input(1)->type().is_static() || node.input(1).rank() < 3) return {};
  const Shape shape = node.input(1)->type().static_shape();
  const auto has_channels = [&](Tensor x, int axis) {
    return x.has_rank() && layer->channel_axis < x.rank() && x->type().dim(layer->channel_axis) == shape[axis];
  };
  if (!has_channels(node.input(0), layer->in_axis) || !has_channels(node.output(), layer->out_axis)) return {};
  return {{.shape = shape,
           .in_axes = {layer->in_axis},
           .out_axes = {layer->out_axis},
           .input = node.input(0),
           .output = node.output(),
           .bias = layer->takes_bias && node.inputs().size() > 2 ? node.input(2) : Tensor(),
           .input_slot = 0,
           .input_axis = layer->channel_axis}};
}

std::vector<ops::Product> candidates_of(const ir::Node& node) {
  if (is_of_adapter(node)) return {};
  if (node.is(ops::matmul_op)) {
    const auto& how = node.params.as<ops::Matmul>();
    return ops::matmul_products(node, how.transpose_a, how.transpose_b);
  }
  const ops::LayerRules* rules = ops::LayerRules::of(node);
  const std::vector<ops::Product> products = rules ? rules->products_of(node) : std::vector<ops::Product>();
  return products.empty() ? convolution_products(node) : products;
}

/// The one node that reads a tensor's elements, or null.
const ir::Node* only_reader(Tensor tensor) {
  ir::Nodes readers = tensor->users();
  std::erase_if(readers, [&](const ir::Node* reader) {
    return reader->dialect && reader->inputs().size() == 1 && !reader->dialect->differentiable(*reader, 0);
  });
  return readers.size() == 1 && !ir::is_declared_output(tensor) ? readers[0] : nullptr;
}

bool keeps_last_axis(const ir::Node* node) {
  if (!node || kind_of(*node) != NodeKind::reshape || node->inputs().empty()) return false;
  const Type& before = node->input(0)->type();
  const Type& after = node->output()->type();
  return before.shape && after.shape && before.rank() > 0 && after.rank() > 0 && before.dim(-1) == after.dim(-1);
}

class LinearFinder {
 public:
  explicit LinearFinder(const ir::Graph& graph) : graph_(graph), nodes_(ir::ancestors(graph.nodes())), names_(graph) {
    for (const ir::Node* node : nodes_) trace_stored(*node);
    for (ir::Node* node : graph.nodes()) {
      for (const ops::Product& product : candidates_of(*node)) add_if_layer(*node, product);
    }
    name_layers();
    mark_heads();
  }

  std::vector<LinearCall> calls() && { return std::move(calls_); }

 private:
  void trace_stored(const ir::Node& node) {
    if (node.role == ir::Role::weight && node.dialect) files_with_weights_.insert(node.dialect.get());
    if (!node.cell && (node.inputs().empty() || !node.regions.empty() || is_flow_or_state(node))) return;
    Tensor largest = node.cell && !is_of_adapter(node) ? node.output() : Tensor();
    for (const Tensor input : node.inputs()) {
      if (input && !leaves_.contains(input)) return;
      if (input && stored_size(leaves_[input]) > stored_size(largest)) largest = leaves_[input];
    }
    for (const Tensor output : node.outputs()) leaves_[output] = largest;
  }

  Tensor leaf_of(Tensor tensor) const {
    const auto found = leaves_.find(tensor);
    return found == leaves_.end() ? Tensor() : found->second;
  }

  /// In a file that tells weights from constants, a constant matrix is a filter bank or the like.
  bool is_fixed_matrix(const ir::Node& leaf) const {
    return leaf.role == ir::Role::constant && bit_width(leaf.output().dtype()) > 8 &&
           files_with_weights_.contains(leaf.dialect.get());
  }

  void add_if_layer(ir::Node& node, ops::Product product) {
    const Tensor weight = leaf_of(node.input(product.weight_slot));
    if (!weight || leaves_.contains(product.input) || is_fixed_matrix(weight->producer())) return;
    const int64_t in_features = size_along(product.shape, product.in_axes);
    const int64_t out_features = size_along(product.shape, product.out_axes);
    constexpr int64_t kMostPerElement = 4;
    const int64_t size = in_features * out_features;
    if (size <= 0 || size != element_count(product.shape) || size > kMostPerElement * stored_size(weight)) return;
    if (!product.bias && product.output) take_in_bias(product, out_features);
    const Linear layer{"", product.input, product.output, weight, leaf_of(product.bias), in_features, out_features};
    calls_.push_back({layer, &node, std::move(product)});
  }

  /// TensorFlow makes a matrix of the input first, and adds the bias once the result has its shape again.
  void take_in_bias(ops::Product& product, int64_t out_features) const {
    Tensor input = product.input;
    Tensor output = product.output;
    const ir::Node* reader = only_reader(output);
    if (product.is_plain && keeps_last_axis(reader) && keeps_last_axis(&input->producer())) {
      input = input->producer().input(0);
      output = reader->output();
      reader = only_reader(output);
      if (!have_same_rows(input, output)) return;
    }
    if (!reader || reader->inputs().size() != 2) return;
    const Tensor bias = reader->input(reader->input(0) == output ? 1 : 0);
    if (!leaf_of(bias) || !bias->type().is_static() || bias->type().element_count() != out_features) return;
    const bool is_bias = is_kind(*reader, {NodeKind::add_to_last_channels}) ||
                         (kind_of(*reader) == NodeKind::add_to_first_channels && !product.is_plain) ||
                         (kind_of(*reader) == NodeKind::add && (bias.rank() == 1 || !product.is_plain));
    if (!is_bias) return;
    product.input = input;
    product.output = reader->output();
    product.bias = bias;
  }

  static bool have_same_rows(Tensor input, Tensor output) {
    const Dims& a = input->type().dims();
    const Dims& b = output->type().dims();
    return std::equal(a.begin(), a.end() - 1, b.begin(), b.end() - 1);
  }

  /// "fc" for the parameter "fc.weight", whatever a quantiser has appended to that.
  std::string owner_of(Tensor parameter) const {
    static const RE2 pattern(
        R"((.+?)(?:\.MatMul|\.Add)?[./](?:q?weight|kernel|bias)(?:_quantized|_Q\d|_Bnb4)?(?::0)?)");
    std::string owner;
    return parameter && RE2::FullMatch(names_[parameter], pattern, &owner) ? owner : "";
  }

  /// Whether only this node multiplies by the weights. Tied ones are named after just one of their owners.
  bool owns_weight(const LinearCall& call) const {
    for (Tensors pending{call.layer.weight}; !pending.empty();) {
      const Tensor tensor = pending.back();
      pending.pop_back();
      for (const ir::Node* reader : tensor->users()) {
        if (reader == call.node || !in_model(*reader)) continue;
        if (reader->output_count() != 1 || !leaves_.contains(reader->output())) return false;
        pending.push_back(reader->output());
      }
    }
    return true;
  }

  std::string name_of(const LinearCall& call) const {
    if (std::string owner = owner_of(call.layer.weight); !owner.empty() && owns_weight(call)) return owner;
    const std::string& node = call.node->name();
    const std::string module = module_name(*call.node);
    std::string owner = owner_of(call.layer.bias);
    // The bias knows of containers that were never called, and so are no part of the module's path.
    if (!owner.empty() && call.product.part.empty() && is_subsequence(module, owner)) return owner;
    if (!module.empty()) return call.product.part.empty() ? module : module + "." + call.product.part;
    if (!call.product.part.empty()) return node + "/" + call.product.part;
    static const RE2 op_name(R"((.+?)/(?:Tensordot/|einsum/)?(?:(?:Batch)?MatMul|Einsum|Conv\dD|convolution)[^/]*)");
    std::string scope;
    return RE2::FullMatch(node, op_name, &scope) ? scope : node;
  }

  static bool is_subsequence(std::string_view part, std::string_view whole) {
    for (const char letter : whole) part.remove_prefix(part.starts_with(letter) ? 1 : 0);
    return part.empty();
  }

  static bool read_alike(const LinearCall& first, const LinearCall& later) {
    Tensor operands[] = {first.operand(), later.operand()};
    for (Tensor& x : operands) {
      while (x->producer().op == "Identity" && !x->producer().inputs().empty()) x = x->producer().input(0);
    }
    const bool is_whole = element_count(first.product.shape) == stored_size(first.layer.weight);
    return first.product.shape == later.product.shape && first.product.in_axes == later.product.in_axes &&
           (operands[0] == operands[1] || (is_whole && operands[0]->producer().op == operands[1]->producer().op));
  }

  /// Exporters number the later calls of a module.
  static std::string without_counts(std::string name) {
    static const RE2 count(R"(_\d+\b)");
    RE2::GlobalReplace(&name, count, "");
    return name;
  }

  /// A quantiser may reach only the first call of a module, and leave the floats for the others.
  bool is_quantized_from(const Linear& first, const Linear& later) const {
    return bit_width(first.weight.dtype()) <= 8 && names_[first.weight].starts_with(names_[later.weight] + "_") &&
           first.in_features == later.in_features && first.out_features == later.out_features;
  }

  void name_layers() {
    std::vector<LinearCall*> order;
    for (LinearCall& call : calls_) order.push_back(&call);
    std::stable_partition(order.begin(), order.end(), [&](const LinearCall* call) { return in_model(*call->node); });
    std::unordered_map<Tensor, std::vector<const LinearCall*>> by_weight;
    std::unordered_map<std::string, const LinearCall*> taken;
    for (LinearCall* call : order) {
      const std::string name = name_of(*call);
      const auto is_spare_of = [&](const LinearCall* other) {
        return in_model(*other->node) && !in_model(*call->node);
      };
      std::vector<const LinearCall*>& others = by_weight[call->layer.weight];
      const auto first = std::ranges::find_if(others, [&](const LinearCall* other) {
        return read_alike(*other, *call) &&
               (is_spare_of(other) || without_counts(other->layer.name) == without_counts(name));
      });
      if (first != others.end()) {
        call->layer.name = (*first)->layer.name;
        call->is_spare = is_spare_of(*first);
        continue;
      }
      const auto original = taken.find(without_counts(name));
      if (original != taken.end() && is_quantized_from(original->second->layer, call->layer)) {
        call->layer.name = original->first;
        continue;
      }
      others.push_back(call);
      call->layer.name = name;
      for (int i = 1; !taken.emplace(call->layer.name, call).second; ++i) call->layer.name = text("{}_{}", name, i);
    }
  }

  /// A loss or a step is no part of the model.
  bool in_model(const ir::Node& node) const { return graph_.outputs.empty() || model_.contains(&node); }

  void mark_heads() {
    const auto before_layers = [&](bool of_model) {
      ir::Nodes nodes;
      for (const LinearCall& call : calls_) {
        if (in_model(*call.node) == of_model)
          std::ranges::copy(ir::predecessors(*call.node), std::back_inserter(nodes));
      }
      nodes = ir::ancestors(nodes);
      return NodeSet(nodes.begin(), nodes.end());
    };
    const NodeSet inner = before_layers(true);
    const NodeSet inner_elsewhere = before_layers(false);
    for (LinearCall& call : calls_) {
      call.is_other_head = !in_model(*call.node) && !inner_elsewhere.contains(call.node);
      call.layer.is_head = call.layer.output && call.product.part.empty() && in_model(*call.node) &&
                           !inner.contains(call.node) && !is_joined(call.layer.output);
    }
  }

  /// Whether other activations meet those that follow from this tensor, as around a residual block.
  bool is_joined(Tensor start) const {
    std::unordered_set<Tensor> reached{start};
    for (const ir::Node* node : nodes_) {
      if (!in_model(*node) || std::ranges::none_of(node->inputs(), [&](Tensor x) { return reached.contains(x); }))
        continue;
      for (size_t i = 0; i < node->inputs().size() && !is_of_adapter(*node); ++i) {
        const Tensor x = node->input(i);
        const bool is_other = x && is_float(x.dtype()) && !reached.contains(x) && !leaves_.contains(x);
        if (is_other && (!node->dialect || node->dialect->differentiable(*node, i))) return true;
      }
      for (const Tensor output : node->outputs()) reached.insert(output);
    }
    return false;
  }

  static NodeSet behind_outputs(const ir::Graph& graph) {
    const ir::Nodes nodes = ir::nodes_behind(graph.outputs);
    return {nodes.begin(), nodes.end()};
  }

  const ir::Graph& graph_;
  ir::Nodes nodes_;
  StoredNames names_;
  NodeSet model_ = behind_outputs(graph_);
  /// For each tensor that follows from stored ones alone, the largest of those.
  std::unordered_map<Tensor, Tensor> leaves_;
  std::unordered_set<const Dialect*> files_with_weights_;
  std::vector<LinearCall> calls_;
};

}  // namespace

std::vector<LinearCall> find_linear_calls(const Graph& graph) {
  const auto is_given_weights = [](const ir::Node* node) {
    return kind_of(*node) == NodeKind::call &&
           std::ranges::any_of(node->inputs(), [](Tensor x) { return x && x->producer().cell; });
  };
  if (std::ranges::any_of(graph->nodes(), is_given_weights)) open_calls(*graph.operator->());
  return LinearFinder(*graph.operator->()).calls();
}

std::vector<Linear> Graph::linear_layers() const {
  std::vector<Linear> layers;
  for (const LinearCall& call : find_linear_calls(*this)) {
    if (!call.is_spare) layers.push_back(call.layer);
  }
  return layers;
}

}  // namespace regraft
