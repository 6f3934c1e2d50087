// Padding, and moving blocks of an image into the batch or the channels.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"
#include "nn/indexing.h"
#include "nn/space_to_batch.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor pad_with_constant(const TfNode& n) {
  const auto [before, after] = margins_of(n.input(1));
  return pad(n.input(0), before, after, PadMode::constant, n.op() == "PadV2" ? Operand(n.input(2)) : 0);
}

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

/// The first versions of the ops have the size of a square block as an attribute.
Shape block_of(const TfNode& n) {
  if (n.op().ends_with("ND")) return constant_integers(n.input(1), "the block shape");
  with_rank(n.input(0), 4);
  return Shape(2, n.attr<int64_t>("block_size"));
}

Tensor pad_to_batch(const TfNode& n) {
  const Shape block = block_of(n);
  const auto [before, after] = margins_of(n.input(-1));
  return space_to_batch(n.input(0), block, before, after);
}

Tensor crop_from_batch(const TfNode& n) {
  const Shape block = block_of(n);
  const auto [before, after] = margins_of(n.input(-1));
  return batch_to_space(n.input(0), block, before, after);
}

template <Tensor (*Move)(Tensor, int64_t, DepthOrder)>
Tensor move_blocks(const TfNode& n) {
  return Move(n.input(0), n.attr<int64_t>("block_size"),
              has_channels_first(n) ? DepthOrder::channels_first : DepthOrder::channels_last);
}

constexpr Lowering kPadding[] = {
    {"Pad PadV2", pad_with_constant},
    {"MirrorPad", mirror_pad},
    {"MirrorPadGrad", mirror_pad_grad},
    {"SpaceToBatch SpaceToBatchND", pad_to_batch},
    {"BatchToSpace BatchToSpaceND", crop_from_batch},
    {"SpaceToDepth", move_blocks<space_to_depth>},
    {"DepthToSpace", move_blocks<depth_to_space>},
};

}  // namespace

Lowerings padding_lowerings() { return kPadding; }

}  // namespace regraft::tf
