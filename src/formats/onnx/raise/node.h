#pragma once

#include "formats/raise.h"
#include "nn/geometry.h"

// Ops of ONNX's standard domain as nodes of a lowered graph. Their regions are subgraphs.
namespace regraft::onnx {

using namespace raising;

/// Stands in for an optional input that is skipped.
inline constexpr std::string_view kOmitted = "(omitted)";

/// As `standard_node`, but a null input is omitted.
Tensors standard_many(ir::Graph& graph, std::string_view op, Tensors inputs, const Types& types, Attributes attrs = {});
Tensor standard(std::string_view op, const Tensors& inputs, const Type& type, Attributes attrs = {});

/// `n.as` for an op whose list of `axes` was an attribute before the opset `since`, and is an input from then on.
Tensor with_axes(const CoreNode& n, std::string_view op, const ops::Axes& axes, int since, Attributes attrs = {});

/// Nothing if the image has to be padded by a node of its own. Leaves the dilations out unless there are some, as old
/// opsets do not have them everywhere.
std::optional<Attributes> window_attributes(const ops::Geometry& geometry);
/// For an image that is padded already.
Attributes unpadded_attributes(const ops::Geometry& geometry);

}  // namespace regraft::onnx
