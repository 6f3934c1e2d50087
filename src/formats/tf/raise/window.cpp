#include "formats/tf/raise/window.h"

#include <algorithm>

namespace regraft::tf {

using namespace ops;

namespace {

/// Whether the window pads exactly as TensorFlow's SAME does.
bool pads_as_same(const Window& window, const Dims& input, const Dims& kernel) {
  if (window.padding == Padding::same_upper) return true;
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const Dim& size = input[axis + 2];
    if (!kernel[axis].is_static() || (window.strides[axis] > 1 && !size.is_static())) return false;
    // Without a stride, the padding is the same for any size.
    const Shape sizes{size.is_static() ? size.size() : 1};
    Window one{
        {window.strides[axis]}, {window.dilations[axis]}, {window.before[axis]}, {window.after[axis]}, window.padding};
    const Window given = one.resolved(sizes, {kernel[axis].size()});
    one.padding = Padding::same_upper;
    if (given != one.resolved(sizes, {kernel[axis].size()})) return false;
  }
  return true;
}

/// Whether `ceil_mode` may add a window.
bool may_hang_over(const Window& window, const Dims& input, const Dims& kernel) {
  Window floored = window;
  floored.ceil_mode = false;
  return window.ceil_mode && window.output_dims({}, input, kernel) != floored.output_dims({}, input, kernel);
}

}  // namespace

Tensor to_image(Tensor x) { return x.rank() == 3 ? expand_dims(moveaxis(x, 1, -1), {1}) : moveaxis(x, 1, -1); }
Tensor from_image(Tensor image, int rank) { return moveaxis(rank == 3 ? squeeze(image, {1}) : image, -1, 1); }

Type image_type(const Type& type) {
  Dims dims = type.dims();
  std::rotate(dims.begin() + 1, dims.begin() + 2, dims.end());
  if (dims.size() == 3) dims.insert(dims.begin() + 1, 1);
  return {type.dtype, dims};
}

Tensor image_shape(Tensor shape) {
  const int64_t rank = shape->type().dim(0).size();
  const Array height(Shape(rank == 3 ? 1 : 0, 1));
  return narrow(to_vector(graph_of(shape), {take(shape, 0), height, slice(shape, {2}, {rank}, {0}), take(shape, 1)}));
}

Shape image_list(Shape spatial, int64_t neutral) {
  spatial.insert(spatial.begin(), spatial.size() == 1 ? 2 : 1, neutral);
  spatial.push_back(neutral);
  return spatial;
}

std::optional<Attributes> window_attributes(const Window& window, const Dims& input, const Dims& kernel,
                                            bool may_be_explicit) {
  if (may_hang_over(window, input, kernel)) return std::nullopt;
  const auto padded = [&](const char* how) {
    return Attributes{{"strides", image_list(window.strides)}, {"padding", std::string(how)}};
  };
  const bool is_given = window.padding == Padding::given;
  if (is_given && are_all(window.before, 0) && are_all(window.after, 0)) return padded("VALID");
  if (pads_as_same(window, input, kernel)) return padded("SAME");
  if (!is_given || !may_be_explicit || kernel.size() > 2) return std::nullopt;

  const Shape before = image_list(window.before, 0);
  const Shape after = image_list(window.after, 0);
  Shape pairs;
  for (size_t axis = 0; axis < before.size(); ++axis) pairs.insert(pairs.end(), {before[axis], after[axis]});
  Attributes attrs = padded("EXPLICIT");
  attrs.emplace("explicit_paddings", pairs);
  return attrs;
}

Tensor padded_exactly(const Window& window, Tensor x, Tensor kernel, const Operand& value) {
  const Geometry geometry(window, spatial_size(x), kernel);
  return pad_spatial(x, geometry.before, geometry.after + geometry.overhang(), value);
}

Window unpadded(const Window& window) { return {window.strides, window.dilations}; }

bool are_all(const Shape& list, int64_t value) { return std::ranges::count(list, value) == std::ssize(list); }

}  // namespace regraft::tf
