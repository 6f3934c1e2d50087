#include "io/image.h"

#include <stb_image.h>
#include <stb_image_write.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <memory>

#include "base/limits.h"
#include "io/exif.h"
#include "regraft/message.h"

namespace regraft::data {
namespace {

using Colour = std::array<float, 3>;

/// Brightness rises steadily from level 0 to level 1, so the scale also reads in grey.
Colour heat(double level) {
  if (!std::isfinite(level)) return {0, 1, 1};
  constexpr Colour kStops[] = {{0, 0, 0}, {0.3F, 0.05F, 0.45F}, {0.75F, 0.2F, 0.35F}, {1, 0.55F, 0.05F}, {1, 1, 0.7F}};
  constexpr size_t kLast = std::size(kStops) - 1;
  const auto position = static_cast<float>(std::min(level, 1.0) * kLast);
  const size_t below = std::min(static_cast<size_t>(position), kLast - 1);
  Colour colour;
  std::ranges::transform(kStops[below], kStops[below + 1], colour.begin(),
                         [&](float a, float b) { return std::lerp(a, b, position - static_cast<float>(below)); });
  return colour;
}

/// The magnitude to draw at full brightness. A few outliers would otherwise leave the rest black.
double full_scale(std::vector<double> magnitudes) {
  std::erase_if(magnitudes, [](double magnitude) { return !std::isfinite(magnitude) || magnitude == 0; });
  if (magnitudes.empty()) return 1;
  const auto percentile = magnitudes.end() - 1 - std::ssize(magnitudes) / 200;
  std::ranges::nth_element(magnitudes, percentile);
  return *percentile;
}

}  // namespace

bool is_image(std::string_view bytes) { return bytes.starts_with("\x89PNG") || bytes.starts_with("\xff\xd8\xff"); }

Array decode_image(std::string_view bytes, int channels) {
  if (bytes.size() > INT_MAX) unsupported("images over 2 GB are not supported");
  int width = 0;
  int height = 0;
  int stored_channels = 0;
  const auto* data = reinterpret_cast<const stbi_uc*>(bytes.data());
  const auto size = static_cast<int>(bytes.size());
  // A small file can stand for a huge picture.
  if (stbi_info_from_memory(data, size, &width, &height, &stored_channels)) {
    check_memory(element_count({height, width, std::max(channels, stored_channels)}) * sizeof(float));
  }
  const std::unique_ptr<uint16_t, void (*)(void*)> pixels(
      stbi_load_16_from_memory(data, size, &width, &height, &stored_channels, channels), stbi_image_free);
  if (!pixels) fail(Error::Kind::file, "the image is damaged, or is a kind of PNG or JPEG that is not supported");
  if (channels == 0) channels = stored_channels;

  const Orientation turn = orientation_of(bytes);
  const Shape shape = turn.transposed ? Shape{width, height, channels} : Shape{height, width, channels};
  Array image = Array::empty(DType::float32, shape);
  float* next = image.mutable_values<float>().data();
  for (int64_t y = 0; y < shape[0]; ++y) {
    for (int64_t x = 0; x < shape[1]; ++x) {
      auto [row, column] = turn.transposed ? std::pair(x, y) : std::pair(y, x);
      if (turn.rows_reversed) row = height - 1 - row;
      if (turn.columns_reversed) column = width - 1 - column;
      const uint16_t* pixel = pixels.get() + (row * width + column) * channels;
      next = std::transform(pixel, pixel + channels, next,
                            [](uint16_t level) { return static_cast<float>(level) / UINT16_MAX; });
    }
  }
  return image;
}

std::string encode_png(const Array& image) {
  // The encoder counts bytes in an int.
  if (image.size() == 0 || image.size() > INT_MAX / 4) fail("cannot make a PNG of {}", image);
  Array levels = image.cast(DType::uint8);
  if (image.dtype() != DType::uint8) {
    const Array floats = image.cast(DType::float32);
    std::ranges::transform(floats.values<float>(), levels.mutable_values<uint8_t>().begin(),
                           [](float value) { return std::lround(std::clamp(value, 0.0F, 1.0F) * UINT8_MAX); });
  }
  std::string bytes;
  const auto append = [](void* target, void* data, int size) {
    static_cast<std::string*>(target)->append(static_cast<const char*>(data), size);
  };
  const auto size = [&](size_t axis) { return static_cast<int>(image.shape()[axis]); };
  if (!stbi_write_png_to_func(append, &bytes, size(1), size(0), size(2), levels.data(), 0)) throw std::bad_alloc();
  return bytes;
}

Array heat_map(const Array& gradient) {
  const Shape& shape = gradient.shape();
  const std::vector<double> values = gradient.to_doubles();
  std::vector<double> magnitudes(shape[0] * shape[1]);
  for (size_t i = 0; i < values.size(); ++i) {
    double& largest = magnitudes[i / shape[2]];
    largest = std::max(largest, std::isnan(values[i]) ? INFINITY : std::abs(values[i]));
  }
  const double scale = full_scale(magnitudes);
  Array picture = Array::empty(DType::float32, {shape[0], shape[1], 3});
  float* pixel = picture.mutable_values<float>().data();
  for (const double magnitude : magnitudes) pixel = std::ranges::copy(heat(magnitude / scale), pixel).out;
  return picture;
}

}  // namespace regraft::data
