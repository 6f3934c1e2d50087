#include "formats/tflite/grids.h"

#include <algorithm>
#include <cmath>

#include "array/narrow_dtypes.h"

namespace regraft::tflite {
namespace {

/// With zero. Not a number if a value is none.
FiniteRange span_of(std::span<const float> values) {
  FiniteRange span{0, 0};
  for (const double value : values) {
    if (!std::isfinite(value)) return {NAN, NAN};
    span = {std::min(span.lowest, value), std::max(span.highest, value)};
  }
  return span;
}

double peak_of(FiniteRange span) { return std::max(-span.lowest, span.highest); }

/// The largest of `extent / 1` to `extent / most` that all the values are multiples of, or 0.
float find_step(std::span<const float> values, double extent, double most, double tolerance) {
  if (extent == 0) return 1;
  for (int count = 1; count <= most; ++count) {
    const double step = extent / count;
    const auto is_multiple = [&](double value) {
      return std::abs(value - std::rint(value / step) * step) <= tolerance;
    };
    if (std::ranges::all_of(values, is_multiple)) return static_cast<float>(step);
  }
  return 0;
}

/// Of float32, over the few operations that a weight goes through.
constexpr double kRoundingError = 1e-6;

}  // namespace

Quantization find_symmetric_grid(const Array& values, DType dtype, std::optional<int64_t> axis) {
  const std::span<const float> all = values.values<float>();
  if (all.empty()) return {};
  const auto [lowest, highest] = limits_of(dtype);
  const int64_t channels = axis ? values.shape()[*axis] : 1;
  const int64_t run = axis ? element_count({values.shape().begin() + *axis + 1, values.shape().end()}) : values.size();
  const double overall_peak = peak_of(span_of(all));
  if (std::isnan(overall_peak)) return {};
  Quantization grid{{}, Shape(channels, 0), axis.value_or(0)};
  std::vector<float> channel;
  for (int64_t c = 0; c < channels; ++c) {
    channel.clear();
    for (int64_t first = c * run; first < values.size(); first += channels * run)
      std::ranges::copy(all.subspan(first, run), std::back_inserter(channel));
    const FiniteRange span = span_of(channel);
    const double peak = peak_of(span);
    // A small channel may have the errors of a range that it shared with large ones.
    const double tolerance = kRoundingError * std::min(overall_peak, 100 * peak);
    const float step = find_step(channel, peak, span.highest < peak ? -lowest : highest, tolerance);
    if (!std::isnormal(step)) return {};
    grid.scales.push_back(step);
  }
  return grid;
}

Quantization find_shifted_grid(const Array& values, DType dtype) {
  const auto [lowest, highest] = limits_of(dtype);
  const auto [low, high] = span_of(values.values<float>());
  if (std::isnan(low)) return {};
  const float step = find_step(values.values<float>(), high - low, highest - lowest, kRoundingError * (high - low));
  return std::isnormal(step) ? Quantization{{step}, {std::llround(lowest - low / step)}} : Quantization();
}

std::optional<TensorInfo> find_compact_storage(TensorInfo tensor, const Array& values) {
  const auto holds = [&](DType dtype, Quantization grid) {
    tensor.dtype = dtype;
    tensor.quantization = std::move(grid);
    return static_cast<bool>(tensor.quantization);
  };
  // A scale and a zero point take 12 bytes.
  constexpr int64_t kLeastChannelSize = 8;
  for (const DType dtype : {DType::int4, DType::int8}) {
    if (holds(dtype, find_symmetric_grid(values, dtype))) return tensor;
    for (int axis = 0; axis < values.rank(); ++axis) {
      const int64_t channels = values.shape()[axis];
      const bool is_worthwhile = channels > 1 && values.size() >= kLeastChannelSize * channels;
      if (is_worthwhile && holds(dtype, find_symmetric_grid(values, dtype, axis))) return tensor;
    }
    if (dtype == DType::int8 && holds(dtype, find_shifted_grid(values, dtype))) return tensor;
  }
  if (values.cast(DType::float16).cast(DType::float32) != values) return std::nullopt;
  tensor.dtype = DType::float16;
  return tensor;
}

}  // namespace regraft::tflite
