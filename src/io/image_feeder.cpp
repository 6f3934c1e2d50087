#include "io/image_feeder.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "io/file.h"
#include "io/image.h"
#include "regraft/message.h"
#include "regraft/ops.h"
#include "regraft/text.h"

namespace regraft::data {
namespace {

int64_t fixed_or(const Dim& dim, int64_t otherwise) { return dim.is_static() ? dim.size() : otherwise; }

/// Rounded down as in torchvision, but for a product that is whole and only computed as a little less.
int64_t scaled(int64_t length, double factor) {
  return std::max<int64_t>(static_cast<int64_t>(static_cast<double>(length) * factor + 1e-6), 1);
}

/// The smallest size in the proportions of a picture that is at least `least`.
Shape covering(const Shape& least, int64_t height, int64_t width) {
  if (element_count({least[0], width}) >= element_count({least[1], height}))
    return {least[0], least[0] * width / height};
  return {least[1] * height / width, least[1]};
}

Shape within_edges(int64_t shortest, int64_t longest, int64_t height, int64_t width) {
  Shape size = covering({shortest, shortest}, height, width);
  if (longest == 0 || std::ranges::max(size) <= longest) return size;
  const int64_t long_side = std::max(height, width);
  const int64_t other = std::max<int64_t>((longest * std::min(height, width) + long_side / 2) / long_side, 1);
  return height > width ? Shape{longest, other} : Shape{other, longest};
}

/// As Pillow, which filters the rows and then the columns, and keeps the levels in range after each.
Tensor resize_picture(Tensor x, const Shape& size, ops::Interpolation method) {
  using enum ops::Interpolation;
  if (method != cubic) return ops::resize(x, size, {method, ops::Axes{0, 1}, false, method == linear});
  for (const int64_t axis : {1, 0})
    x = ops::clip(ops::resize(x, Shape{size[axis]}, {method, ops::Axes{axis}, false, true}), 0, 1);
  return x;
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
    fail("the pixel values do not fit {}; choose their range with --scale and --mean{}", input,
         input.dtype() == DType::int8 ? " (most int8 models take --mean 128)" : "");
  }
  return converted;
}

}  // namespace

ImageFeeder::ImageFeeder(Tensor input, Preprocessing steps)
    : input_(input), steps_(std::move(steps)), dims_(input.shape().value_or(Dims(4, Dim::unknown()))) {
  if (dims_.size() < 2 || dims_.size() > 4) fail("an image cannot feed {}: expected an input of rank 2 to 4", input);
  // [batch, pixels]
  if (dims_.size() == 2 && (dims_[0] == 1 || !dims_[0].is_static()) && dims_[1].is_static()) return;
  std::optional<Layout> layout = dims_.size() > 2 ? layout_of(dims_, steps_.layout) : std::nullopt;
  if (!layout && dims_.size() == 4) layout = steps_.default_layout;
  const auto size = dims_.end();
  if (layout == Layout::channels_first) {
    std::tie(channels_, height_, width_) = std::tie(size[-3], size[-2], size[-1]);
  } else if (layout == Layout::channels_last) {
    std::tie(height_, width_, channels_) = std::tie(size[-3], size[-2], size[-1]);
    is_channels_first_ = false;
  } else if (dims_.size() == 2 || (dims_.size() == 3 && !dims_[0].is_static() && dims_[2].is_static())) {
    // [height, width] or [batch, height, width]
    std::tie(height_, width_) = std::tie(size[-2], size[-1]);
  } else {
    fail("cannot tell which axis of {} holds 1, 3 or 4 channels; say so with --layout", input);
  }
  if (channels_.is_static() && !is_channel_count(channels_))
    fail("an image cannot feed {}: expected 1, 3 or 4 channels, not {}", input, channels_);
}

int ImageFeeder::channels() const { return static_cast<int>(fixed_or(channels_, steps_.default_channels)); }

std::pair<Shape, Shape> ImageFeeder::sizes_for(int64_t height, int64_t width) const {
  const Shape& given = steps_.size;
  const double fraction = steps_.crop_fraction.value_or(1);
  const Shape whole = steps_.shortest_edge > 0 ? within_edges(steps_.shortest_edge, steps_.longest_edge, height, width)
                                               : Shape{height, width};
  const Shape natural = {scaled(whole[0], fraction), scaled(whole[1], fraction)};
  const Shape& open = !given.empty() ? given : !steps_.default_size.empty() ? steps_.default_size : natural;
  const Shape fed = {fixed_or(height_, open.front()), fixed_or(width_, open.back())};
  if (fed[0] < 1 || fed[1] < 1 || (!given.empty() && fed != Shape{given.front(), given.back()}))
    fail("cannot resize it to {} for {}", given.empty() ? fed : given, input_);
  if (steps_.crop == Crop::none) return {fed, fed};
  if (&open == &natural && fed == natural) return {whole, fed};
  const Shape least = {scaled(fed[0], 1 / fraction), scaled(fed[1], 1 / fraction)};
  return {steps_.stretches ? least : covering(least, height, width), fed};
}

Array ImageFeeder::frame(const Array& picture, std::optional<uint64_t> seed,
                         const std::optional<std::string>& path) const {
  const Shape& stored = picture.shape();
  const auto [resized, fed] = sizes_for(stored[0], stored[1]);
  Graph graph;
  const Tensor pixels = graph.input("pixels", {stored[0], stored[1], stored[2]});
  Tensor x = pixels;
  if (resized != Shape{stored[0], stored[1]}) {
    if (path) {
      print_note(text("resized {} from {}x{} to {}x{} pixels{}", *path, stored[1], stored[0], resized[1], resized[0],
                      fed == resized ? "" : text(", and took the middle {}x{}", fed[1], fed[0])));
    }
    x = resize_picture(x, resized, steps_.interpolation.value_or(ops::Interpolation::linear));
  }
  // The standard fixes this generator's results, but not those of its distributions.
  std::mt19937_64 draw(seed.value_or(0));
  std::vector<ops::Subscript> part;
  for (const size_t axis : {0, 1}) {
    const int64_t margin = resized[axis] - fed[axis];
    int64_t start = margin / 2 + (!steps_.rounds_down && margin % 4 == 3 ? 1 : 0);
    if (seed && steps_.crop == Crop::random) start = static_cast<int64_t>(draw() % (margin + 1));
    part.emplace_back(ops::Slice{start, start + fed[axis]});
  }
  if (fed != resized) x = ops::index(x, part);
  if (seed && steps_.flip && draw() % 2 == 1) x = ops::flip(x, {1});
  return x == pixels ? picture : graph.run(x, {{pixels, picture}});
}

Array ImageFeeder::feed(const Array& framed) const {
  const int64_t height = framed.shape()[0];
  const int64_t width = framed.shape()[1];
  const int64_t channels = framed.shape()[2];
  Graph graph;
  const Tensor pixels = graph.input("pixels", {height, width, channels});
  Tensor x = pixels;
  if (steps_.bgr && channels >= 3) x = ops::take(x, Array(channels == 3 ? Shape{2, 1, 0} : Shape{2, 1, 0, 3}), 2);

  const DType dtype = input_.dtype();
  const bool whole = is_integer(dtype) || dtype == DType::boolean;
  const double full_scale = dtype == DType::uint16 ? UINT16_MAX : is_integer(dtype) ? UINT8_MAX : 1;
  x = x * steps_.scale.value_or(full_scale) - per_channel("--mean", steps_.mean, channels);
  x = x / per_channel("--std", steps_.std, channels);
  if (whole) x = ops::round(x);
  if (is_channels_first_) x = ops::transpose(x, {2, 0, 1});
  const Array result = graph.run(x, {{pixels, framed}});

  Shape shape = result.shape();
  if (dims_.size() == 4) shape.insert(shape.begin(), 1);
  if (dims_.size() == 2) shape = dims_[1] == height * width ? Shape{1, height * width} : Shape{height, width};
  if (dims_.size() == 2 && dims_[1].is_static() && !width_.is_static() && shape[0] != 1) {
    fail("{} takes a row of {} pixels, got an image of {}x{}", input_, dims_[1], width, height);
  }
  return (whole ? to_whole_levels(result, input_) : result).reshaped(shape);
}

Array read_image(const std::string& path, Tensor like, const ImageOptions& options) {
  Graph graph;
  Preprocessing steps = preprocessing_for(options);
  if (!like && steps.layout == Layout::detect) steps.layout = Layout::channels_last;
  if (!like) like = graph.input("image", Dims(3, Dim::unknown()));
  return decode_file(path, [&](std::string_view bytes) {
    if (!is_image(bytes)) fail(Error::Kind::file, "expected a PNG or JPEG image");
    const ImageFeeder feeder(like, steps);
    const Array image = feeder.feed(feeder.frame(decode_image(bytes, feeder.channels())));
    return is_float(like.dtype()) ? image.cast(like.dtype()) : image;
  });
}

}  // namespace regraft::data
