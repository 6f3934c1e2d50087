#include "passes/idioms.h"

#include <algorithm>

#include "nn/resize.h"
#include "ops/all.h"
#include "ops/cases.h"
#include "ops/operands.h"
#include "passes/patterns.h"

namespace regraft {
namespace {

using namespace ops;

Dims without_last(Tensor x) { return {x->type().dims().begin(), x->type().dims().end() - 1}; }

Tensor find_dense_layer(const ir::Node& reshaping) {
  const ir::Node* product = reshaping.input(0)->produced_by(matmul_op);
  const ir::Node* rows = product ? product->input(0)->produced_by(reshape_op) : nullptr;
  if (!rows || product->output().rank() != 2 || product->params.as<Matmul>().transpose_a) return {};
  const Tensor x = rows->input(0);
  const Tensor y = reshaping.output();
  if (x.rank() < 3 || y.rank() != x.rank() || without_last(x) != without_last(y)) return {};
  if (x->type().dim(-1) != rows->output()->type().dim(1) || y->type().dim(-1) != product->output()->type().dim(1))
    return {};
  return emit(matmul_op, {x, product->input(1)}, product->params);
}

Tensor find_sequence_convolution(const ir::Node& node) {
  const Tensor x = node.input(0);
  const Tensor weights = node.input(1);
  const ir::Node* moved = x->produced_by(transpose_op);
  if (x.rank() != 4 || !moved || !moved->input(0)->produced_by(expand_dims_op)) return {};
  Convolution how = node.params.as<Convolution>();
  Window& window = how.window;
  if (x->type().dim(2) != 1 || weights->type().dim(2) != 1 || window.before[0] != 0 || window.after[0] != 0) return {};
  for (Shape* sizes : {&window.strides, &window.dilations, &window.before, &window.after}) sizes->erase(sizes->begin());
  return expand_dims(convolve(squeeze(x, {2}), squeeze(weights, {2}), how), {2});
}

Dim count_after(const Type& type, int axis) {
  Dim count = 1;
  while (++axis < type.rank()) count = count * type.dim(axis);
  return count;
}

/// Each pixel of `x` repeated along an axis.
Tensor upsampled(Tensor x, int64_t axis, int64_t factor) {
  Resize how{{axis}, Interpolation::nearest, Alignment::asymmetric, Rounding::down};
  std::vector<double> factors{static_cast<double>(factor)};
  std::vector<Operand> sizes{dim_of(x, axis) * factor};
  const ir::Node* earlier = x->produced_by(resize_op);
  if (earlier && earlier->inputs().size() == 3 && earlier->input(2)->known()) {
    how.axes = {axis - 1};
    const bool is_alike = earlier->params.as<Resize>() == how;
    how.axes = is_alike ? Axes{axis - 1, axis} : Axes{axis};
    if (is_alike) {
      factors.insert(factors.begin(), earlier->input(2)->known().to_doubles()[0]);
      sizes.insert(sizes.begin(), earlier->input(1));
      x = earlier->input(0);
    }
  }
  return resample(x, Sizes(sizes), how, constant(graph_of(x), Array(factors).cast(DType::float32)));
}

/// `tf.repeat` broadcasts along a new axis, and merges that with the one before.
Tensor find_upsampling(const ir::Node& reshaping) {
  const auto is_view = [](Tensor x) { return x->producer().def->kind == OpKind::view; };
  const Type& result = reshaping.output()->type();
  Tensor tiled = reshaping.input(0);
  while (is_view(tiled)) tiled = tiled->producer().input(0);
  if (result.rank() != 4 || result.dtype != DType::float32 || !tiled->produced_by(broadcast_to_op)) return {};
  Tensor x = tiled->producer().input(0);
  if (x.rank() != tiled.rank()) return {};
  const int repeated =
      static_cast<int>(std::ranges::mismatch(x->type().dims(), tiled->type().dims()).in1 - x->type().dims().begin());
  if (repeated == x.rank() || !tiled->type().dim(repeated).is_static()) return {};
  const int64_t factor = tiled->type().dim(repeated).size();
  Dims once = tiled->type().dims();
  once[repeated] = 1;
  if (once != x->type().dims()) return {};
  while (x.rank() != 4 && is_view(x)) x = x->producer().input(0);
  for (int axis = 1; x.rank() == 4 && factor > 1 && axis < 3; ++axis) {
    Dims wanted = x->type().dims();
    wanted[axis] = wanted[axis] * factor;
    if (wanted == result.dims() && count_after(result, axis) == count_after(tiled->type(), repeated))
      return upsampled(x, axis, factor);
  }
  return {};
}

/// `y`, which is [batch, pixels..., groups, channels of each], in the shape of the image that it is a norm of.
Tensor ungrouped_norm(Tensor y, const Type& image, int depth = 2) {
  const ir::Node& node = y->producer();
  const int channels = image.rank() - 1;
  if (depth > 0 && (node.is(add_op) || node.is(multiply_op)) && same_shape(node.input(0), y)) {
    const Tensor parameter = parameter_along(node.input(1), y, {channels, channels + 1});
    const Tensor norm = parameter ? ungrouped_norm(node.input(0), image, depth - 1) : Tensor();
    return norm ? emit(*node.def, {norm, reshape(parameter, {-1})}) : Tensor();
  }
  const ir::Node* grouping = node.is(standardize_op) ? node.input(0)->produced_by(reshape_op) : nullptr;
  if (!grouping || grouping->input(0).shape() != image.shape) return {};
  const auto& [axes, epsilon] = node.params.as<Standardize>();
  if (axes != all_but({0, channels}, y.rank())) return {};
  const Tensor x = moveaxis(grouping->input(0), -1, 1);
  const Tensor groups =
      reshape(x, {dim_of(x, 0), y->type().dim(-2).size(), y->type().dim(-1).size(), dims_between(x, 2, x.rank())});
  return moveaxis(reshape(standardize(groups, axis_range(2, y.rank()), epsilon), shape_of(x)), 1, -1);
}

Tensor find_group_norm(const ir::Node& reshaping) {
  const Tensor y = reshaping.input(0);
  const Type& image = reshaping.output()->type();
  if (image.rank() < 3 || y.rank() != image.rank() + 1 || !y->type().dim(-1).is_static() ||
      !y->type().dim(-2).is_static())
    return {};
  const bool keeps_pixels = std::equal(image.dims().begin(), image.dims().end() - 1, y->type().dims().begin());
  return keeps_pixels ? ungrouped_norm(y, image) : Tensor();
}

}  // namespace

Tensors shorten_idioms(const ir::Node& node) {
  if (!has_ranks(node)) return {};
  Tensor found = node.is(conv_op) ? find_sequence_convolution(node) : Tensor();
  for (const auto find : {find_dense_layer, find_upsampling, find_group_norm}) {
    if (!found && node.is(reshape_op)) found = find(node);
  }
  return found ? Tensors{found} : Tensors{};
}

}  // namespace regraft
