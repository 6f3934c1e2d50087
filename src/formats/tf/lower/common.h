#pragma once

#include "formats/tf/lower/table.h"
#include "nn/all.h"

// What several families of lowerings need.
namespace regraft::tf {

template <Tensor (*Function)(Tensor)>
Tensor unary(const TfNode& n) {
  return Function(n.input(0));
}

template <auto Function>
Tensor binary(const TfNode& n) {
  return Function(n.input(0), n.input(1));
}

// Operands.

/// A one-element operand as an int64 scalar.
Tensor scalar_index(Tensor operand);
/// The list's operands, which must not be none.
std::vector<ops::Operand> to_operands(const Tensors& list);

// Idioms.

/// As `x` in the integer dtype that an attribute names.
Tensor as_index_type(const TfNode& n, Tensor x, std::string_view attribute, DType fallback = DType::int32);
/// A scalar holds unless it is zero, and any other tensor unless it is empty.
Tensor truth_of(Tensor x);
/// One more than the largest of a vector of int64 ids, or 0 if there are none.
Tensor count_of_ids(Tensor ids);
/// For each value, how many elements of its sorted row come before it. Ties go before it only if `after_ties`.
Tensor insertion_points(Tensor sorted, Tensor values, bool after_ties);
/// The coordinates, values and shape of a sparse tensor whose rows have the kept elements of `x`'s, without gaps.
Tensors pack_rows_sparsely(Tensor x, Tensor kept);

// Random numbers.

/// A new random key for each run, from the attributes `seed` and `seed2`.
Tensor key_of_run(const TfNode& n);

// Images.

/// Whether `data_format` puts the channels straight after the batch. By default they are last.
bool has_channels_first(const TfNode& n);
inline int64_t channel_axis(const TfNode& n) { return has_channels_first(n) ? 1 : -1; }
/// From the node's data format to that of core ops, and back.
Tensor to_channels_first(const TfNode& n, Tensor x);
Tensor from_channels_first(const TfNode& n, Tensor x);
/// Reorders a shape in the node's data format as `to_channels_first` would.
Tensor shape_to_channels_first(const TfNode& n, Tensor shape, int rank);
/// The spatial entries of a list that has one for each axis. Those for the batch and the channels must be `neutral`.
Shape spatial_entries(const TfNode& n, const Shape& list, int rank, std::string_view what, int64_t neutral = 1);
/// The window that `strides` and the attributes `padding` and `explicit_paddings` describe.
ops::Window window_of(const TfNode& n, const Shape& strides, int rank);

}  // namespace regraft::tf
