#include "io/image.h"

#include <libexif/exif-data.h>
#include <stb_image.h>
#include <stb_image_write.h>
#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <memory>
#include <string>
#include <string_view>
#include "base/limits.h"
#include "io/file.h"
#include "regraft/message.h"
#include "regraft/ops.h"
#include "regraft/text.h"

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

/// Upright, as float32 [height, width, channels] in [0, 1]. `channels` is 0 for what the file has.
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

bool is_channel_count(const Dim& size) { return size == 1 || size == 3 || size == 4; }

/// Where the channels of a shape of rank 3 or more are, if only one end of its last three sizes can be them.
std::optional<Layout> layout_of(const Dims& dims, Layout chosen) {
  if (chosen != Layout::detect) return chosen;
  const bool first = is_channel_count(dims.end()[-3]);
  if (first == is_channel_count(dims.back())) return std::nullopt;
  return first ? Layout::channels_first : Layout::channels_last;
}

/// The image that an input wants. Any size may be open.
struct ImageShape {
  Dim height;
  Dim width;
  Dim channels = 1;
  bool channels_first = true;
};

ImageShape wanted_by(Tensor input, const Dims& dims, Layout chosen) {
  if (dims.size() < 2 || dims.size() > 4) fail("an image cannot feed {}: expected an input of rank 2 to 4", input);
  // [batch, pixels]
  if (dims.size() == 2 && (dims[0] == 1 || !dims[0].is_static()) && dims[1].is_static()) {
    return {Dim::unknown(), Dim::unknown()};
  }
  const std::optional<Layout> layout = dims.size() > 2 ? layout_of(dims, chosen) : std::nullopt;
  const auto size = dims.end();
  if (layout == Layout::channels_first) return {size[-2], size[-1], size[-3], true};
  if (layout == Layout::channels_last) return {size[-3], size[-2], size[-1], false};
  // [height, width] or [batch, height, width]
  if (dims.size() == 2 || (dims.size() == 3 && !dims[0].is_static() && dims[2].is_static())) {
    return {size[-2], size[-1]};
  }
  fail("cannot tell which axis of {} holds 1, 3 or 4 channels; say so with --layout", input);
}

/// An option's values, as a vector that broadcasts over the channels.
Array per_channel(std::string_view option, const std::vector<double>& values, int64_t channels) {
  if (values.size() != 1 && std::ssize(values) != channels) {
    throw UsageError(
        text("{}: expected one value, or one for each of {} channels, got {}", option, channels, values.size()));
  }
  return Array(values);
}

Array to_whole_levels(const Array& levels, Tensor input) {
  Array converted = levels.cast(input.dtype());
  if (converted.to_doubles() != levels.to_doubles()) {
    fail("the pixel values do not fit {}; choose their range with --scale and --mean", input);
  }
  return converted;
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

Array image_for(Tensor input, const std::optional<std::string>& path, std::string_view bytes,
                const ImageOptions& options) {
  if (!std::ranges::all_of(options.std, [](double x) { return x > 0; })) throw UsageError("--std must be above 0");
  const Dims dims = input.shape().value_or(Dims(4, Dim::unknown()));
  const ImageShape wanted = wanted_by(input, dims, options.layout);
  if (wanted.channels.is_static() && !is_channel_count(wanted.channels)) {
    fail("an image cannot feed {}: expected 1, 3 or 4 channels, not {}", input, wanted.channels);
  }
  const auto fixed_or = [](const Dim& dim, int64_t otherwise) { return dim.is_static() ? dim.size() : otherwise; };
  const Array image = decode_image(bytes, static_cast<int>(fixed_or(wanted.channels, 0)));
  const Shape& stored = image.shape();
  const Shape& size = options.size;
  if (size.size() > 2) fail("size must be a height and a width, got {}", size);
  const int64_t height = fixed_or(wanted.height, size.empty() ? stored[0] : size.front());
  const int64_t width = fixed_or(wanted.width, size.empty() ? stored[1] : size.back());
  if (height < 1 || width < 1 || (!size.empty() && (height != size.front() || width != size.back())))
    fail("cannot resize it to {} for {}", size.empty() ? Shape{height, width} : size, input);
  const int64_t channels = stored[2];

  Graph graph;
  const Tensor pixels = graph.input("pixels", {stored[0], stored[1], channels});
  Tensor x = pixels;
  if (height != stored[0] || width != stored[1]) {
    if (path) print_note(text("resized {} from {}x{} to {}x{} pixels", *path, stored[1], stored[0], width, height));
    x = ops::resize(x, {height, width}, {.axes = ops::Axes{0, 1}, .antialias = true});
  }
  if (options.bgr && channels >= 3) x = ops::take(x, Array(channels == 3 ? Shape{2, 1, 0} : Shape{2, 1, 0, 3}), 2);

  const bool whole = is_integer(input.dtype()) || input.dtype() == DType::boolean;
  const double full_scale = input.dtype() == DType::uint16 ? UINT16_MAX : is_integer(input.dtype()) ? UINT8_MAX : 1;
  x = x * options.scale.value_or(full_scale) - per_channel("--mean", options.mean, channels);
  x = x / per_channel("--std", options.std, channels);
  if (whole) x = ops::round(x);
  if (wanted.channels_first) x = ops::transpose(x, {2, 0, 1});
  const Array result = graph.run(x, {{pixels, image}});

  Shape shape = result.shape();
  if (dims.size() == 4) shape.insert(shape.begin(), 1);
  if (dims.size() == 2) shape = dims[1] == height * width ? Shape{1, height * width} : Shape{height, width};
  if (dims.size() == 2 && dims[1].is_static() && !wanted.width.is_static() && shape[0] != 1) {
    fail("{} takes a row of {} pixels, got an image of {}x{}", input, dims[1], width, height);
  }
  return (whole ? to_whole_levels(result, input) : result).reshaped(shape);
}

Array read_image(const std::string& path, Tensor like, const ImageOptions& options) {
  Graph graph;
  ImageOptions chosen = options;
  if (!like && chosen.layout == Layout::detect) chosen.layout = Layout::channels_last;
  if (!like) like = graph.input("image", Dims(3, Dim::unknown()));
  return decode_file(path, [&](std::string_view bytes) {
    if (!is_image(bytes)) fail(Error::Kind::file, "expected a PNG or JPEG image");
    const Array image = image_for(like, std::nullopt, bytes, chosen);
    return is_float(like.dtype()) ? image.cast(like.dtype()) : image;
  });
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
