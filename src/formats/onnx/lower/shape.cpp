// Ops that rearrange, cut, join or pad.
#include <algorithm>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor required(Tensor list, std::string_view name) {
  if (!list) fail("{} must be given", quote(name));
  return list;
}

/// One element of a list, which may also be a scalar.
Tensor element(Tensor list, size_t i) { return list.rank() == 0 ? list : take(list, i); }

Tensor shape(const OnnxNode& n) {
  const Tensor all = shape_of(n.input(0));
  return slice(all, {n.attr("start", 0)}, {n.optional_integer("end").value_or(kPastEnd)}, {0});
}

// These two go size by size, because a `where` on the whole shape would lose its symbols.

Tensor lower_reshape(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor wanted = required(n.attr_or_input("shape", 1), "shape");
  if (n.flag("allowzero")) return reshape(x, wanted);
  // A 0 stands for the input's size. A symbol is the size of some tensor, and is taken to mean that.
  const Dims known = elements_of(wanted);
  const auto may_be_zero = [](const Dim& size) { return size == 0 || size.is_unknown(); };
  if (std::ranges::none_of(known, may_be_zero)) return reshape(x, wanted);
  std::vector<Operand> sizes;
  for (int i = 0; i < std::ssize(known); ++i) {
    const Tensor size = element(wanted, i);
    sizes.emplace_back(i < x.rank() && may_be_zero(known[i]) ? where(equal(size, 0), dim_of(x, i), size) : size);
  }
  return reshape(x, Sizes(sizes));
}

Tensor expand(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Dims known = elements_of(n.input(1));
  std::vector<Operand> sizes{dims_between(x, 0, x.rank() - std::ssize(known))};
  for (int64_t i = 0, axis = x.rank() - std::ssize(known); i < std::ssize(known); ++i, ++axis) {
    const Tensor size = element(n.input(1), i);
    const bool is_settled = axis < 0 || x->type().dim(axis) == 1 || x->type().dim(axis) == known[i];
    sizes.emplace_back(is_settled ? size : where(equal(size, 1), dim_of(x, axis), size));
  }
  return broadcast_to(x, Sizes(sizes));
}

Tensor lower_squeeze(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor given = n.attr_or_input("axes", 1);
  Axes axes = given ? constant_integers(given, "the axes") : Axes{};
  if (!axes.empty()) return squeeze(x, axes);
  const Shape sizes = constant_integers(shape_of(x), "without axes, the input's shape");
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (sizes[axis] == 1) axes.push_back(axis);
  }
  return squeeze(x, axes);
}

Tensor unsqueeze(const OnnxNode& n) {
  return expand_dims(n.input(0), constant_integers(required(n.attr_or_input("axes", 1), "axes"), "the axes"));
}

Tensor lower_transpose(const OnnxNode& n) {
  Axes reversed = axis_range(0, n.input(0).rank());
  std::ranges::reverse(reversed);
  return transpose(n.input(0), n.has("perm") ? n.integers("perm") : reversed);
}

Tensor concat(const OnnxNode& n) {
  const Tensors parts = n.inputs_from(0);
  return concatenate({parts.begin(), parts.end()}, n.opset() < 4 ? n.attr("axis", 1) : n.attr<int64_t>("axis"));
}

Tensors lower_split(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const int64_t axis = n.attr("axis", 0);
  const auto count = static_cast<int64_t>(n.output_count());
  if (const Tensor lengths = n.attr_or_input("split", 1); lengths && lengths->type().element_count() != 0) {
    if (lengths->type().element_count().size() != count)
      fail("{} does not have a length for each of {} outputs", lengths, count);
    return split_sizes(x, as(lengths, DType::int64), axis);
  }
  if (!n.has("num_outputs")) return split(x, count, axis);
  if (n.attr<int64_t>("num_outputs") != count)
    fail("the attribute 'num_outputs' is not the number of outputs, {}", count);
  // The last part is the short one.
  const Tensor length = truncate_divide(dim_of(x, axis) + (count - 1), count);
  std::vector<Operand> lengths(count - 1, length);
  lengths.emplace_back(dim_of(x, axis) - length * (count - 1));
  return split_sizes(x, Sizes(lengths), axis);
}

Tensor lower_slice(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor starts = required(n.attr_or_input("starts", 1), "starts");
  const Tensor ends = required(n.attr_or_input("ends", 2), "ends");
  const Dims known = elements_of(starts);
  const Tensor given = n.attr_or_input("axes", 3);
  const Axes axes = given ? constant_integers(given, "the axes") : axis_range(0, std::ssize(known));
  const Shape steps = n.optional_input(4) ? constant_integers(n.input(4), "the steps") : Shape(axes.size(), 1);
  if (axes.size() != known.size() || steps.size() != known.size()) {
    fail("the starts {}, the axes {} and the steps {} differ in length", known, axes, steps);
  }
  std::vector<Operand> firsts;
  for (size_t i = 0; i < axes.size(); ++i) {
    // Going backwards from before the start, ONNX takes the first element where Python takes none.
    const bool may_be_before = steps[i] < 0 && !(known[i] + 1).is_nonnegative();
    firsts.emplace_back(may_be_before ? maximum(element(starts, i), -dim_of(x, axes[i])) : element(starts, i));
  }
  return slice(x, Sizes(firsts), ends, axes, steps);
}

/// A vector with an entry for each axis of `x`: those of `values` on `axes`, and zeros elsewhere.
Tensor on_all_axes(Tensor values, const Axes& axes, Tensor x) {
  normalize_axes(axes, x.rank());
  std::vector<Operand> entries(x.rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) entries[wrap_axis(axes[i], x.rank())] = take(values, i);
  return to_vector(graph_of(x), Sizes(entries));
}

Tensor lower_pad(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor pads = required(n.attr_or_input(n.opset() < 2 ? "paddings" : "pads", 1), "pads");
  const Axes axes = n.optional_input(3) ? constant_integers(n.input(3), "the axes") : axis_range(0, x.rank());
  if (elements_of(pads).size() != 2 * axes.size()) fail("expected {} pads, got {}", 2 * axes.size(), pads);
  const Tensors ends = split(pads, 2);
  const auto mode = n.choice<PadMode>("mode", {{"constant", PadMode::constant},
                                               {"reflect", PadMode::reflect},
                                               {"edge", PadMode::edge},
                                               {"wrap", PadMode::wrap}});
  const Operand value = n.optional_input(2) ? Operand(to_scalar(n.input(2))) : n.attr("value", 0.0f);
  return pad(x, on_all_axes(ends[0], axes, x), on_all_axes(ends[1], axes, x), mode, value);
}

Tensor center_crop_pad(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Axes axes = n.has("axes") ? n.integers("axes") : axis_range(0, x.rank());
  if (elements_of(n.input(1)).size() != axes.size()) fail("expected {} sizes, got {}", axes.size(), n.input(1));
  const Tensor growth = on_all_axes(n.input(1) - dims_of(x, axes), axes, x);
  const Tensor before = truncate_divide(growth, 2);
  return pad(x, before, growth - before);
}

/// The border is left, top, right and bottom. A scale is the height and width to keep instead.
Tensor crop(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const auto border = n.attr<Shape>("border");
  if (border.size() != 4) fail("expected 4 sizes in the attribute 'border', got {}", border);
  const Tensor first = constant(n.graph(), Array(Shape{border[1], border[0]}));
  const Tensor end =
      n.has("scale") ? first + Array(n.integers("scale")) : dims_of(x, {2, 3}) - Array(Shape{border[3], border[2]});
  return slice(x, first, end, {2, 3});
}

Tensor tile_v1(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor copies = reshape(as(n.input(1), DType::int64), {1});
  return tile(x, on_all_axes(copies - 1, constant_integers(to_scalar(n.input(2)), "the axis"), x) + 1);
}

Tensor tile_v6(const OnnxNode& n) {
  const Tensor x = n.input(0);
  if (std::ssize(elements_of(n.input(1))) != x.rank()) fail("expected {} repeats, got {}", x.rank(), n.input(1));
  return tile(x, n.input(1));
}

/// The attributes of DepthToSpace and SpaceToDepth.
struct Blocks {
  int64_t size;
  /// Whether the channel varies faster than the place in the block.
  bool channel_last;
};

Blocks blocks_of(const OnnxNode& n) {
  const auto size = n.attr<int64_t>("blocksize");
  if (size < 1 || size > INT32_MAX) fail("the attribute 'blocksize' cannot be {}", size);
  if (n.input(0).rank() != 4) fail("expected a tensor of rank 4, got {}", n.input(0));
  return {size, n.choice<bool>("mode", {{"DCR", true}, {"CRD", false}})};
}

Tensor depth_to_space(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const auto [size, channel_last] = blocks_of(n);
  const Tensor batch = dim_of(x, 0);
  const Tensor channels = truncate_divide(dim_of(x, 1), size * size);
  const Tensor image = dims_between(x, 2, 4);
  const Tensor blocks = channel_last ? transpose(reshape(x, {batch, size, size, channels, image}), {0, 3, 4, 1, 5, 2})
                                     : transpose(reshape(x, {batch, channels, size, size, image}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {batch, channels, image * size});
}

Tensor space_to_depth(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const auto [size, channel_last] = blocks_of(n);
  const Tensor image = truncate_divide(dims_between(x, 2, 4), size);
  const Tensor blocks = reshape(x, {dims_between(x, 0, 2), take(image, 0), size, take(image, 1), size});
  return merge_axes(transpose(blocks, channel_last ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4}), 1, 4);
}

constexpr Lowering kShapes[] = {
    {"Identity", 1, [](const OnnxNode& n) { return n.input(0); }},
    {"Shape", 1, shape, Operands::none()},
    {"Size", 1, [](const OnnxNode& n) { return prod(shape_of(n.input(0))); }, Operands::none()},
    {"Reshape", 1, lower_reshape, {0}},
    {"Flatten", 1, [](const OnnxNode& n) { return flatten_2d(n.input(0), n.attr("axis", 1)); }},
    {"Squeeze", 1, lower_squeeze, {0}},
    {"Unsqueeze", 1, unsqueeze, {0}},
    {"Expand", 8, expand, {0}},
    {"Transpose", 1, lower_transpose},
    {"Concat", 1, concat},
    {"Split", 1, lower_split, {0}},
    {"Slice", 1, lower_slice, {0}},
    {"Pad", 1, lower_pad, {0, 2}},
    {"CenterCropPad", 18, center_crop_pad, {0}},
    {"Tile", 1, tile_v1, {0}},
    {"Tile", 6, tile_v6, {0}},
    {"DepthToSpace", 1, depth_to_space},
    {"SpaceToDepth", 1, space_to_depth},

    // These never left the experimental stage, but models of 2018 have them.
    {"Crop", 1, crop},
    {"DynamicSlice", 1, lower_slice, {0}},
};

}  // namespace

Lowerings shape_lowerings() { return kShapes; }

}  // namespace regraft::onnx
