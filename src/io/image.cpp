#include "io/image.h"

#include <libexif/exif-data.h>
#include <stb_image.h>
#include <stb_image_write.h>
#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include "base/limits.h"
#include "io/file.h"
#include "regraft/message.h"
#include "regraft/ops.h"

namespace regraft::data {
namespace {

/// How to read a picture's stored pixels so that it stands upright.
struct Orientation {
  /// Whether its stored rows are its columns.
  bool transposed = false;
  /// Whether to take the stored rows, and the pixels of each, from the last to the first.
  bool rows_reversed = false;
  bool columns_reversed = false;
};

// libexif knows nothing of PNG, and gives up on a JPEG at its first comment, so it is handed only its own part.
constexpr std::string_view kExifMark("Exif\0\0", 6);

const unsigned char* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

/// After the signature, each chunk is its size, its type, its data and a checksum.
std::string exif_in_png(std::string_view png) {
  for (size_t at = 8; at + 12 <= png.size();) {
    const size_t size = exif_get_long(unsigned_bytes(png) + at, EXIF_BYTE_ORDER_MOTOROLA);
    if (png.substr(at + 4, 4) == "eXIf") return std::string(kExifMark).append(png.substr(at + 8, size));
    at += 12 + size;
  }
  return {};
}

/// After the first marker, each segment is a marker, and a size that counts itself and the data.
std::string exif_in_jpeg(std::string_view jpeg) {
  for (size_t at = 2; at + 4 <= jpeg.size() && jpeg[at] == '\xff';) {
    const bool is_padding = jpeg[at + 1] == '\xff';
    const size_t size = exif_get_short(unsigned_bytes(jpeg) + at + 2, EXIF_BYTE_ORDER_MOTOROLA);
    const std::string_view data = jpeg.substr(at + 4, size - 2);
    if (jpeg[at + 1] == '\xe1' && data.starts_with(kExifMark)) return std::string(data);
    at += is_padding ? 1 : 2 + size;
  }
  return {};
}

/// By the EXIF tag of a PNG or JPEG file. As in viewers, a damaged tag counts as none.
Orientation orientation_of(std::string_view image) {
  const std::string exif = image.starts_with("\x89PNG") ? exif_in_png(image) : exif_in_jpeg(image);
  if (exif.empty()) return {};
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new_from_data(unsigned_bytes(exif), exif.size()),
                                                            exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < sizeof(ExifShort)) return {};
  const int tag = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return {.transposed = tag >= 5 && tag <= 8,
          .rows_reversed = tag == 3 || tag == 4 || tag == 6 || tag == 7,
          .columns_reversed = tag == 2 || tag == 3 || tag == 7 || tag == 8};
}

/// Frees the decoder's `pixels`, which are [height, width, channels].
template <class Level>
Array upright(Level* pixels, const Shape& stored, Orientation turn) {
  const std::unique_ptr<Level, void (*)(void*)> levels(pixels, stbi_image_free);
  if (!levels) fail(Error::Kind::file, "the image is damaged, or is a kind of PNG or JPEG that is not supported");
  const int64_t channels = stored[2];
  const Level* corner = levels.get();
  int64_t down = stored[1] * channels;
  int64_t across = channels;
  if (turn.rows_reversed) corner += (stored[0] - 1) * std::exchange(down, -down);
  if (turn.columns_reversed) corner += (stored[1] - 1) * std::exchange(across, -across);
  if (turn.transposed) std::swap(down, across);

  std::vector<float> shares(std::numeric_limits<Level>::max() + 1);
  for (size_t i = 0; i < shares.size(); ++i) shares[i] = static_cast<float>(i) / std::numeric_limits<Level>::max();
  const Shape shape = turn.transposed ? Shape{stored[1], stored[0], channels} : stored;
  Array image = Array::empty(DType::float32, shape);
  float* next = image.mutable_values<float>().data();
  for (int64_t y = 0; y < shape[0]; ++y) {
    for (int64_t x = 0; x < shape[1]; ++x) {
      const Level* pixel = corner + y * down + x * across;
      next = std::transform(pixel, pixel + channels, next, [&](Level level) { return shares[level]; });
    }
  }
  return image;
}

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

/// `saliency_map` of [height, width, channels].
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

/// Any array as one [height, width, channels] image.
Array as_image(const Array& array, Layout layout) {
  const Shape& shape = array.shape();
  if (array.size() == 0) fail("cannot draw {}, which has no elements", array);
  if (array.rank() >= 3) {
    const std::optional<Layout> found = layout_of(Dims(shape.begin(), shape.end()), layout);
    const auto size = shape.end();
    if (found == Layout::channels_last) return array.reshaped({array.size() / size[-2] / size[-1], size[-2], size[-1]});
    if (found == Layout::channels_first) {
      Graph graph;
      return graph.run(ops::reshape(ops::moveaxis(graph.constant(array), -3, -1), {-1, size[-1], size[-3]}));
    }
    if (array.rank() > 3) fail("cannot tell which axis of {} holds the channels; say so with --layout", array);
  }
  int64_t width = shape.empty() ? 1 : shape.back();
  // One row of a square number of values is most likely a flattened image.
  const int64_t side = std::llround(std::sqrt(width));
  if (width == array.size() && side * side == width) width = side;
  return array.reshaped({array.size() / width, width, 1});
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
  const Orientation turn = orientation_of(bytes);
  const auto decode = [&](auto load) {
    auto* pixels = load(data, size, &width, &height, &stored_channels, channels);
    return upright(pixels, {height, width, channels > 0 ? channels : stored_channels}, turn);
  };
  return stbi_is_16_bit_from_memory(data, size) ? decode(stbi_load_16_from_memory) : decode(stbi_load_from_memory);
}

std::optional<Layout> layout_of(const Dims& dims, Layout chosen) {
  if (chosen != Layout::detect) return chosen;
  const bool first = is_channel_count(dims.end()[-3]);
  if (first == is_channel_count(dims.back())) return std::nullopt;
  return first ? Layout::channels_first : Layout::channels_last;
}

void write_image(const std::string& path, const Array& image, const std::function<void()>& first) {
  const Shape& shape = image.shape();
  const bool is_grey = image.rank() == 2;
  if (!(is_grey || (image.rank() == 3 && shape[2] <= 4)) || !(is_float(image.dtype()) || image.dtype() == DType::uint8))
    fail("an image is [height, width, 1 to 4 channels] of floats or of uint8, but this is {}", image);
  if (extension_of(path) != ".png") fail("images are written as PNG, so {} must end in .png", path);
  replace_file(path, [&](FileWriter& file) {
    file.write(encode_png(is_grey ? image.reshaped({shape[0], shape[1], 1}) : image));
    if (first) first();
  });
}

Array saliency_map(const Array& gradient, Layout layout) { return heat_map(as_image(gradient, layout)); }

}  // namespace regraft::data
