#include "io/image_input.h"

#include <algorithm>
#include <cmath>

#include "io/file.h"
#include "io/image.h"
#include "regraft/message.h"
#include "regraft/notes.h"
#include "regraft/ops.h"

namespace regraft::data {
namespace {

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
    return image_for(like, std::nullopt, bytes, chosen);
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
