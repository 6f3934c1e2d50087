// Padding, and moving blocks of an image into the batch or the channels.
#include <algorithm>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

struct Margins {
  Tensor before;
  Tensor after;
};

/// From a matrix with a row for each axis.
Margins margins_of(Tensor paddings) {
  merge_dims(with_rank(paddings, 2, "the paddings")->type().dim(1), 2, "the columns of the paddings");
  const Tensor pairs = to_indices(graph_of(paddings), paddings);
  require(pairs, all(pairs >= 0), "a padding is negative");
  return {take(pairs, 0, 1), take(pairs, 1, 1)};
}

Tensor pad_with(const TfNode& n, const Operand& value) {
  const auto [before, after] = margins_of(n.input(1));
  return pad(n.input(0), before, after, PadMode::constant, value);
}

Tensor pad_with_zeros(const TfNode& n) { return pad_with(n, 0); }
Tensor pad_v2(const TfNode& n) { return pad_with(n, n.input(2)); }

Tensor mirror(const TfNode& n, Tensor x) {
  const auto mode = n.attr<std::string>("mode");
  if (mode != "REFLECT" && mode != "SYMMETRIC") unsupported("the mode {} is not supported", quote(mode));
  const auto [before, after] = margins_of(n.input(1));
  const Tensor widest = shape_of(x) - (mode == "REFLECT" ? 1 : 0);
  require(x, all(maximum(before, after) <= maximum(widest, 0)), "a padding is wider than what there is to mirror");
  return pad(x, before, after, mode == "REFLECT" ? PadMode::reflect : PadMode::symmetric);
}

Tensor mirror_pad(const TfNode& n) { return mirror(n, n.input(0)); }

Tensor mirror_pad_grad(const TfNode& n) {
  const auto [before, after] = margins_of(n.input(1));
  return pull_back_linear(shape_of(n.input(0)) - before - after, n.input(0), [&](Tensor x) { return mirror(n, x); });
}

Shape checked_block(const Shape& block, Tensor x) {
  if (std::ssize(block) >= x.rank() || std::ranges::any_of(block, [](int64_t size) { return size < 1; })) {
    fail("the block {} does not fit {}", block, x->type());
  }
  element_count(block);  // Refuses a count that overflows.
  return block;
}

Shape square_block(const TfNode& n) {
  return checked_block(Shape(2, n.attr<int64_t>("block_size")), with_rank(n.input(0), 4, "the input"));
}

/// Pads, or with a sign of -1 crops, the axes that follow the batch.
Tensor pad_spatial(Tensor x, Tensor paddings, int64_t count, int sign) {
  const auto [before, after] = margins_of(paddings);
  const Array trailing(Shape(x.rank() - 1 - count, 0));
  return pad(x, {0, sign * before, trailing}, {0, sign * after, trailing});
}

/// Splits each of the axes from `first` on in two: which block, and where in the block.
Tensor split_into_blocks(Tensor x, int64_t first, const Shape& block) {
  std::vector<Operand> sizes{dims_between(x, 0, first)};
  for (int64_t i = 0; i < std::ssize(block); ++i) {
    sizes.insert(sizes.end(), {truncate_divide(dim_of(x, first + i), block[i]), block[i]});
  }
  sizes.emplace_back(dims_between(x, first + std::ssize(block), x.rank()));
  return reshape(x, Sizes(sizes));
}

/// Undoes `split_into_blocks` for `count` axes.
Tensor merge_blocks(Tensor x, int64_t first, int64_t count) {
  for (int64_t axis = first; axis < first + count; ++axis) x = merge_axes(x, axis, axis + 2);
  return x;
}

/// Of an image that is split into blocks after its batch axis: the places in the block, the batch, the blocks, the
/// rest.
Axes block_major_order(int64_t count, int split_rank) {
  Axes order;
  for (int64_t i = 0; i < count; ++i) order.push_back(2 + 2 * i);
  order.push_back(0);
  for (int64_t i = 0; i < count; ++i) order.push_back(1 + 2 * i);
  for (int64_t axis = 1 + 2 * count; axis < split_rank; ++axis) order.push_back(axis);
  return order;
}

Tensor space_to_batch(Tensor x, const Shape& block, Tensor paddings) {
  const int64_t count = std::ssize(block);
  const Tensor blocks = split_into_blocks(pad_spatial(x, paddings, count, 1), 1, block);
  return merge_axes(transpose(blocks, block_major_order(count, blocks.rank())), 0, count + 1);
}

Tensor batch_to_space(Tensor x, const Shape& block, Tensor crops) {
  const int64_t count = std::ssize(block);
  const Tensor batch = truncate_divide(dim_of(x, 0), element_count(block));
  const Tensor split = reshape(x, {Array(block), batch, dims_between(x, 1, x.rank())});
  const Tensor blocks = transpose(split, inverse_permutation(block_major_order(count, split.rank())));
  return pad_spatial(merge_blocks(blocks, 1, count), crops, count, -1);
}

template <Tensor (*Move)(Tensor, const Shape&, Tensor)>
Tensor with_square_block(const TfNode& n) {
  return Move(n.input(0), square_block(n), n.input(1));
}

template <Tensor (*Move)(Tensor, const Shape&, Tensor)>
Tensor with_any_block(const TfNode& n) {
  return Move(n.input(0), checked_block(constant_integers(n.input(1), "the block shape"), n.input(0)), n.input(2));
}

// In both data formats, the channels of a deep image run over the block's rows, its columns, and the old channels.

Tensor space_to_depth(const TfNode& n) {
  const Shape block = square_block(n);
  if (has_channels_first(n))
    return merge_axes(transpose(split_into_blocks(n.input(0), 2, block), {0, 3, 5, 1, 2, 4}), 1, 4);
  return merge_axes(swapaxes(split_into_blocks(n.input(0), 1, block), 2, 3), 3, 6);
}

Tensor depth_to_space(const TfNode& n) {
  const Tensor x = n.input(0);
  const Shape block = square_block(n);
  const int axis = has_channels_first(n) ? 1 : 3;
  const Tensor channels = truncate_divide(dim_of(x, axis), element_count(block));
  const Tensor split = reshape(x, {dims_between(x, 0, axis), Array(block), channels, dims_between(x, axis + 1, 4)});
  if (has_channels_first(n)) return merge_blocks(transpose(split, {0, 3, 4, 1, 5, 2}), 2, 2);
  return merge_blocks(swapaxes(split, 2, 3), 1, 2);
}

constexpr Lowering kPadding[] = {
    {"Pad", pad_with_zeros},
    {"PadV2", pad_v2},
    {"MirrorPad", mirror_pad},
    {"MirrorPadGrad", mirror_pad_grad},
    {"SpaceToBatch", with_square_block<space_to_batch>},
    {"SpaceToBatchND", with_any_block<space_to_batch>},
    {"BatchToSpace", with_square_block<batch_to_space>},
    {"BatchToSpaceND", with_any_block<batch_to_space>},
    {"SpaceToDepth", space_to_depth},
    {"DepthToSpace", depth_to_space},
};

}  // namespace

Lowerings padding_lowerings() { return kPadding; }

}  // namespace regraft::tf
