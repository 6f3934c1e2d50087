#pragma once

#include <string>
#include <vector>

#include "ir/copy.h"

// The edits that the passes in this folder share.
namespace regraft::tf {

/// Moves nodes of a graph into the regions of one new node. All the regions take the same parameters.
class Outline {
 public:
  explicit Outline(const std::vector<std::string>& region_names);

  ir::Graph& region(size_t index) const { return *regions_[index].graph; }
  /// The argument for each parameter so far.
  const Tensors& arguments() const { return arguments_; }

  /// Adds a parameter to every region, and returns its position.
  size_t add_parameter(Tensor argument);
  /// Says what stands for `outer` in one region, in place of a parameter of its own.
  void bind(size_t region, Tensor outer, Tensor inner) { mappings_[region][outer] = inner; }
  /// What stands for `outer` in the region: its copy if it has moved there, and otherwise a parameter.
  Tensor inner(size_t region, Tensor outer);
  void move(size_t region, ir::Nodes nodes);

  /// Adds the node, with the op's own inputs before the arguments. It takes over the control edges of the nodes that
  /// moved, and the dialect and description of `like`. `replaced[i]`, unless null, becomes its output i.
  ir::Node& finish(const std::string& op, const ir::Node& like, Tensors inputs, const Tensors& replaced);

 private:
  void take_over_control_edges(ir::Node& replacement) const;

  std::vector<ir::Region> regions_;
  std::vector<ir::TensorMap> mappings_;
  Tensors arguments_;
  ir::Nodes moved_;
};

/// A copy that may be edited. Regions within it are still shared.
std::shared_ptr<ir::Graph> copy_region(const ir::Graph& region);

void erase_inputs(ir::Node& node);

/// Turns a node into one without inputs that fails when it is lowered.
void make_fail(ir::Node& node, const std::string& message);

/// A gradient cannot be taken against a tensor that exists once for each iteration, or only if its branch is taken. If
/// the node takes a gradient, this makes it fail, and returns true.
bool refuse_gradient(ir::Node& node, Tensor operand, std::string_view where);

}  // namespace regraft::tf
