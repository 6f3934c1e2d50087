#include "quantize/levels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "array/index_math.h"
#include "nn/qdq.h"

namespace regraft::quantization {
namespace {

constexpr int64_t kBins = 2048;
/// Errors from clipping have one sign, and so add up in the next layer where those from rounding cancel.
constexpr double kClippingWeight = 8;
constexpr double kSteps = 255;
constexpr float kLeastScale = 1e-18f;

constexpr float kTopNibble = 15;

/// As `rint` below 2^22, but without a branch.
float nearest_integer(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

float nibble_of(float weight, Grid grid) {
  return std::clamp(nearest_integer(weight / grid.scale) + static_cast<float>(grid.zero_point), 0.0f, kTopNibble);
}

/// Of those that about span the block and zero, the one with the least squared error.
Grid best_block_grid(std::span<const float> block) {
  const float low = std::min(std::ranges::min(block), 0.0f);
  const float span = std::max(std::ranges::max(block), 0.0f) - low;
  if (span < kLeastScale) return {1, 0};
  const float zero_level = std::min(-low / span * kTopNibble, kTopNibble);
  // All grids are tried side by side, in a loop that the compiler vectorises.
  constexpr std::array kShares{1.03f, 1.0f, 0.97f, 0.94f, 0.91f, 0.88f};
  constexpr size_t kGrids = 2 * kShares.size();
  std::array<float, kGrids> scales, lowest, highest, errors{};
  for (size_t k = 0; k < kGrids; ++k) {
    scales[k] = span * kShares[k % kShares.size()] / kTopNibble;
    lowest[k] = k < kShares.size() ? -std::floor(zero_level) : -std::ceil(zero_level);
    highest[k] = lowest[k] + kTopNibble;
  }
  for (const float weight : block) {
    for (size_t k = 0; k < kGrids; ++k) {
      const float level = std::min(std::max(nearest_integer(weight / scales[k]), lowest[k]), highest[k]);
      const float difference = level * scales[k] - weight;
      errors[k] += difference * difference;
    }
  }
  const size_t best = std::ranges::min_element(errors) - errors.begin();
  return std::isfinite(errors[best]) ? Grid{scales[best], static_cast<uint8_t>(-lowest[best])} : Grid{1, 0};
}

Grid grid_between(double low, double high) {
  const float scale = std::max(static_cast<float>((high - low) / kSteps), kLeastScale);
  return {scale, static_cast<uint8_t>(std::rint(-low / scale))};
}

void set_nibble(std::vector<uint8_t>& bytes, int64_t position, unsigned value) {
  bytes[position / 2] |= value << (position % 2 * 4);
}

}  // namespace

Levels round_channels(const Array& weights, int axis, const std::vector<double>& least_scales) {
  const std::span<const float> values = weights.values<float>();
  const int64_t channels = weights.shape()[axis];
  const int64_t stride = element_count({weights.shape().begin() + axis + 1, weights.shape().end()});
  std::vector<float> scales(channels, kLeastScale);
  for (size_t c = 0; c < least_scales.size(); ++c) scales[c] = std::max(scales[c], static_cast<float>(least_scales[c]));
  for (int64_t i = 0; i < weights.size(); ++i) {
    float& scale = scales[i / stride % channels];
    scale = std::max(scale, std::abs(values[i]) / INT8_MAX);
  }
  std::vector<int8_t> levels(weights.size());
  for (int64_t i = 0; i < weights.size(); ++i)
    levels[i] = static_cast<int8_t>(std::rint(values[i] / scales[i / stride % channels]));
  return {{levels, weights.shape()}, Array(scales)};
}

Levels round_blocks(const Array& weights, int axis) {
  const std::span<const float> values = weights.values<float>();
  const int64_t columns = weights.shape()[axis];
  const int64_t rows = weights.size() / columns;
  const int64_t blocks = divide_up(rows, ops::kBlockRows);
  std::vector<uint8_t> bytes(weights.size() / 2);
  std::vector<float> scales(blocks * columns);
  std::vector<uint8_t> zero_points(scales.size() / 2);
  std::vector<float> block;
  for (int64_t i = 0; i < std::ssize(scales); ++i) {
    const int64_t column = i % columns;
    const int64_t first = i / columns * ops::kBlockRows;
    block.clear();
    for (int64_t row = first; row < std::min(rows, first + ops::kBlockRows); ++row)
      block.push_back(values[axis == 0 ? column * rows + row : row * columns + column]);
    const Grid grid = best_block_grid(block);
    scales[i] = grid.scale;
    set_nibble(zero_points, i, grid.zero_point);
    for (int64_t k = 0; k < std::ssize(block); ++k)
      set_nibble(bytes, (first + k) * columns + column, static_cast<unsigned>(nibble_of(block[k], grid)));
  }
  return {{bytes, {rows, columns / 2}}, {scales, {blocks, columns}}, {zero_points, {blocks, columns / 2}}};
}

bool Distribution::add_to_range(const Array& values) {
  bool is_finite = true;
  for (const float value : values.values<float>()) {
    is_finite &= std::isfinite(value);
    low_ = std::min(low_, value);
    high_ = std::max(high_, value);
  }
  return is_finite;
}

void Distribution::add_to_histogram(const Array& values) {
  if (high_ == low_) return;
  counts_.resize(kBins);
  const double bins_per_unit = kBins / (static_cast<double>(high_) - low_);
  for (const float value : values.values<float>()) {
    // Zero is a level of every grid.
    counts_[std::clamp<int64_t>(static_cast<int64_t>((value - low_) * bins_per_unit), 0, kBins - 1)] += value != 0;
  }
}

double Distribution::squared_error(double low, double high) const {
  const double step = (high - low) / kSteps;
  const double width = (static_cast<double>(high_) - low_) / kBins;
  double error = 0;
  for (int64_t bin = 0; bin < std::ssize(counts_); ++bin) {
    const double value = low_ + (static_cast<double>(bin) + 0.5) * width;
    const double excess = value - std::clamp(value, low, high);
    error += static_cast<double>(counts_[bin]) * (excess * excess * kClippingWeight + step * step / 12);
  }
  return error;
}

Grid Distribution::best_grid() const {
  if (high_ == low_) return {1, 0};
  constexpr int kCandidates = 64;
  double low = low_;
  double high = high_;
  const auto improve = [&](double& bound, double widest) {
    double best = widest;
    double least_error = std::numeric_limits<double>::infinity();
    for (int i = kCandidates; i > 0 && widest != 0; --i) {
      bound = widest * i / kCandidates;
      if (const double error = squared_error(low, high); error < least_error)
        std::tie(best, least_error) = std::pair(bound, error);
    }
    bound = best;
  };
  for (int round = 0; round < 2; ++round) {
    improve(high, high_);
    improve(low, low_);
  }
  return grid_between(low, high);
}

Grid Distribution::whole_grid() const { return high_ == low_ ? Grid{1, 0} : grid_between(low_, high_); }

void ChannelMeans::add(const Array& values, int axis, Grid grid) {
  if (values.size() == 0) return;
  const std::span<const float> elements = values.values<float>();
  const int64_t channels = values.shape()[axis];
  const int64_t stride = element_count({values.shape().begin() + axis + 1, values.shape().end()});
  const float lowest = -static_cast<float>(grid.zero_point);
  exact_.resize(channels);
  rounded_.resize(channels);
  count_ += values.size() / channels;
  for (int64_t run = 0; run < values.size() / stride; ++run) {
    double exact = 0;
    double levels = 0;
    for (const float value : elements.subspan(run * stride, stride)) {
      exact += value;
      levels += std::clamp(std::rint(value / grid.scale), lowest, lowest + UINT8_MAX);
    }
    exact_[run % channels] += exact;
    rounded_[run % channels] += levels * grid.scale;
  }
}

std::vector<double> ChannelMeans::mean_losses(const Array& weights, const Levels& rounded, int axis) const {
  const Shape& shape = weights.shape();
  std::vector<double> losses(shape[axis]);
  if (count_ == 0) return losses;
  const std::span<const float> values = weights.values<float>();
  const std::span<const int8_t> levels = rounded.levels.values<int8_t>();
  const std::span<const float> scales = rounded.scale.values<float>();
  const int64_t kernel = weights.size() / shape[0] / shape[1];
  const int64_t inputs = shape[1 - axis];
  const int64_t outputs_in_group = shape[axis] * inputs / std::ssize(exact_);
  for (int64_t i = 0; i < weights.size(); ++i) {
    const std::array<int64_t, 2> position{i / kernel / shape[1], i / kernel % shape[1]};
    const int64_t output = position[axis];
    const int64_t input = output / outputs_in_group * inputs + position[1 - axis];
    const double loss = exact_[input] * values[i] - rounded_[input] * levels[i] * scales[output];
    losses[output] += loss / static_cast<double>(count_);
  }
  return losses;
}

}  // namespace regraft::quantization
