#include "quantize/network.h"

#include <algorithm>
#include <cmath>

#include "edit/linear_layers.h"
#include "ir/copy.h"
#include "ir/order.h"
#include "ir/variables.h"
#include "ops/all.h"
#include "ops/surrogate.h"
#include "passes/layout_movement.h"
#include "passes/lower.h"
#include "passes/pipeline.h"
#include "passes/recognize.h"
#include "regraft/named.h"

namespace regraft::quantization {
namespace {

using namespace ops;

/// Stores what follows from stored floats alone, unless that has more elements than they have.
void fold_weights(ir::Graph& graph) {
  for (const ir::Node* node : ir::live_nodes(graph)) {
    if (node->def->kind == OpKind::structural || node->output_count() != 1) continue;
    const Type& type = node->output()->type();
    if (!type.is_static() || !std::ranges::all_of(node->inputs(), [](Tensor x) { return !!stored_value(x); })) continue;
    const auto floats_in = [](Tensor x) { return is_float(x.dtype()) ? stored_value(x).size() : 0; };
    int64_t floats = 0;
    std::vector<Facts> facts;
    for (const Tensor input : node->inputs()) {
      facts.push_back(Facts::of(stored_value(input)));
      floats += floats_in(input);
    }
    if (element_count(type.static_shape()) > floats) continue;
    std::vector<const Facts*> operands;
    for (const Facts& each : facts) operands.push_back(&each);
    const std::vector<Array> values = node->def->kind == OpKind::view
                                          ? std::vector{facts[0].known.reshaped(type.static_shape())}
                                          : graph.evaluator()->evaluate(*node->def, node->params, operands, {type});
    if (values.empty()) continue;
    const CursorScope beside(*node);
    ir::replace_uses(node->output(), store_like(std::ranges::max(node->inputs(), {}, floats_in), values[0]));
  }
  ir::remove_dead_nodes(graph);
}

/// Makes new weights and one bias of the nodes after a product that scale and shift its channels.
void fold_channel_affine(const ir::Node& product, ChannelAxes axes) {
  const Array weights = stored_value(product.input(1));
  const int64_t channels = weights.shape()[axes.of_weights];
  std::vector<double> scale(channels, 1);
  std::vector<double> shift(channels, 0);
  Tensor end = product.output();
  int steps = 0;
  for (const ir::Node* next = only_reader(end); next; end = next->output(), next = only_reader(end), ++steps) {
    const bool commutes = next->is(add_op) || next->is(multiply_op);
    if (!commutes && !((next->is(subtract_op) || next->is(divide_op)) && next->input(0) == end)) break;
    const auto operand = per_channel(next->input(next->input(0) == end ? 1 : 0), product);
    if (!operand || (next->is(divide_op) && std::ranges::count(*operand, 0) > 0)) break;
    for (int64_t c = 0; c < channels; ++c) {
      const double value = (*operand)[c];
      const double factor = next->is(multiply_op) ? value : next->is(divide_op) ? 1 / value : 1;
      scale[c] *= factor;
      shift[c] = shift[c] * factor + (next->is(add_op) ? value : next->is(subtract_op) ? -value : 0);
    }
  }
  if (steps < 2) return;

  std::vector<double> values = weights.to_doubles();
  const int64_t stride = element_count({weights.shape().begin() + axes.of_weights + 1, weights.shape().end()});
  for (int64_t i = 0; i < weights.size(); ++i) values[i] *= scale[i / stride % channels];
  Shape aligned(end.rank() - axes.of_result, 1);
  aligned[0] = channels;
  const CursorScope beside(product);
  const Tensor scaled = store_like(product.input(1), Array(values, weights.shape()).cast(DType::float32));
  const Tensor bias = store_like(product.input(1), Array(shift, aligned).cast(DType::float32));
  bias->label += "/bias";
  Tensors inputs = product.inputs();
  inputs[1] = scaled;
  ir::replace_uses(end, emit(*product.def, inputs, product.params) + bias);
}

void fold_channel_affines(ir::Graph& graph) {
  for (const ir::Node* node : ir::live_nodes(graph)) {
    if (const std::optional<ChannelAxes> axes = channels_of(*node)) fold_channel_affine(*node, *axes);
  }
  ir::remove_dead_nodes(graph);
}

/// TensorFlow convolves a signal as an image of one row, whose squeeze would hide the bias and the activation.
Tensors convolve_as_signal(const ir::Node& node) {
  const bool drops_rows = node.is(squeeze_op) && node.params.as<OnAxes>().axes == Axes{2};
  const ir::Node* conv = drops_rows && node.input(0).rank() == 4 ? node.input(0)->produced_by(conv_op) : nullptr;
  if (!conv || only_reader(conv->output()) != &node) return {};
  auto [window, groups] = conv->params.as<Convolution>();
  const auto has_one_row = [](Tensor x) { return x->type().dim(2) == 1; };
  if (!std::ranges::all_of(conv->inputs(), has_one_row) || window.before[0] != 0 || window.after[0] != 0) return {};
  for (Shape* sizes : {&window.strides, &window.dilations, &window.before, &window.after}) sizes->erase(sizes->begin());
  const CursorScope beside(*conv);
  return {convolve(squeeze(conv->input(0), {2}), squeeze(conv->input(1), {2}), {window, groups})};
}

/// A ReLU6 differs from a clip only in its slope at the bounds, but that would hide it from the layer before it.
Tensors plain_clip(const ir::Node& node) {
  return has_surrogate(node) && node.input(0)->produced_by(clip_op) ? Tensors{node.input(0)} : Tensors{};
}

bool with_channels_first(const ir::Node& node, Layouts& layouts) {
  // The transpose of a single pixel has become a reshape, which would hide the bias too.
  if (const Tensor x = node.is(reshape_op) ? node.input(0) : Tensor(); x && x->produced_by(conv_op) && x.rank() == 4) {
    const Dims& dims = x->type().dims();
    if (node.output()->type().dims() == Dims{dims[0], 1, 1, dims[1]}) {
      layouts.place(node.output(), x, {{0, 3, 1, 2}});
      return true;
    }
  }
  return node.is(max_pool_op) || node.is(avg_pool_op) || through_movement(node, layouts);
}

/// A node's name cannot end as that of a TensorFlow tensor does.
std::string label_of(Tensor tensor) {
  const std::string& name = tensor.name();
  return name.ends_with(":0") ? name.substr(0, name.size() - 2) : name;
}

}  // namespace

Network::Network(const Graph& model, const Batch& example)
    : source_(model.extract(values_of(model.inputs()), values_of(model.outputs()))),
      outputs_(keys_of(model.outputs())) {
  source_.inline_calls();
  name_layers();
  std::vector<Facts> facts;
  for (const auto& [name, input] : model.inputs()) {
    Type type = input->declared;
    if (!type.shape && !example.empty() && example[facts.size()])
      type.shape = Dims(example[facts.size()].rank(), Dim::unknown());
    facts.push_back(facts_for(inputs_.emplace_back(name, type).second));
  }
  const ir::Graph& graph = *source_.operator->();
  const std::shared_ptr<ir::Graph> snapshot =
      ir::snapshot(graph, values_of(graph.inputs), values_of(graph.outputs), {});
  restructure(*snapshot);
  lowered_ = lower(*snapshot, facts, {.label_for = label_of, .duplicates_tails = true}).graph;

  for (const ir::Node* effect : lowered_->exit().control_inputs()) {
    if (!effect->cell) continue;
    unsupported(
        "{}: a model that changes its own state cannot be made smaller; first save it as ONNX, which makes "
        "inputs and outputs of the state",
        effect->describe());
  }
  lowered_->exit().clear_control_inputs();
  std::unordered_map<const Cell*, std::string> names;
  for (const auto& [name, variable] : variables_of(graph)) names.emplace(variable->producer().cell.get(), name);
  for (const ir::Node* node : lowered_->nodes()) {
    if (node->is(variable_op)) node->output()->label = names[node->cell.get()];
  }
  const Pass layout{"layout", [](ir::Graph& all) { assign_layouts(all, with_channels_first); }};
  run_passes(*lowered_, {rewriting("simplify", plain_clip),
                         rewriting("recognize", recognize_composite),
                         layout,
                         rewriting("convolve-signals", convolve_as_signal),
                         layout,
                         rewriting("simplify"),
                         {"fold-weights", fold_weights},
                         {"fold-channel-affines", fold_channel_affines}});
}

void Network::name_layers() {
  const std::vector<LinearCall> calls = find_linear_calls(source_);
  for (const ir::Node* node : source_->nodes()) layers_by_origin_[node->describe()] = node->name();
  for (const LinearCall& call : calls) {
    // A node with several products, such as an attention layer, is one layer here.
    if (std::ranges::count(calls, call.node, &LinearCall::node) == 1)
      layers_by_origin_[call.node->describe()] = call.layer.name;
  }
}

const std::string& Network::layer_of(const ir::Node& node) const {
  if (!node.origin) return node.op;
  const auto found = layers_by_origin_.find(*node.origin);
  return found == layers_by_origin_.end() ? *node.origin : found->second;
}

Array stored_value(Tensor x) { return x->producer().cell ? x->producer().cell->read() : x->known(); }

Tensor store_like(Tensor original, const Array& value) {
  const ir::Role role = original->producer().cell ? original->producer().role : ir::Role::constant;
  const Tensor leaf = emit_stored(graph_of(original), std::make_shared<Cell>(value), role);
  leaf->label = original->label;
  return leaf;
}

bool is_single_precision(Tensor x) { return x.dtype() == DType::float32 && !x->type().is_list(); }

std::optional<ChannelAxes> channels_of(const ir::Node& product) {
  const bool is_transposed = product.is(conv_input_grad_op) && product.params.as<Convolution>().groups == 1;
  if (!product.is(conv_op) && !is_transposed && !product.is(matmul_op)) return {};
  const Array weights = stored_value(product.input(1));
  if (weights.dtype() != DType::float32 || weights.size() == 0 || !product.output().has_rank()) return {};
  if (!product.is(matmul_op)) return ChannelAxes{is_transposed ? 1 : 0, 1};
  if (weights.rank() != 2) return {};
  return ChannelAxes{product.params.as<Matmul>().transpose_b ? 0 : 1, product.output().rank() - 1};
}

std::optional<std::vector<double>> per_channel(Tensor operand, const ir::Node& product) {
  const Array value = stored_value(operand);
  const ChannelAxes axes = channels_of(product).value_or(ChannelAxes{});
  const int64_t channels = stored_value(product.input(1)).shape()[axes.of_weights];
  const int axis = axes.of_result - product.output().rank() + value.rank();
  if (!value || value.rank() > product.output().rank()) return {};
  if (value.size() != 1 && (value.size() != channels || axis < 0 || value.shape()[axis] != channels)) return {};
  std::vector<double> values = value.to_doubles();
  if (!std::ranges::all_of(values, [](double each) { return std::isfinite(each); })) return {};
  values.resize(channels, values[0]);
  return values;
}

const ir::Node* only_reader(Tensor x) {
  ir::Nodes readers = x->users();
  std::erase_if(readers, [](const ir::Node* node) { return node->is(shape_of_op); });
  return readers.size() == 1 && readers[0] != &x->graph().exit() ? readers[0] : nullptr;
}

}  // namespace regraft::quantization
