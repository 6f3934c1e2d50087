// Ops that rearrange, cut, join or pad.
#include <algorithm>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"
#include "nn/axes.h"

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
  const Tensor wanted = of_known_length(required(n.attr_or_input("shape", 1), "shape"));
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
  const Tensor wanted = of_known_length(n.input(1));
  const Dims known = elements_of(wanted);
  std::vector<Operand> sizes{dims_between(x, 0, x.rank() - std::ssize(known))};
  for (int64_t i = 0, axis = x.rank() - std::ssize(known); i < std::ssize(known); ++i, ++axis) {
    const Tensor size = element(wanted, i);
    const bool is_settled = axis < 0 || x->type().dim(axis) == 1 || x->type().dim(axis) == known[i];
    sizes.emplace_back(is_settled ? size : where(equal(size, 1), dim_of(x, axis), size));
  }
  return broadcast_to(x, Sizes(sizes));
}

Tensor lower_squeeze(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor given = n.attr_or_input("axes", 1);
  return lists_axes(given) ? squeeze_at(x, given) : squeeze_all(x);
}

Tensor unsqueeze(const OnnxNode& n) {
  return expand_dims_at(n.input(0), of_known_length(required(n.attr_or_input("axes", 1), "axes")));
}

Tensor lower_transpose(const OnnxNode& n) {
  return n.has("perm") ? transpose(n.input(0), n.integers("perm")) : reverse_axes(n.input(0));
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

/// For lists whose lengths, axes or steps are only known in the run: each becomes one with an entry for every axis.
Tensor slice_every_axis(Tensor x, Tensor starts, Tensor ends, Tensor axes, Tensor steps) {
  const int rank = x.rank();
  const auto spread = [&](Tensor list, int64_t otherwise) {
    return put(constant(graph_of(x), Array(Shape(rank, otherwise))), axes ? axes : iota(dim_of(starts, 0)),
               as(list, DType::int64), 0, Combine::replace);
  };
  const Tensor firsts = maximum(spread(starts, 0), -shape_of(x));
  const Tensor stops = spread(ends, kPastEnd);
  if (!steps) return slice(x, firsts, stops, axis_range(0, rank));
  const Tensor strides = spread(steps, 1);
  for (int axis = 0; axis < rank; ++axis)
    x = take_range(x, axis, take(firsts, axis), take(stops, axis), take(strides, axis));
  return x;
}

Tensor lower_slice(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor starts = required(n.attr_or_input("starts", 1), "starts");
  const Tensor ends = required(n.attr_or_input("ends", 2), "ends");
  const Tensor given = n.attr_or_input("axes", 3);
  const auto decides_in_the_run = [](Tensor operand) { return operand && is_open(operand); };
  if (std::ranges::any_of(Tensors{shape_of(starts), given, n.optional_input(4)}, decides_in_the_run))
    return slice_every_axis(x, starts, ends, given, n.optional_input(4));
  const Dims known = elements_of(starts);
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

Tensor lower_pad(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor pads = required(n.attr_or_input(n.opset() < 2 ? "paddings" : "pads", 1), "pads");
  const Axes axes = n.optional_input(3) ? axes_of(n.input(3), x.rank()) : axis_range(0, x.rank());
  if (elements_of(pads).size() != 2 * axes.size()) fail("expected {} pads, got {}", 2 * axes.size(), pads);
  const Tensors ends = split(pads, 2);
  const auto mode = n.choice<PadMode>("mode", {{"constant", PadMode::constant},
                                               {"reflect", PadMode::reflect},
                                               {"edge", PadMode::edge},
                                               {"wrap", PadMode::wrap}});
  const Operand value = n.optional_input(2) ? Operand(to_scalar(n.input(2))) : n.attr("value", 0.0f);
  return pad_axes(x, axes, ends[0], ends[1], value, mode);
}

Tensor center_crop_pad(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Axes axes = n.has("axes") ? n.integers("axes") : axis_range(0, x.rank());
  if (elements_of(n.input(1)).size() != axes.size()) fail("expected {} sizes, got {}", axes.size(), n.input(1));
  const Tensor growth = n.input(1) - dims_of(x, axes);
  const Tensor before = truncate_divide(growth, 2);
  return pad_axes(x, axes, before, growth - before);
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
  std::vector<Operand> repeats(x.rank(), 1);
  repeats[wrap_axis(constant_integer(n.input(2), "the axis"), x.rank())] = as(to_scalar(n.input(1)), DType::int64);
  return tile(x, Sizes(repeats));
}

Tensor tile_v6(const OnnxNode& n) {
  const Tensor x = n.input(0);
  if (std::ssize(elements_of(n.input(1))) != x.rank()) fail("expected {} repeats, got {}", x.rank(), n.input(1));
  return tile(x, n.input(1));
}

template <Tensor (*Move)(Tensor, int64_t, DepthOrder)>
Tensor move_blocks(const OnnxNode& n) {
  return Move(n.input(0), n.attr<int64_t>("blocksize"),
              n.choice<DepthOrder>("mode", {{"DCR", DepthOrder::channels_first}, {"CRD", DepthOrder::pixel_shuffle}}));
}

constexpr Lowering kShapeOps[] = {
    {"Identity", 1, [](const OnnxNode& n) { return n.input(0); }},
    {"Shape", 1, shape, kNoInputs},
    {"Size", 1, [](const OnnxNode& n) { return prod(shape_of(n.input(0))); }, kNoInputs},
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
    {"DepthToSpace", 1, move_blocks<depth_to_space>},
    {"SpaceToDepth", 1, move_blocks<space_to_depth>},

    // These never left the experimental stage, but models of 2018 have them.
    {"Crop", 1, crop},
    {"DynamicSlice", 1, lower_slice, {0}},
};

}  // namespace

Lowerings shape_lowerings() { return kShapeOps; }

}  // namespace regraft::onnx
