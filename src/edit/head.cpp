// A fresh last layer. It keeps its node where that can take floats of another shape, so that a file keeps its own op.
#include <algorithm>
#include <cmath>
#include <random>

#include "array/arrangement.h"
#include "edit/kinds.h"
#include "edit/linear_layers.h"
#include "edit/transaction.h"
#include "ir/copy.h"
#include "ir/order.h"
#include "ir/variables.h"
#include "nn/qdq.h"
#include "ops/all.h"
#include "passes/lower.h"
#include "regraft/message.h"
#include "regraft/ops.h"
#include "regraft/text.h"

namespace regraft {
namespace {

LinearCall find_head(const Graph& graph) {
  std::vector<LinearCall> heads = find_linear_calls(graph);
  std::erase_if(heads, [](const LinearCall& call) { return !call.layer.is_head; });
  if (heads.empty()) fail("the model does not end in a linear layer; build one on its features, and set the output");
  if (heads.size() == 1) return heads[0];
  std::vector<std::string> names;
  names.reserve(heads.size());
  for (const LinearCall& head : heads) names.push_back(head.layer.name);
  fail("the model has several heads, {}; remove the outputs of all but one", quote_all(names));
}

/// Uniform within `1 / sqrt(inputs)`, as in PyTorch. The standard does not fix the results of its own distributions.
Array initial_weights(const Shape& shape, int64_t inputs, uint64_t seed) {
  std::mt19937_64 draw(seed);
  Array weights = Array::empty(DType::float32, shape);
  const double bound = 1 / std::sqrt(inputs);
  for (float& weight : weights.mutable_values<float>())
    weight = static_cast<float>((std::ldexp(draw() >> 11U, -52) - 1) * bound);
  return weights;
}

/// The product of the sizes that are known.
int64_t static_count(Tensor tensor) {
  int64_t count = 1;
  for (const Dim& size : tensor.shape().value_or(Dims())) count *= size.is_static() ? size.size() : 1;
  return count;
}

class HeadReplacer {
 public:
  HeadReplacer(const Graph& graph, int64_t classes, uint64_t seed)
      : graph_(graph), head_(find_head(graph)), classes_(classes), seed_(seed), edit_(*graph.operator->()) {}

  NamedTensors run() {
    const ops::Product& product = head_.product;
    const std::string context = text("cannot give the head {} {} outputs", quote(head_.layer.name), classes_);
    const bool keeps_node = !product.dequantize && is_float(head_.operand().dtype()) && product.out_axes.size() == 1 &&
                            std::ranges::count(head_.node->inputs(), product.input) > 0;
    if (!keeps_node && !product.is_plain) {
      unsupported("{}: {} is no plain product of floats; build a layer on its input, and set the output", context,
                  head_.node->describe());
    }
    const std::vector<Reshape> reshapes = later_reshapes();
    for (const Reshape& reshape : reshapes) restate(*reshape.node);
    drop_later_roundings();
    keeps_node ? refill() : rebuild();
    edit_.check(context + ", as what follows it cannot take that size");
    // A size of -1 would take up the difference, and mix the examples.
    for (const auto& [node, before, after] : reshapes) {
      if (after > 1 && static_count(node->input(0)) != before && static_count(node->output()) == after)
        fail("{}, as what follows it cannot take that size: {} has the old one built in", context, node->describe());
    }
    edit_.commit(context);
    return tidy_up();
  }

 private:
  struct Reshape {
    ir::Node* node;
    /// The `static_count` of its input and of its output, with the old head.
    int64_t before;
    int64_t after;
  };

  std::vector<Reshape> later_reshapes() const {
    std::vector<Reshape> reshapes;
    for (const Node later : forward_walk({head_.product.output}, {.bodies = false})) {
      ir::Node* node = later.operator->();
      if (kind_of(*node) == NodeKind::reshape && node->inputs().size() == 2)
        reshapes.push_back({node, static_count(node->input(0)), static_count(node->output())});
    }
    return reshapes;
  }

  /// Their ranges were measured on the old head. An integer output stays one only if it holds probabilities.
  void drop_later_roundings() {
    for (const Node later : forward_walk({head_.product.output})) {
      ir::Node& node = *later.operator->();
      if (node.is(ops::quantize_dequantize_op) || node.is(ops::quantizable_op)) skip(node, node.input(0));
      if (!ops::is_dequantization(node)) continue;
      const Tensor levels = node.input(0);
      if (ir::is_declared_output(levels) && is_squashed(levels)) continue;
      const Tensor exact = levels->producer().input(0);
      skip(node, exact);
      edit_.reroute(levels, exact, [](const ir::Node&, size_t) { return false; });
      leave_with_parameters(levels->producer());
    }
  }

  void skip(ir::Node& node, Tensor replacement) {
    edit_.reroute(node.output(), replacement);
    leave_with_parameters(node);
  }

  void leave_with_parameters(ir::Node& node) {
    leftovers_.push_back(&node);
    for (const Tensor parameter : node.inputs()) {
      if (parameter && parameter->producer().cell) leftovers_.push_back(&parameter->producer());
    }
  }

  /// Whether a softmax or a sigmoid lies between the head and this.
  bool is_squashed(Tensor x) const {
    const Tensor scores = head_.product.output;
    const auto snapshot = ir::snapshot(*graph_.operator->(), {scores}, {x}, {});
    const std::shared_ptr<ir::Graph> lowered = lower(*snapshot, {scores->facts()}).graph;
    return std::ranges::any_of(
        lowered->nodes(), [](const ir::Node* node) { return node->is(ops::softmax_op) || node->is(ops::sigmoid_op); });
  }

  /// Exporters flatten the result of a convolution to a shape that spells out the number of classes.
  void restate(ir::Node& reshape) {
    const Tensor old = reshape.input(1);
    const int64_t width = head_.layer.out_features;
    if (!old->producer().cell || width == 1 || static_count(reshape.input(0)) != width) return;
    Shape sizes = old->producer().cell->read().to_integers();
    if (std::ranges::count(sizes, width) != 1) return;
    std::ranges::replace(sizes, width, classes_);
    edit_.set_input(reshape, 1, graph_.constant(Array(sizes).cast(old.dtype())));
    leftovers_.push_back(&old->producer());
  }

  void refill() {
    const ops::Product& product = head_.product;
    const Tensor operand = head_.operand();
    Shape shape = product.shape;
    shape[product.out_axes[0]] = classes_;
    leave(operand);
    const Array weights = initial_weights(shape, head_.layer.in_features, seed_).cast(operand.dtype());
    edit_.set_input(*head_.node, product.weight_slot, add_weight(head_.layer.weight, operand, ".weight", weights));
    if (product.bias) {
      ir::Node& adder = product.output->producer();
      const size_t slot = std::ranges::find(adder.inputs(), product.bias) - adder.inputs().begin();
      leave(product.bias);
      const Array zeros = Array::zeros(product.bias.dtype(), bias_shape());
      edit_.set_input(adder, slot, add_weight(head_.layer.bias, product.bias, ".bias", zeros));
    }
    edit_.set(head_.node->attrs, head_.node->attrs);  // So that it can be undone.
    if (head_.node->dialect) head_.node->dialect->restate_shapes(*head_.node);
  }

  /// One that is added to a convolution's result may have axes of 1 on either side.
  Shape bias_shape() const {
    const ops::Product& product = head_.product;
    if (!product.bias->type().is_static() || product.bias.rank() < 2) return {classes_};
    Shape shape(product.bias.rank(), 1);
    const int64_t from_end =
        product.shape.size() > 2 && product.input_axis >= 0 ? product.output.rank() - product.input_axis : 1;
    shape.end()[-std::min(from_end, std::ssize(shape))] = classes_;
    return shape;
  }

  void rebuild() {
    const ops::Product& product = head_.product;
    const DType dtype = product.output.dtype();
    const int64_t inputs = head_.layer.in_features;
    const Array weights = initial_weights({inputs, classes_}, inputs, seed_).cast(dtype);
    rebuilt_ = ops::matmul(product.input, add_weight({}, {}, ".weight", weights));
    if (product.bias) rebuilt_ = rebuilt_ + add_weight({}, {}, ".bias", Array::zeros(dtype, {classes_}));
    leave(product.output);
    edit_.reroute(product.output, rebuilt_);
  }

  /// It succeeds `old`, if that is stored just as the layer reads it in `operand`.
  Tensor add_weight(Tensor old, Tensor operand, const char* suffix, const Array& value) {
    const bool succeeds = old && alike(old->type(), operand->type());
    const std::string name = succeeds ? StoredNames(*graph_.operator->())[old] : head_.layer.name + suffix;
    const Tensor weight = graph_.variable(graph_->unique_name(name), value);
    // These say where a weights file keeps it.
    if (succeeds && !old->producer().dialect) weight->producer().attrs = old->producer().attrs;
    weight->producer().attrs.erase(kArrangementAttribute);
    weights_.emplace_back(name, weight);
    return weight;
  }

  /// Marks the old layer's nodes behind a tensor, for removal if nothing else reads them.
  void leave(Tensor tensor) {
    for (ir::Node* node : ir::ancestors({&tensor->producer()}, {head_.product.input})) {
      if (node->role != ir::Role::input) leftovers_.push_back(node);
    }
  }

  /// The new tensors take the names that the old ones leave.
  NamedTensors tidy_up() {
    const Tensor old = head_.product.output;
    const auto [node_name, tensor_name] = std::pair(old->producer().name(), old.name());
    remove_unused(*graph_.operator->(), leftovers_);
    if (rebuilt_ && old->producer().removed()) {
      graph_->set_name(rebuilt_->producer(), node_name);
      graph_->set_name(rebuilt_, tensor_name);
    }
    for (auto& [name, weight] : weights_) {
      if (!graph_.contains(name) && !graph_->find_node(name)) graph_.rename(weight, name);
      name = weight.name();
    }
    return weights_;
  }

  Graph graph_;
  LinearCall head_;
  int64_t classes_;
  uint64_t seed_;
  Transaction edit_;
  NamedTensors weights_;
  ir::Nodes leftovers_;
  /// The new layer's output, unless that is the old one's.
  Tensor rebuilt_;
};

}  // namespace

NamedTensors Graph::replace_head(int64_t classes, uint64_t seed) {
  if (classes < 1) fail("a head needs at least one output, not {}", classes);
  return HeadReplacer(*this, classes, seed).run();
}

}  // namespace regraft
