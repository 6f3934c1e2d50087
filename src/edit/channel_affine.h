#pragma once

#include <optional>
#include <vector>

#include "ir/queries.h"

// Exporters spell an inference-mode batch norm as one op or as a multiplication and an addition, and may put a bias
// before it. All of these scale and shift each channel, so any run of them is one scale and one shift.
namespace regraft {

/// The one node that sees a tensor, if it has no control edges and only its first output is used.
ir::Node* sole_reader(Tensor tensor);

/// The nodes that compute a tensor from stored values alone, the same in every run. Empty if there is more to it, or
/// if a gradient is taken against any of it, which folding would cut off.
ir::Nodes fixed_sources(Tensor tensor);
Array fixed_value(Tensor tensor);

/// The longest run of nodes after a tensor that only scale and shift its channels.
class ChannelAffine {
 public:
  using Values = std::vector<double>;

  /// Nothing unless the run has a finite scale for each channel. `bias`, if not null, comes before the first node.
  static std::optional<ChannelAffine> after(Tensor start, int axis, Tensor bias = {});

  const ir::Nodes& nodes() const { return nodes_; }
  Tensor result() const { return nodes_.back()->output(); }
  const Values& scale() const { return scale_; }
  const Values& shift() const { return shift_; }
  /// A value for each channel, shaped to broadcast against the result.
  Array aligned(const Values& values) const;

 private:
  ChannelAffine(int axis, int64_t channels)
      : axis_(axis), channels_(channels), scale_(channels, 1), shift_(channels, 0) {}

  std::optional<Values> vector_of(Tensor operand) const;
  std::optional<Values> broadcast_vector_of(Tensor operand, Tensor x) const;
  bool shift_by(const std::optional<Values>& values, double sign);
  bool scale_by(const std::optional<Values>& values, double power);
  bool take(const ir::Node& node, Tensor x);
  bool take_batch_norm(const BatchNormLayer& norm);
  bool take_arithmetic(const ir::Node& node, Tensor x);

  int axis_;
  int64_t channels_;
  ir::Nodes nodes_;
  Values scale_;
  Values shift_;
  bool scales_channels_ = false;
};

}  // namespace regraft
