// Shapes, slices, padding, gathering and scattering.
#include "formats/tflite/lower/table.h"
#include "nn/all.h"
#include "nn/indexing.h"
#include "nn/space_to_batch.h"

namespace regraft::tflite {
namespace {

using namespace ops;

std::vector<Operand> operands_of(const TfliteNode& n) { return {n.inputs().begin(), n.inputs().end()}; }

Tensor join_along_axis(const TfliteNode& n) {
  const Tensor list = set_list_item(n);
  return list ? list : concatenate(operands_of(n), n.integer("axis"));
}

/// Old files have the shape as an option, where [0] stands for a scalar.
Tensor reshape_to(const TfliteNode& n) {
  const Tensor given = n.optional_input(1);
  if (given && is_integer(given.dtype()) && given.rank() == 1) return reshape(n.input(0), given);
  const auto shape = n.attr<Shape>("new_shape");
  return reshape(n.input(0), shape == Shape{0} ? Shape{} : shape);
}

Tensor remove_axes(const TfliteNode& n) {
  const auto axes = n.attr<Axes>("squeeze_dims");
  return axes.empty() ? squeeze_all(n.input(0)) : squeeze(n.input(0), axes);
}

Tensor add_axis(Tensor x, Tensor axis) { return expand_dims(x, {constant_integer(axis, "the axis")}); }
Tensor permute(Tensor x, Tensor order) { return transpose(x, constant_integers(order, "the permutation")); }
Tensor broadcast(Tensor x, Tensor shape) { return broadcast_to(x, shape); }
Tensor fill(Tensor shape, Tensor value) { return broadcast_to(to_scalar(value), shape); }
Tensor repeat_blocks(Tensor x, Tensor multiples) { return tile(x, multiples); }
Tensor reverse(Tensor x, Tensor axes) { return flip(x, constant_integers(axes, "the axes")); }
Tensor rank_of(Tensor x) { return dim_of(shape_of(x), 0); }

Tensor broadcast_shapes(Tensor a, Tensor b) {
  const Tensor rank = maximum(dim_of(a, 0), dim_of(b, 0));
  const auto aligned = [&](Tensor shape) { return pad(shape, {rank - dim_of(shape, 0)}, {0}, PadMode::constant, 1); };
  return where(equal(aligned(a), 1), aligned(b), aligned(a));
}

/// A literal step of 1 keeps the length symbolic.
Tensor range(const TfliteNode& n) {
  const Tensor step = to_scalar(n.input(2));
  const bool counts = is_integer(step.dtype()) && step->known() && step->known().to_integers() == Shape{1};
  return arange(to_scalar(n.input(0)), to_scalar(n.input(1)), counts ? Operand(1) : step);
}

Tensor encode_one_hot(const TfliteNode& n) {
  const Tensor hot = one_hot(n.input(0), to_scalar(n.input(1)), DType::boolean);
  return where(moveaxis(hot, -1, n.integer("axis")), n.input(2), n.input(3));
}

Tensor slice_by_masks(const TfliteNode& n) {
  const SliceMasks masks{n.integer("begin_mask"), n.integer("end_mask"), n.integer("ellipsis_mask"),
                         n.integer("new_axis_mask"), n.integer("shrink_axis_mask")};
  const Tensor end = n.flag("offset") ? n.input(1) + n.input(2) : n.input(2);
  return strided_slice(n.input(0), n.input(1), end, n.input(3), masks);
}

/// A block that would reach outside is moved back in.
Tensor update_slice(const TfliteNode& n) {
  const Tensor x = n.input(0);
  const Tensor update = with_rank(n.input(1), x.rank(), "the update");
  const Tensor start = clip(to_vector(n.graph(), n.input(2)), 0, shape_of(x) - shape_of(update));
  const Tensor after = shape_of(x) - start - shape_of(update);
  const Tensor is_inside =
      pad(full(n.graph(), shape_of(update), true, DType::boolean), start, after, PadMode::constant, false);
  return where(is_inside, pad(update, start, after), x);
}

Tensors unpack(const TfliteNode& n) {
  const int64_t axis = n.integer("axis");
  const Tensor x = n.input(0);
  require(x, equal(dim_of(x, axis), n.output_count()),
          text("axis {} of {} does not have the size {}", axis, x->type(), n.output_count()));
  Tensors parts;
  for (size_t i = 0; i < n.output_count(); ++i) parts.push_back(take(x, static_cast<int64_t>(i), axis));
  return parts;
}

Tensors split_evenly(const TfliteNode& n) {
  return split(n.input(1), static_cast<int64_t>(n.output_count()), constant_integer(n.input(0), "the axis"));
}

Tensors split_unevenly(const TfliteNode& n) {
  const Tensor lengths = reshape(to_indices(n.graph(), n.input(1)), {n.output_count()});
  return split_with_rest(n.input(0), lengths, constant_integer(n.input(2), "the axis"));
}

Tensor reverse_steps(const TfliteNode& n) {
  return reverse_sequence(n.input(0), checked_indices(n.input(1)), n.integer("batch_dim"), n.integer("seq_dim"));
}

Tensor pad_with_constant(const TfliteNode& n) {
  const auto [before, after] = margins_of(n.input(1));
  return pad(n.input(0), before, after, PadMode::constant, n.optional_input(2) ? Operand(to_scalar(n.input(2))) : 0);
}

Tensor mirror_pad(const TfliteNode& n) {
  const auto [before, after] = margins_of(n.input(1));
  return pad(n.input(0), before, after,
             n.choice<PadMode>("mode", {{"REFLECT", PadMode::reflect}, {"SYMMETRIC", PadMode::symmetric}}));
}

Tensor pad_to_batch(const TfliteNode& n) {
  const Shape block = constant_integers(n.input(1), "the block shape");
  const auto [before, after] = margins_of(n.input(2));
  return space_to_batch(n.input(0), block, before, after);
}

Tensor crop_from_batch(const TfliteNode& n) {
  const Shape block = constant_integers(n.input(1), "the block shape");
  const auto [before, after] = margins_of(n.input(2));
  return batch_to_space(n.input(0), block, before, after);
}

template <Tensor (*Move)(Tensor, int64_t, DepthOrder)>
Tensor move_blocks(const TfliteNode& n) {
  return Move(n.input(0), n.integer("block_size"), DepthOrder::channels_last);
}

Tensor gather(const TfliteNode& n) {
  const int64_t batch_dims = n.integer("batch_dims");
  return gather_batches(n.input(0), n.input(1), n.integer("axis"),
                        batch_dims < 0 ? batch_dims + n.input(1).rank() : batch_dims);
}

Tensor look_up(Tensor ids, Tensor table) { return take(table, checked_indices(ids)); }
Tensor gather_at(Tensor x, Tensor coordinates) { return gather_nd(x, checked_indices(coordinates)); }

Tensor scatter_into_zeros(const TfliteNode& n) {
  const Tensor updates = n.input(1);
  return scatter_nd(full(n.graph(), n.input(2), 0, updates.dtype()), extend_to_rank(checked_indices(n.input(0)), 2),
                    updates, updates.dtype() == DType::boolean ? Combine::maximum : Combine::add);
}

Tensor sparse_to_dense(const TfliteNode& n) {
  const Tensor coordinates = extend_to_rank(checked_indices(n.input(0)), 2);
  return scatter_nd(broadcast_to(to_scalar(n.input(3)), n.input(1)), coordinates,
                    broadcast_to(n.input(2), {dim_of(coordinates, 0)}), Combine::replace);
}

template <Combine How>
Tensor segments(const TfliteNode& n) {
  const Tensor count = n.optional_input(2) ? to_scalar(n.input(2)) : maximum(max(n.input(1)), -1) + 1;
  return reduce_segments(n.input(0), n.input(1), to_indices(n.graph(), count), How);
}

Tensors distinct(const TfliteNode& n) {
  const Unique found = unique(with_rank(n.input(0), 1), 0, false);
  return {found.values, found.inverse};
}

Tensor on_diagonal(Tensor values, Tensor elsewhere) {
  const Tensor columns = pad_axes(values, {-1}, {0}, {dim_of(elsewhere, -1) - dim_of(values, -1)});
  return where(equal(iota_along(elsewhere, -2), iota_along(elsewhere, -1)), expand_dims(columns, {-2}), elsewhere);
}

Tensor matrix_diag(Tensor x) { return on_diagonal(x, full(graph_of(x), {shape_of(x), dim_of(x, -1)}, 0, x.dtype())); }
Tensor matrix_set_diag(Tensor x, Tensor values) { return on_diagonal(values, x); }

constexpr Lowering kArrays[] = {
    {"SHAPE", unary<shape_of>, kNoInputs},
    {"RANK", unary<rank_of>, kNoInputs},
    {"RESHAPE", reshape_to},
    {"SQUEEZE", remove_axes},
    {"EXPAND_DIMS", binary<add_axis>},
    {"TRANSPOSE", binary<permute>},
    {"BROADCAST_TO", binary<broadcast>},
    {"BROADCAST_ARGS", binary<broadcast_shapes>, kNoInputs},
    {"TILE", binary<repeat_blocks>},
    {"FILL", binary<fill>},
    {"ZEROS_LIKE", unary<zeros_like>, kNoInputs},
    {"RANGE", range},
    {"ONE_HOT", encode_one_hot},
    {"MATRIX_DIAG", unary<matrix_diag>},
    {"MATRIX_SET_DIAG", binary<matrix_set_diag>},

    {"SLICE", [](const TfliteNode& n) { return slice_block(n.input(0), n.input(1), n.input(2)); }},
    {"STRIDED_SLICE", slice_by_masks},
    {"DYNAMIC_UPDATE_SLICE", update_slice},
    {"CONCATENATION", join_along_axis},
    {"PACK", [](const TfliteNode& n) { return stack(operands_of(n), n.integer("axis")); }},
    {"UNPACK", unpack},
    {"SPLIT", split_evenly},
    {"SPLIT_V", split_unevenly},
    {"REVERSE_V2", binary<reverse>},
    {"REVERSE_SEQUENCE", reverse_steps},

    {"PAD PADV2", pad_with_constant},
    {"MIRROR_PAD", mirror_pad},
    {"SPACE_TO_BATCH_ND", pad_to_batch},
    {"BATCH_TO_SPACE_ND", crop_from_batch},
    {"SPACE_TO_DEPTH", move_blocks<space_to_depth>},
    {"DEPTH_TO_SPACE", move_blocks<depth_to_space>},

    {"GATHER", gather, kAllInputs, {0}},
    {"EMBEDDING_LOOKUP", binary<look_up>, kAllInputs, {1}},
    {"GATHER_ND", binary<gather_at>},
    {"SCATTER_ND", scatter_into_zeros},
    {"SPARSE_TO_DENSE", sparse_to_dense},
    {"SEGMENT_SUM UNSORTED_SEGMENT_SUM", segments<Combine::add>},
    {"UNSORTED_SEGMENT_PROD", segments<Combine::multiply>},
    {"UNSORTED_SEGMENT_MAX", segments<Combine::maximum>},
    {"UNSORTED_SEGMENT_MIN", segments<Combine::minimum>},
    {"WHERE", unary<argwhere>, kNoInputs},
    {"UNIQUE", distinct},
};

}  // namespace

Lowerings array_lowerings() { return kArrays; }

}  // namespace regraft::tflite
