#pragma once

#include <optional>
#include <string_view>

#include "ir/graph.h"

// Questions about a node, whichever format it came from.
namespace regraft {

enum class NodeKind : uint8_t {
  other,

  // Elementwise, with NumPy's broadcasting.
  add,
  subtract,
  multiply,
  divide,
  relu,
  relu6,
  /// Adds its second input, a vector, along the channels of its first.
  add_to_first_channels,
  add_to_last_channels,

  /// Gives its first input the shape in its second.
  reshape,
  /// Any other op that exporters put between a stored tensor and its use: a cast, a transpose, a square root.
  weight_transform,
  /// Runs its one region on its inputs.
  call,

  /// The handle of a variable, whether or not that has a value.
  variable,
  /// Makes or uses a list that is changed in place.
  list_resource,

  // Control flow that is spelt as data flow, with cycles and dead tensors.
  enter_loop,
  exit_loop,
  next_iteration,
  switch_branch,
  merge_branches,
};

/// A matrix product or a convolution of the node's first input with its second, the weights.
struct LinearLayer {
  /// The axes of the weights that the channels of the output, and those of the input, run along.
  int out_axis;
  int in_axis;
  /// Of the input and of the output. A negative one counts from the end.
  int channel_axis = -1;
  /// Whether the node adds a third input, if it has one, to each channel.
  bool takes_bias = false;
  /// Whether the node goes on to apply an activation.
  bool has_activation = false;

  /// `x @ weights`, or with their transpose. Nothing unless they are a matrix.
  static std::optional<LinearLayer> of_matmul(Tensor weights, bool is_transposed, bool takes_bias = false);
};

/// A batch norm of the node's first input that uses stored statistics.
struct BatchNormLayer {
  /// These two may be null.
  Tensor scale;
  Tensor offset;
  Tensor mean;
  Tensor variance;
  double epsilon;
  /// A negative one counts from the end.
  int channel_axis;
};

namespace ir {

/// Null unless the node has this attribute, with this type.
template <class T>
const T* find_attribute(const Node& node, std::string_view name) {
  const auto entry = node.attrs.find(name);
  return entry == node.attrs.end() ? nullptr : std::get_if<T>(&entry->second);
}

template <class T>
T attribute_or(const Node& node, std::string_view name, T fallback) {
  const T* value = find_attribute<T>(node, name);
  return value ? *value : fallback;
}

/// The nodes at the other end of the data and control edges, once for each edge.
Nodes predecessors(const Node& node);
Nodes successors(const Node& node);

/// The nodes that these tensors are computed by, each after its inputs.
Nodes nodes_behind(const NamedTensors& tensors);

bool is_declared_output(Tensor tensor);
/// Whether a node reads it, or it is an output.
bool is_used(Tensor tensor);

/// Whether the test holds for the node, or for any inside its regions.
bool holds_within(const Node& outermost, bool (*test)(const Node&));
/// Whether a file's node, or any inside its regions, changes a variable or a list in place.
bool changes_state(const Node& node);

/// The scope with a slash at its end, unless it is empty.
std::string prefix_of(const std::string& scope);

}  // namespace ir
}  // namespace regraft
