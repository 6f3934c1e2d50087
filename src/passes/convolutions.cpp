#include "passes/convolutions.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "array/grid.h"
#include "ops/all.h"
#include "ops/chain_rule.h"
#include "ops/operands.h"
#include "passes/patterns.h"
#include "passes/precision.h"

namespace regraft {
namespace {

using namespace ops;

/// A tensor as the transposition of another, which is itself if none made it.
struct Transposed {
  explicit Transposed(Tensor x) : source(x), order(axis_range(0, x.rank())) {
    if (const ir::Node* node = x->produced_by(transpose_op)) {
      source = node->input(0);
      order = node->params.as<OnAxes>().axes;
    }
  }

  Tensor source;
  Axes order;
};

bool has_one_reader(Tensor x) { return x->users().size() == 1; }

/// `convolution` with `sign` times the margins of `padding` added to its own. Axis i of its images is `axes[i]` there,
/// or one past the last if it was added since.
std::optional<Convolution> with_padding(const ir::Node& convolution, Tensor images, Tensor weights,
                                        const ir::Node& padding, const Axes& axes, int sign) {
  if (!padding.input(1)->known() || !padding.input(2)->known() || number_in(padding.input(3)) != 0) return {};
  const auto spatial = [](Tensor x) {
    const Shape shape = x->type().static_shape();
    return Shape(shape.begin() + 2, shape.end());
  };
  Convolution how = convolution.params.as<Convolution>();
  if (!weights->type().is_static() || (!images->type().is_static() && how.window.padding != Padding::given)) return {};
  if (images->type().is_static()) how.window = how.window.resolved(spatial(images), spatial(weights));
  for (const int side : {1, 2}) {
    Shape margins = padding.input(side)->known().to_integers();
    margins.push_back(0);
    if (margins[axes[0]] != 0 || margins[axes[1]] != 0) return {};
    Shape& own = side == 1 ? how.window.before : how.window.after;
    for (size_t axis = 0; axis < own.size(); ++axis) {
      const int64_t margin = sign * margins[axes[axis + 2]];
      own[axis] += margin;
      // Tuned kernels expect every window to meet the image.
      if (margin < 0 || own[axis] > (spatial(weights)[axis] - 1) * how.window.dilations[axis]) return {};
    }
  }
  return how;
}

Tensors fold_padding(const ir::Node& node) {
  const Transposed images(node.input(0));
  // TensorFlow convolves a sequence as an image of one row.
  const ir::Node* expansion = images.source->produced_by(expand_dims_op);
  const ir::Node* padding = (expansion ? expansion->input(0) : images.source)->produced_by(pad_op);
  if (!padding) return {};
  const Axes added = expansion ? expansion->params.as<OnAxes>().axes : Axes{};
  const Axes padded = all_but(added, images.source.rank());
  Axes axes;
  for (const int64_t axis : images.order) axes.push_back(std::ranges::find(padded, axis) - padded.begin());
  const Tensor weights = node.is(conv_op) ? node.input(1) : node.output();
  const std::optional<Convolution> how = with_padding(node, node.input(0), weights, *padding, axes, 1);
  if (!how) return {};
  Tensors inputs = node.inputs();
  inputs[0] = transpose(expansion ? expand_dims(padding->input(0), added) : padding->input(0), images.order);
  return {copy_precision(node, emit(*node.def, inputs, *how))};
}

Tensors fold_cropping(const ir::Node& cropping) {
  const Transposed whole(cropping.input(0));
  const ir::Node* node = whole.source->produced_by(conv_input_grad_op);
  if (!node || !has_one_reader(whole.source) || !has_one_reader(cropping.input(0))) return {};
  if (!whole.source->type().is_static()) return {};
  const Axes axes = inverse_permutation(whole.order);
  const std::optional<Convolution> how = with_padding(*node, whole.source, node->input(1), cropping, axes, -1);
  if (!how) return {};
  Shape shape;
  for (const int64_t axis : axes) shape.push_back(cropping.output()->type().dim(axis).size());
  return {transpose(copy_precision(*node, conv_input_grad(node->input(0), node->input(1), shape, *how)), whole.order)};
}

/// Whether a few ops make it from constants and variables, so that it is prepared ahead of the run.
bool is_stored(Tensor x, int depth = 8) {
  const ir::Node& node = x->producer();
  if (node.is(constant_op) || node.is(variable_op)) return true;
  return depth > 0 && node.def->kind != OpKind::structural && node.inputs().size() <= 2 &&
         std::ranges::all_of(node.inputs(), [&](Tensor input) { return is_stored(input, depth - 1); });
}

/// Whether stored weights may be on a coarse grid, as those of an edge filter or a binary network are. Their sums can
/// be exact, with zeros and ties that a scale inside them would round away.
bool may_be_coarse(Tensor weights) {
  const ir::Node& node = weights->producer();
  if (node.is(sign_op) || node.is(round_op) || node.is(floor_op) || node.is(ceil_op)) return true;
  const Array stored = node.cell ? node.cell->read() : weights->known();
  if (!stored) {
    return std::ranges::any_of(node.inputs(), [&](Tensor input) {
      return input->type().element_count() == weights->type().element_count() && may_be_coarse(input);
    });
  }
  const Array numbers = stored.cast(DType::float32);
  CoarseGrid grid;
  return std::ranges::all_of(numbers.values<float>(), [&](float number) { return grid.admit(number); });
}

/// The weights with each output channel scaled, if `scale` has a number for each channel of `images`, along `axis`.
Tensor scaled_weights(Tensor weights, Tensor scale, Tensor images, int64_t axis) {
  const int64_t from_end = axis - images.rank();
  if (scale.rank() > images.rank() || scale.rank() < -from_end || !is_vector(scale) || !weights->type().is_static())
    return {};
  Shape column(weights.rank(), 1);
  column[0] = weights->type().dim(0).size();
  if (scale->type().dim(from_end) != column[0] || scale->type().element_count() != column[0]) return {};
  return is_stored(scale) && is_stored(weights) && !may_be_coarse(weights) ? weights * reshape(scale, column)
                                                                           : Tensor();
}

/// The convolution that makes `images`, or null. Nothing else may read what lies between.
const ir::Node* convolution_behind(Tensor images) {
  const Tensor source = Transposed(images).source;
  return has_one_reader(images) && has_one_reader(source) ? source->produced_by(conv_op) : nullptr;
}

/// The result of a convolution, with the stored vector that is added to it, if there is one.
struct Biased {
  explicit Biased(Tensor x) : images(x) {
    const ir::Node* sum = has_one_reader(x) ? x->produced_by(add_op) : nullptr;
    for (int side = 0; sum && side < 2; ++side) {
      const Tensor other = sum->input(1 - side);
      if (!convolution_behind(sum->input(side)) || !same_shape(sum->input(side), x) || !is_vector(other) ||
          !is_stored(other))
        continue;
      images = sum->input(side);
      bias = other;
    }
  }

  Tensor images;
  Tensor bias = {};
};

Tensors fold_output_scale(const ir::Node& product) {
  for (const int side : {0, 1}) {
    const auto [images, bias] = Biased(product.input(side));
    const ir::Node* node = convolution_behind(images);
    if (!node) continue;
    const Axes order = Transposed(images).order;
    const Tensor scale = product.input(1 - side);
    const Tensor weights = scaled_weights(node->input(1), scale, images, inverse_permutation(order)[1]);
    if (!weights) continue;
    const Tensor scaled =
        transpose(copy_precision(*node, emit(conv_op, {node->input(0), weights}, node->params)), order);
    return {bias ? scaled + bias * scale : scaled};
  }
  return {};
}

Tensors fold_second_bias(const ir::Node& sum) {
  for (const int side : {0, 1}) {
    const auto [images, bias] = Biased(sum.input(side));
    const Tensor other = sum.input(1 - side);
    if (!bias || !same_shape(bias, other) || !is_stored(other)) continue;
    const Tensor weights = convolution_behind(images)->input(1);
    if (is_stored(weights) && !may_be_coarse(weights)) return {images + (bias + other)};
  }
  return {};
}

/// The parts of images that are joined along their channels for this reader alone, as it would see each. Or none.
Tensors joined_channels(Tensor images) {
  const Transposed whole(images);
  const ir::Node* joining = whole.source->produced_by(concatenate_op);
  if (!joining || joining->params.as<OnAxis>().axis != whole.order[1] || !has_one_reader(images) ||
      !has_one_reader(whole.source) || !all_static(joining->inputs()))
    return {};
  Tensors parts;
  for (const Tensor part : joining->inputs()) parts.push_back(transpose(part, whole.order));
  return parts;
}

/// A layer that narrows joined channels reads each part where it lies, which moves less than joining them.
Tensors convolve_parts(const ir::Node& node) {
  const Tensor weights = node.input(1);
  const ir::Node* joining = Transposed(node.input(0)).source->produced_by(concatenate_op);
  if (!joining || node.params.as<Convolution>().groups > 1 || !weights->type().is_static() || !is_stored(weights))
    return {};
  const Shape shape = weights->type().static_shape();
  if (element_count(shape) != shape[0] * shape[1] || 2 * std::ssize(joining->inputs()) * shape[0] > shape[1]) return {};
  Tensor total;
  int64_t first = 0;
  for (const Tensor part : joined_channels(node.input(0))) {
    const int64_t end = first + part->type().dim(1).size();
    const Tensor own = slice(weights, Shape{std::exchange(first, end)}, Shape{end}, {1});
    const Tensor term = copy_precision(node, emit(conv_op, {part, own}, node.params));
    total = total ? term + total : term;
  }
  return total ? Tensors{total} : Tensors{};
}

/// Less is left to join afterwards.
Tensors pool_parts(const ir::Node& node) {
  Tensors parts = joined_channels(node.input(0));
  for (Tensor& part : parts) part = emit(*node.def, {part}, node.params);
  return parts.empty() ? Tensors{} : Tensors{emit(concatenate_op, parts, OnAxis{1})};
}

Tensors fold_gradient_scale(const ir::Node& node) {
  const Transposed gradient(node.input(0));
  const ir::Node* product = gradient.source->produced_by(multiply_op);
  if (!product) product = gradient.source->produced_by(strong_multiply_op);
  if (!product || !has_one_reader(node.input(0)) || !has_one_reader(gradient.source)) return {};
  for (const int side : {0, 1}) {
    const Tensor images = product->input(side);
    if (!same_shape(images, product->output())) continue;
    if (const Tensor weights = scaled_weights(node.input(1), product->input(1 - side), images, gradient.order[1]))
      return {copy_precision(
          node, emit(conv_input_grad_op, {transpose(images, gradient.order), weights, node.input(2)}, node.params))};
  }
  return {};
}

/// Where each tap of each frame lands among the result's pixels. Those that are cropped land one past the last.
Shape overlap_places(const Shape& frames, const Shape& kernel, const Shape& pixels, const Window& window) {
  Shape places;
  for (int64_t pair = 0; pair < element_count(frames) * element_count(kernel); ++pair) {
    int64_t frame = pair / element_count(kernel);
    int64_t tap = pair % element_count(kernel);
    int64_t place = 0;
    bool is_inside = true;
    for (int64_t axis = std::ssize(pixels), pitch = 1; axis-- > 0; pitch *= pixels[axis]) {
      const int64_t at = frame % frames[axis] * window.strides[axis] + tap % kernel[axis] * window.dilations[axis] -
                         window.before[axis];
      is_inside &= at >= 0 && at < pixels[axis];
      place += at * pitch;
      frame /= frames[axis];
      tap /= kernel[axis];
    }
    places.push_back(is_inside ? place : element_count(pixels));
  }
  return places;
}

/// Over a few frames, a transposed convolution would mostly multiply padding. It is a matmul and an overlap-add
/// instead.
Tensors overlap_add(const ir::Node& node) {
  constexpr int64_t kLeastWaste = 4;
  constexpr int64_t kMostPlaces = 1 << 18;
  const auto& [given, groups] = node.params.as<Convolution>();
  if (groups > 1 || !all_static(node.inputs()) || !all_static(node.outputs())) return {};
  const auto spatial = [](Tensor x) {
    const Shape shape = x->type().static_shape();
    return Shape(shape.begin() + 2, shape.end());
  };
  const Tensor x = node.input(0);
  const Tensor weights = node.input(1);
  const Shape pixels = spatial(node.output());
  const int64_t frames = element_count(spatial(x));
  const int64_t taps = element_count(spatial(weights));
  const Window window = given.resolved(pixels, spatial(weights));
  if (x->type().element_count() == 0 || weights->type().element_count() == 0 || frames * taps > kMostPlaces ||
      element_count(pixels) / kLeastWaste / frames < element_count(window.strides))
    return {};

  const Shape shape = node.output()->type().static_shape();
  const Tensor product =
      matrix_product(transpose(merge_axes(x, 2, x.rank()), {0, 2, 1}), merge_axes(weights, 1, x.rank()), {});
  const Tensor parts = transpose(reshape(product, Shape{shape[0], frames, shape[1], taps}), {0, 2, 1, 3});
  const Tensor sums = put(full(graph_of(x), Shape{shape[0], shape[1], element_count(pixels) + 1}, 0, x.dtype()),
                          Array(overlap_places(spatial(x), spatial(weights), pixels, window)), merge_axes(parts, 2, 4),
                          2, Combine::add);
  return {reshape(slice(sums, Shape{0}, Shape{-1}, {2}), shape)};
}

}  // namespace

Tensors absorb_padding(const ir::Node& node) { return node.is(conv_op) ? fold_padding(node) : Tensors{}; }

Tensors absorb_into_convolution(const ir::Node& node) {
  if (node.is(conv_op)) {
    const Tensors padded = fold_padding(node);
    return padded.empty() ? convolve_parts(node) : padded;
  }
  if (node.is(conv_weights_grad_op)) return fold_padding(node);
  if (node.is(max_pool_op) || node.is(avg_pool_op)) return pool_parts(node);
  if (node.is(add_op)) return fold_second_bias(node);
  if (node.is(conv_input_grad_op)) {
    const Tensors sums = overlap_add(node);
    return sums.empty() ? fold_gradient_scale(node) : sums;
  }
  if (node.is(multiply_op)) return fold_output_scale(node);
  return node.is(pad_op) ? fold_cropping(node) : Tensors{};
}

}  // namespace regraft
