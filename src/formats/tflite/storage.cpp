#include "formats/tflite/storage.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "array/packed_integers.h"
#include "base/limits.h"
#include "ops/builder.h"
#include "regraft/message.h"

namespace regraft::tflite {
namespace {

[[noreturn]] void refuse_sparsity() { fail(Error::Kind::file, "its sparse indices do not fit its shape"); }

/// The row-major offset of each element that a sparse tensor stores.
Shape stored_offsets(const TensorInfo& tensor) {
  const auto& [order, blocked_axes, levels] = *tensor.sparsity;
  const auto rank = std::ssize(tensor.shape);
  const Shape axes = ops::axis_range(0, rank + std::ssize(blocked_axes));
  if (levels.size() != axes.size() || !std::ranges::is_permutation(order, axes)) refuse_sparsity();
  const int64_t count = element_count(tensor.shape);
  check_memory(std::min<int64_t>(count, INT64_MAX / 16) * 16);
  if (count == 0) return {};

  // A blocked axis counts blocks, and a later one the places within each.
  Shape sizes = tensor.shape;
  Shape strides(rank, 1);
  for (int64_t axis = rank - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * sizes[axis];
  for (const int64_t axis : blocked_axes) {
    const int64_t block = levels[std::ranges::find(order, std::ssize(sizes)) - order.begin()].size;
    if (axis < 0 || axis >= rank || block < 1 || sizes[axis] % block != 0) refuse_sparsity();
    sizes.push_back(block);
    strides.push_back(int64_t{strides[axis]});
    sizes[axis] /= block;
    strides[axis] *= block;
  }

  Shape offsets{0};
  for (size_t depth = 0; depth < levels.size(); ++depth) {
    const auto& [is_compressed, dense_size, segments, indices] = levels[depth];
    const int64_t size = sizes[order[depth]];
    const bool has_segments = segments.size() == offsets.size() + 1 && std::ranges::is_sorted(segments) &&
                              segments[0] == 0 && segments.back() <= std::ssize(indices);
    if (is_compressed ? !has_segments : dense_size != size) refuse_sparsity();
    Shape children;
    for (size_t parent = 0; parent < offsets.size(); ++parent) {
      const int64_t first = is_compressed ? segments[parent] : 0;
      const int64_t end = is_compressed ? segments[parent + 1] : size;
      if (end - first > size) refuse_sparsity();
      for (int64_t i = first; i < end; ++i) {
        const int64_t index = is_compressed ? indices[i] : i;
        if (index < 0 || index >= size) refuse_sparsity();
        children.push_back(offsets[parent] + index * strides[order[depth]]);
      }
    }
    offsets = std::move(children);
  }
  return offsets;
}

/// Calls `visit(offset, channel)` for each element, where the channel picks its scale.
template <class Visit>
void for_each_level(const TensorInfo& tensor, Visit visit) {
  const auto channels = std::ssize(tensor.quantization.scales);
  const int64_t count = element_count(tensor.shape);
  int64_t run = channels == 1 ? count : tensor.quantization.block;
  if (run == 0 && count > 0)
    run = element_count({tensor.shape.begin() + tensor.quantization.axis + 1, tensor.shape.end()});
  for (int64_t first = 0; first < count; first += run) {
    const int64_t channel = first / run % channels;
    for (int64_t i = first; i < first + run; ++i) visit(i, channel);
  }
}

Array elements_in(std::string_view bytes, DType dtype, const Shape& shape) {
  const int64_t count = element_count(shape);
  const int bits = is_storage_integer(dtype) ? bit_width(dtype) : static_cast<int>(8 * size_of(dtype));
  // Some writers pad a buffer.
  if (count > std::ssize(bytes) * 8 / bits)
    fail(Error::Kind::file, "it has {} bytes, too few for {}", bytes.size(), Type::of(dtype, shape));
  const bool is_raw = is_storage_integer(dtype) || dtype == DType::boolean;
  Array raw = is_raw ? Array::empty(DType::uint8, {(count * bits + 7) / 8}) : Array::empty(dtype, shape);
  std::copy_n(bytes.data(), raw.bytes(), static_cast<char*>(raw.mutable_data()));
  return is_storage_integer(dtype) ? from_bit_stream(raw, dtype, shape) : raw.cast(dtype).reshaped(shape);
}

/// Symmetric bytes leave out the lowest level, as some kernels need.
FiniteRange levels_of(const TensorInfo& tensor) {
  FiniteRange range = limits_of(tensor.dtype);
  if (range.lowest < 0 && tensor.quantization.block == 0 &&
      std::ranges::all_of(tensor.quantization.zero_points, [](int64_t zero) { return zero == 0; }))
    range.lowest = -range.highest;
  return range;
}

}  // namespace

DType value_dtype(const TensorInfo& tensor) {
  return tensor.quantization || (is_float(tensor.dtype) && size_of(tensor.dtype) == 2) ? DType::float32 : tensor.dtype;
}

Array decode_value(const TensorInfo& tensor, std::string_view bytes) {
  const DType dtype = value_dtype(tensor);
  Array value;
  if (tensor.sparsity) {
    const Shape offsets = stored_offsets(tensor);
    const Array stored = elements_in(bytes, tensor.dtype, {std::ssize(offsets)}).cast(dtype);
    value = Array::zeros(dtype, tensor.shape);
    const size_t size = size_of(dtype);
    for (size_t i = 0; i < offsets.size(); ++i)
      std::memcpy(static_cast<char*>(value.mutable_data()) + offsets[i] * size,
                  static_cast<const char*>(stored.data()) + i * size, size);
  } else {
    value = elements_in(bytes, tensor.dtype, tensor.shape).cast(dtype);
  }
  if (const Quantization& levels = tensor.quantization) {
    const std::span<float> numbers = value.mutable_values<float>();
    for_each_level(tensor, [&](int64_t i, int64_t channel) {
      numbers[i] = (numbers[i] - static_cast<float>(levels.zero_points[channel])) * levels.scales[channel];
    });
  }
  return value;
}

Array sparsity_mask(const TensorInfo& tensor) {
  Array mask = Array::zeros(DType::boolean, tensor.shape);
  const std::span<bool> is_stored = mask.mutable_values<bool>();
  for (const int64_t offset : stored_offsets(tensor)) is_stored[offset] = true;
  return mask;
}

std::vector<FiniteRange> spans_of_channels(const TensorInfo& tensor, const Array& value) {
  std::vector<FiniteRange> spans(tensor.quantization.scales.size(), {0, 0});
  const std::span<const float> numbers = value.values<float>();
  for_each_level(tensor, [&](int64_t i, int64_t channel) {
    spans[channel] = {std::min<double>(spans[channel].lowest, numbers[i]),
                      std::max<double>(spans[channel].highest, numbers[i])};
  });
  return spans;
}

Quantization fitted_quantization(const TensorInfo& tensor, const Array& value) {
  Quantization fitted = tensor.quantization;
  const std::vector<FiniteRange> spans = spans_of_channels(tensor, value);
  const auto [lowest, highest] = levels_of(tensor);
  for (size_t channel = 0; channel < spans.size(); ++channel) {
    const auto [low, high] = spans[channel];
    float& scale = fitted.scales[channel];
    int64_t& zero = fitted.zero_points[channel];
    if (low >= (lowest - 0.5 - zero) * scale && high <= (highest + 0.5 - zero) * scale) continue;
    const bool is_symmetric = lowest == -highest || fitted.block > 0;
    scale = static_cast<float>(is_symmetric ? std::max(-low, high) / highest : (high - low) / (highest - lowest));
    if (!is_symmetric) zero = std::llround(lowest - low / scale);
    if (fitted.block > 0) scale = Array::scalar(scale).cast(DType::float16).cast(DType::float32).values<float>()[0];
  }
  return fitted;
}

std::string encode_value(const TensorInfo& tensor, const Array& value, Range range) {
  Array stored = value;
  if (const Quantization& levels = tensor.quantization) {
    stored = value.cast(DType::float64);
    const std::span<double> numbers = stored.mutable_values<double>();
    const FiniteRange limits = range == Range::whole ? limits_of(tensor.dtype) : levels_of(tensor);
    for_each_level(tensor, [&](int64_t i, int64_t channel) {
      const double level = levels.scales[channel] == 0 ? 0 : std::round(numbers[i] / levels.scales[channel]);
      numbers[i] = std::clamp(level + levels.zero_points[channel], limits.lowest, limits.highest);
    });
  }
  stored = stored.cast(tensor.dtype);
  if (tensor.sparsity) {
    const Shape offsets = stored_offsets(tensor);
    Array kept = Array::empty(tensor.dtype, {std::ssize(offsets)});
    const size_t size = size_of(tensor.dtype);
    for (size_t i = 0; i < offsets.size(); ++i)
      std::memcpy(static_cast<char*>(kept.mutable_data()) + i * size,
                  static_cast<const char*>(stored.data()) + offsets[i] * size, size);
    stored = kept;
  }
  if (is_storage_integer(tensor.dtype)) stored = to_bit_stream(stored);
  return {static_cast<const char*>(stored.data()), stored.bytes()};
}

}  // namespace regraft::tflite
