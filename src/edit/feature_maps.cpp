// Finding a convolutional network's maps of features.
#include <algorithm>

#include "autodiff/reverse.h"
#include "edit/calls.h"
#include "edit/kinds.h"
#include "ir/copy.h"
#include "ir/order.h"
#include "ops/convolution.h"
#include "ops/shape.h"
#include "passes/lower.h"
#include "regraft/explain.h"
#include "regraft/message.h"

namespace regraft::explain {
namespace {

/// Of a map whose channels lie along this axis.
Dims resolution_of(Tensor map, int channel_axis) {
  Dims sizes = map->type().dims();
  sizes.erase(sizes.begin() + channel_axis);
  sizes.erase(sizes.begin());
  return sizes;
}

/// Where the channels of `made` lie in a tensor that is computed from it.
int carried_axis(Tensor made, int channel_axis, Tensor later) {
  return channel_axis == made.rank() - 1 ? later.rank() - 1 : channel_axis;
}

/// TensorFlow convolves a sequence as a picture of one row, which is then squeezed out.
bool has_resolution_of(Tensor map, Tensor made, int channel_axis) {
  if (made.rank() < 2) return false;
  Dims sizes = resolution_of(made, channel_axis);
  if (map.rank() == made.rank() - 1 && !sizes.empty() && sizes.front() == 1) sizes.erase(sizes.begin());
  return std::ssize(sizes) == map.rank() - 2 && resolution_of(map, carried_axis(made, channel_axis, map)) == sizes;
}

/// Null if the node cannot be lowered by itself.
std::shared_ptr<ir::Graph> lowered_alone(const ir::Node& node) {
  Tensors feeds;
  std::vector<Facts> facts;
  for (const Tensor input : node.inputs()) {
    if (!input || std::ranges::count(feeds, input) > 0) continue;
    feeds.push_back(input);
    facts.push_back(input->facts());
  }
  try {
    const std::shared_ptr<ir::Graph> alone = ir::snapshot(node.graph(), feeds, {node.output()}, {});
    restructure(*alone);
    return lower(*alone, facts).graph;
  } catch (const Error&) {
    return nullptr;
  }
}

/// The channel axis of a convolution. Only lowering shows one that is separable, fused or quantised.
std::optional<int> convolution_axis(const ir::Node& node) {
  const auto has_filter_rank = [](Tensor x) { return x && x.has_rank() && x.rank() >= 3; };
  if (node.output_count() == 0 || !has_filter_rank(node.output()) || !node.regions.empty() ||
      kind_of(node) != NodeKind::other || std::ranges::count_if(node.inputs(), has_filter_rank) < 2)
    return {};
  if (const std::optional<LinearLayer> layer = as_linear(node)) return layer->channel_axis;
  const std::shared_ptr<ir::Graph> lowered = lowered_alone(node);
  std::optional<int> axis;
  for (const ir::Node* part : lowered ? ir::live_nodes(*lowered) : ir::Nodes()) {
    if (part->is(ops::conv_op) || part->is(ops::conv_input_grad_op)) axis = 1;
    if (axis && part->is(ops::transpose_op)) axis = node.output().rank() - 1;
  }
  return axis;
}

struct FeatureMap {
  Tensor tensor;
  int channel_axis = 0;
};

/// Not one on pooled features, as in a classifier or a squeeze-and-excitation block. Null if there is none.
FeatureMap last_convolution(const ir::Nodes& nodes) {
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const std::optional<int> axis = convolution_axis(**node);
    if (axis && std::ranges::any_of(resolution_of((*node)->output(), *axis), [](const Dim& n) { return n != 1; }))
      return {(*node)->output(), *axis};
  }
  return {};
}

}  // namespace

Tensor last_feature_map(Tensor score) {
  open_calls(score->graph(), {}, {&score->producer()});
  const ir::Nodes nodes = ir::ancestors_of({score});
  const auto [first, channel_axis] = last_convolution(nodes);
  if (!first) fail("no convolution leads to the score, {}; pass a layer, or use integrated gradients", score);
  Tensors maps{first};
  TensorSet later{first};
  for (const ir::Node* node : nodes) {
    const Tensors& inputs = node->inputs();
    if (std::ranges::none_of(inputs, [&](Tensor input) { return later.contains(input); })) continue;
    for (const Tensor output : node->outputs()) later.insert(output);
    if (node->output_count() == 0) continue;
    const Tensor next = node->output();
    if (!is_float(next.dtype()) || !next.has_rank() || next.rank() < 3 || next.rank() > first.rank()) continue;
    // A block may come back to its shape from another layout, as ConvNeXt's do, or from integers.
    const bool follows = std::ranges::find_first_of(inputs, maps) != inputs.end();
    if (follows ? has_resolution_of(next, first, channel_axis) : next->type().dims() == first->type().dims())
      maps.push_back(next);
  }
  return maps.back();
}

int64_t channel_axis_of(Tensor layer) {
  open_calls(layer->graph(), {}, {&layer->producer()});
  const ir::Nodes nodes = ir::ancestors_of({layer});
  const FeatureMap convolved = last_convolution(nodes);
  if (convolved.tensor && convolved.tensor.shape() == layer.shape()) return convolved.channel_axis;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const std::optional<LinearLayer> linear = as_linear(**node);
    if (!linear && (!convolved.tensor || *node != &convolved.tensor->producer())) continue;
    const Tensor made = (*node)->output();
    const int axis = linear ? linear->channel_axis : convolved.channel_axis;
    // Pooling keeps the channels, and joining keeps the resolution. A transpose keeps neither.
    const bool keeps_channels = made.rank() == layer.rank() && made->type().dim(axis) == layer->type().dim(axis);
    if (keeps_channels || has_resolution_of(layer, made, axis)) return carried_axis(made, axis, layer);
    break;
  }
  fail("nothing tells along which axis {} has its channels; pass channel_axis (--channel-axis)", layer);
}

}  // namespace regraft::explain
