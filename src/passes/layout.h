#pragma once

#include <functional>
#include <unordered_map>

#include "ir/graph.h"
#include "regraft/ops.h"

// Layout assignment: sinks transposes through the ops that allow it, until they cancel or have to be done.
namespace regraft {

/// How a tensor's axes are arranged in the tensor that really holds it.
struct Layout {
  /// The logical axis at each physical position.
  ops::Axes order;
  /// If `block` is not 0, this logical axis is cut into runs of that length, which form a last physical axis.
  int64_t blocked_axis = 0;
  int64_t block = 0;

  static Layout plain(int rank);
  static Layout channels_last(int rank);
  static Layout channel_blocks(int rank, int64_t block);

  bool operator==(const Layout&) const = default;
  bool is_plain() const { return *this == plain(static_cast<int>(order.size())); }
  Shape physical_shape(const Shape& logical) const;
};

/// The pass in progress.
class Layouts {
 public:
  Layout layout_of(Tensor logical) const;
  /// The tensor in this layout, converted if it has to be. An operand of lower rank is broadcast from the left.
  Tensor in_layout(Tensor logical, const Layout& layout) const;
  /// Says that `physical` now computes `logical`. Readers that need the plain form get a conversion.
  void place(Tensor logical, Tensor physical, const Layout& layout);

 private:
  struct Placement {
    Tensor physical;
    Layout layout;
  };
  Placement placement_of(Tensor logical) const;

  std::unordered_map<Tensor, Placement> placements_;
};

/// A target's own choices, such as the layouts of its convolutions. Returns whether it placed the node's outputs.
using LayoutRule = std::function<bool(const ir::Node&, Layouts&)>;

/// Simplify afterwards, to merge the conversions and to remove the nodes that were replaced.
void assign_layouts(ir::Graph& graph, const LayoutRule& target);

}  // namespace regraft
