#include "nn/space_to_batch.h"

#include <algorithm>
#include <span>
#include <unordered_map>

#include "nn/convolution.h"
#include "ops/all.h"
#include "ops/arrays.h"
#include "ops/lowering.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

Axes axes_of_block(const Shape& block) { return axis_range(1, std::ssize(block) + 1); }

/// Of an image that is split into blocks after its batch: the places in the block, the batch, the blocks, the rest.
Axes batch_order(int64_t count, int split_rank) {
  Axes places;
  for (int64_t i = 0; i < count; ++i) places.push_back(2 + 2 * i);
  std::ranges::copy(all_but(places, split_rank), std::back_inserter(places));
  return places;
}

Types infer_space_to_batch(const InferArgs& op) {
  const Shape& block = op.params<SpaceToBatch>().block;
  const Dims before = op.sizes(1);
  const Dims after = op.sizes(2);
  if (before.size() != block.size() || after.size() != block.size())
    fail("expected a padding for each axis of the block {}, got {} and {}", block, before, after);
  Dims dims = op.input(0).dims();
  dims[0] = dims[0] * element_count(block);
  for (size_t i = 0; i < block.size(); ++i) {
    const Dim padded = before[i] + dims[i + 1] + after[i];
    if (padded.is_static() && (padded.size() < 0 || padded.size() % block[i] != 0))
      fail("the block {} does not divide {}, padded by {} and {}", block, op.input(0), before, after);
    dims[i + 1] = padded / block[i];
  }
  return {{op.input(0).dtype, dims}};
}

Tensors decompose_space_to_batch(const OpArgs& op) {
  const Shape& block = op.params<SpaceToBatch>().block;
  const Tensor blocks =
      split_into_blocks(pad_axes(op.input(0), axes_of_block(block), op.input(1), op.input(2)), 1, block);
  return {merge_axes(transpose(blocks, batch_order(std::ssize(block), blocks.rank())), 0, std::ssize(block) + 1)};
}

/// Gives the elements of a few integers as sums of those that cannot be followed further. Facts hold only vectors, and
/// no remainders, but paddings are rounded up to whole blocks and then travel in matrices.
class IntegerSums {
 public:
  const Dims& of(Tensor x) {
    if (const auto found = sums_.find(x); found != sums_.end()) return found->second;
    Dims sums = steps_left_-- > 0 ? follow(x) : Dims{};
    for (int64_t i = std::ssize(sums); i < x->type().element_count().size(); ++i)
      sums.emplace_back(text("{}[{}]", std::hash<Tensor>{}(x), i));
    return sums_[x] = sums;
  }

 private:
  static bool is_followed(Tensor x) {
    constexpr int64_t kMostElements = 64;
    return (x.dtype() == DType::int32 || x.dtype() == DType::int64) && x->type().is_static() &&
           x->type().element_count().size() <= kMostElements;
  }

  Dims follow(Tensor x) {
    const ir::Node& node = x->producer();
    Dims sums;
    if (x->known()) std::ranges::copy(x->known().to_integers(), std::back_inserter(sums));
    if (x->known() || !std::ranges::all_of(node.inputs(), is_followed)) return sums;
    if (node.def->kind == OpKind::view || node.is(identity_op) || node.is(cast_op)) return of(node.input(0));
    if (node.is(concatenate_op)) return moved_by(node, node.inputs().size());
    if (node.is(take_op) || node.is(slice_op) || node.is(transpose_op)) return moved_by(node, 1);
    if ((node.is(add_op) || node.is(subtract_op)) && node.input(0).shape() == node.input(1).shape()) {
      std::ranges::transform(of(node.input(0)), of(node.input(1)), std::back_inserter(sums),
                             [&](const Dim& a, const Dim& b) { return node.is(add_op) ? a + b : a - b; });
    }
    return sums;
  }

  /// An op shows where it puts the elements of its first inputs when it is given their numbers.
  Dims moved_by(const ir::Node& node, size_t count) {
    Dims read;
    Tensors numbered = node.inputs();
    for (Tensor& input : std::span(numbered).first(count)) {
      const int64_t first = std::ssize(read);
      std::ranges::copy(of(input), std::back_inserter(read));
      input = constant(graph_of(input), Array(axis_range(first, std::ssize(read)), input->type().static_shape()));
    }
    Dims sums;
    if (const Array places = emit(*node.def, numbered, node.params)->known()) {
      for (const int64_t place : places.to_integers()) sums.push_back(read[place]);
    }
    return sums;
  }

  std::unordered_map<Tensor, Dims> sums_;
  int steps_left_ = 256;
};

/// `padding - cropping`, and a constant if what they were rounded up by cancels.
Tensor net_padding(Tensor padding, Tensor cropping) {
  const Tensor difference = padding - cropping;
  IntegerSums sums;
  Shape net;
  for (const Dim& each : sums.of(difference)) {
    if (!each.is_static()) return difference;
    net.push_back(each.size());
  }
  return constant(graph_of(padding), Array(net));
}

/// The ops between a `space_to_batch` and a `batch_to_space`, built again for the whole images.
struct Dilation {
  /// For each axis, the axis of the block that it is split by, or one of these.
  using Splits = std::vector<int64_t>;
  static constexpr int64_t kWhole = -1;
  static constexpr int64_t kBatch = -2;

  const Shape& block;
  Tensor before;
  Tensor after;

  Splits first_splits(int rank) const {
    Splits splits(rank, kWhole);
    splits[0] = kBatch;
    for (int64_t i = 0; i < std::ssize(block); ++i) splits[i + 1] = i;
    return splits;
  }

  /// Null if some op could tell the difference.
  Tensor whole(Tensor x, const Splits& splits, int depth = 16) const {
    const ir::Node& node = x->producer();
    if (depth == 0 || node.inputs().empty() || !node.input(0).has_rank()) return {};
    // A gradient against a value in between would find no path around it.
    if (node.is(identity_op))
      return node.op == kGradientTarget ? Tensor() : whole(node.input(x->index()), splits, depth - 1);
    if (node.is(space_to_batch_op)) {
      if (node.params.as<SpaceToBatch>().block != block || !node.input(1)->type().is_static() ||
          splits != first_splits(x.rank()))
        return {};
      return pad_axes(node.input(0), axes_of_block(block), net_padding(node.input(1), before),
                      net_padding(node.input(2), after));
    }
    const std::optional<Splits> earlier = splits_before(node, splits);
    Tensors inputs = node.inputs();
    inputs[0] = earlier ? whole(inputs[0], *earlier, depth - 1) : Tensor();
    if (!inputs[0]) return {};
    if (!node.is(conv_op)) return emit(*node.def, inputs, node.params);
    Convolution how = node.params.as<Convolution>();
    for (size_t axis = 2; axis < splits.size(); ++axis) {
      if (splits[axis] != kWhole) how.window.dilations[axis - 2] *= block[splits[axis]];
    }
    return emit(conv_op, inputs, how);
  }

  /// Those of the node's first input.
  static std::optional<Splits> splits_before(const ir::Node& node, Splits splits) {
    const Axes axes = node.is(transpose_op) || node.is(expand_dims_op) || node.is(squeeze_op)
                          ? node.params.as<OnAxes>().axes
                          : Axes{};
    const auto pick = [&](const Axes& order) {
      Splits picked;
      for (const int64_t axis : order) picked.push_back(splits[axis]);
      return picked;
    };
    if (node.is(transpose_op)) return pick(inverse_permutation(axes));
    if (node.is(expand_dims_op)) {
      if (pick(axes) != Splits(axes.size(), kWhole)) return std::nullopt;
      return pick(all_but(axes, node.output().rank()));
    }
    if (node.is(squeeze_op)) {
      Splits unsqueezed(node.input(0).rank(), kWhole);
      auto next = splits.begin();
      for (const int64_t axis : all_but(axes, node.input(0).rank())) unsqueezed[axis] = *next++;
      return unsqueezed;
    }
    const bool keeps = node.is(conv_op) ? slides_freely(node.params.as<Convolution>().window, splits)
                                        : treats_pixels_alike(node, splits);
    return keeps ? std::optional(splits) : std::nullopt;
  }

  /// Padding would not commute with the cropping.
  static bool slides_freely(const Window& window, const Splits& splits) {
    if (splits[0] != kBatch || splits[1] != kWhole || window.padding != Padding::given) return false;
    for (size_t i = 0; i + 2 < splits.size(); ++i) {
      if (splits[i + 2] != kWhole && (window.strides[i] != 1 || window.before[i] != 0 || window.after[i] != 0))
        return false;
    }
    return true;
  }

  /// As a bias does.
  static bool treats_pixels_alike(const ir::Node& node, const Splits& splits) {
    if (node.def->kind != OpKind::elementwise || node.input(0).rank() != std::ssize(splits)) return false;
    return std::all_of(node.inputs().begin() + 1, node.inputs().end(), [&](Tensor other) {
      for (int axis = -other.rank(); axis < 0; ++axis) {
        if (splits.end()[axis] != kWhole && other->type().dim(axis) != 1) return false;
      }
      return true;
    });
  }
};

}  // namespace

constinit const OpDef space_to_batch_op{
    .name = "space_to_batch",
    .infer = infer_space_to_batch,
    .decompose = decompose_space_to_batch,
    .shape_operands = {1, 2},
};

Tensor space_to_batch(Tensor x, const Shape& block, Tensor before, Tensor after) {
  return emit(space_to_batch_op, {x, before, after}, SpaceToBatch{checked_block(block, x)});
}

Tensor batch_to_space(Tensor x, const Shape& block, Tensor before, Tensor after) {
  const Dilation dilation{checked_block(block, x), before, after};
  merge_dims(before->type().dim(0), block.size(), "the numbers of crops and of the block's axes");
  if (const Tensor whole = before->type().is_static() ? dilation.whole(x, dilation.first_splits(x.rank())) : Tensor())
    return whole;
  const Tensor batch = truncate_divide(dim_of(x, 0), element_count(block));
  const Tensor split = reshape(x, {Array(block), batch, dims_between(x, 1, x.rank())});
  const Axes order = inverse_permutation(batch_order(std::ssize(block), split.rank()));
  return pad_axes(merge_blocks(transpose(split, order), 1, std::ssize(block)), axes_of_block(block), -before, -after);
}

}  // namespace regraft::ops
