#include "formats/onnx/raise/node.h"

namespace regraft::onnx {

using namespace ops;

Tensors standard_many(ir::Graph& graph, std::string_view op, Tensors inputs, const Types& types, Attributes attrs) {
  while (!inputs.empty() && !inputs.back()) inputs.pop_back();
  for (Tensor& input : inputs) {
    if (!input) input = standard_node(graph, kOmitted, {}, {}, {Type{}})[0];
  }
  return standard_node(graph, op, inputs, std::move(attrs), types);
}

Tensor standard(std::string_view op, const Tensors& inputs, const Type& type, Attributes attrs) {
  return standard_many(graph_of(inputs.front()), op, inputs, {type}, std::move(attrs))[0];
}

Tensor with_axes(const CoreNode& n, std::string_view op, const Axes& axes, int since, Attributes attrs) {
  if (n.opset() >= since) return n.as(op, {n.input(0), vector_of(n.graph(), axes)}, std::move(attrs));
  attrs["axes"] = axes;
  return n.as(op, {n.input(0)}, std::move(attrs));
}

Attributes unpadded_attributes(const Geometry& geometry) {
  const Window& window = geometry.window;
  Attributes attrs{{"strides", window.strides}};
  if (const std::optional<Shape> kernel = known_integers(geometry.kernel)) attrs["kernel_shape"] = *kernel;
  if (window.dilations != Shape(window.dilations.size(), 1)) attrs["dilations"] = window.dilations;
  return attrs;
}

std::optional<Attributes> window_attributes(const Geometry& geometry) {
  const Window& window = geometry.window;
  Attributes attrs = unpadded_attributes(geometry);
  if (const std::optional<Shape> pads = known_integers(concatenate({geometry.before, geometry.reach}))) {
    attrs["pads"] = *pads;
    return attrs;
  }
  // onnxruntime refuses dilations here, and would crop where the windows leave gaps.
  const bool is_gapless = is_nonnegative(geometry.kernel - Array(window.strides)) && !attrs.contains("dilations");
  if (window.padding == Padding::given || !geometry.kernel->known() || !is_gapless) return std::nullopt;
  attrs["auto_pad"] = std::string(window.padding == Padding::same_upper ? "SAME_UPPER" : "SAME_LOWER");
  return attrs;
}

}  // namespace regraft::onnx
