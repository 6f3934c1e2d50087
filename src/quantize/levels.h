#pragma once

#include <vector>

#include "regraft/array.h"

// Choosing scales, and rounding arrays to them.
namespace regraft::quantization {

struct Levels {
  Array levels;
  Array scale;
  Array zero_point = {};
};

/// For `dequantize_channels`, as int8. No channel's scale is below its entry in `least_scales`, if there are any.
Levels round_channels(const Array& weights, int axis, const std::vector<double>& least_scales = {});
/// For `dequantize_blocks`: a matrix with a column for each index along the axis, which is the first or the last.
Levels round_blocks(const Array& weights, int axis);

/// Unsigned levels.
struct Grid {
  float scale;
  uint8_t zero_point;
};

/// The values that an activation takes. It is shown all of them twice.
class Distribution {
 public:
  /// False if one is not finite.
  bool add_to_range(const Array& values);
  void add_to_histogram(const Array& values);

  /// The grid with the least squared error, which gives up rare values at either end for finer steps.
  Grid best_grid() const;
  /// The one that spans all values.
  Grid whole_grid() const;

 private:
  double squared_error(double low, double high) const;

  float low_ = 0;
  float high_ = 0;
  std::vector<int64_t> counts_;
};

/// The mean of each channel of an activation, as it is and once it is rounded.
class ChannelMeans {
 public:
  void add(const Array& values, int axis, Grid grid);

  /// What each output channel of a layer loses on average when both its input and its weights are rounded. The weights'
  /// `axis` has the outputs, and the other of their first two the inputs of one group.
  std::vector<double> mean_losses(const Array& weights, const Levels& rounded, int axis) const;

 private:
  std::vector<double> exact_;
  std::vector<double> rounded_;
  int64_t count_ = 0;
};

}  // namespace regraft::quantization
