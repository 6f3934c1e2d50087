#include "formats/tf/lower/common.h"

#include <limits>

namespace regraft::tf {

using namespace ops;

namespace {

Array extreme_value(DType dtype, double sign) {
  // Integers saturate.
  double largest = std::numeric_limits<double>::max();
  if (dtype == DType::float32) largest = std::numeric_limits<float>::max();
  if (dtype == DType::float16) largest = 65504;
  if (dtype == DType::bfloat16) largest = 0x1.fep127;
  return Array::scalar(sign * largest).cast(dtype);
}

}  // namespace

Tensor with_rank(Tensor x, int rank, std::string_view what) {
  if (x.rank() != rank) fail("{} must have rank {}, got {}", what, rank, x->type());
  return x;
}

Tensor scalar_index(Tensor operand) {
  const Tensor index = to_indices(graph_of(operand), operand);
  return index.has_rank() && index.rank() == 0 ? index : reshape(index, Shape{});
}

int64_t constant_integer(Tensor operand, std::string_view what) {
  const Shape values = constant_integers(operand, what);
  if (values.size() != 1) fail("{} must be one integer, got {}", what, values);
  return values[0];
}

Tensor checked_indices(Tensor indices) {
  const Tensor wide = to_indices(graph_of(indices), indices);
  const Tensor valid = wide >= 0;
  return require(wide, wide.rank() == 0 ? valid : all(valid), "an index is negative");
}

std::vector<Operand> to_operands(const Tensors& list) {
  if (list.empty()) fail("expected at least one tensor");
  return {list.begin(), list.end()};
}

Array lowest_value(DType dtype) { return extreme_value(dtype, -1); }
Array highest_value(DType dtype) { return extreme_value(dtype, 1); }

Tensor as_index_type(const TfNode& n, Tensor x, std::string_view attribute, DType fallback) {
  return to_tensor(n.graph(), x, n.dtype(attribute, fallback));
}

Tensor truth_of(Tensor x) { return x.rank() == 0 ? to_tensor(graph_of(x), x, DType::boolean) : prod(shape_of(x)) > 0; }

Tensor flatten(Tensor x) { return x.rank() == 1 ? x : merge_axes(x, 0, x.rank()); }

Tensor extend_to_rank(Tensor x, int rank) { return x.rank() < rank ? expand_dims(x, axis_range(x.rank(), rank)) : x; }

Tensor compress(Tensor x, Tensor mask) { return take(x, squeeze(argwhere(mask), {1})); }

Tensor count_of_ids(Tensor ids) { return maximum(max(ids), -1) + 1; }

Tensor occurrences(Tensor ids, Tensor count) {
  return put(full(graph_of(ids), {count}, 0, DType::int64), ids, ones_like(ids), 0, Combine::add);
}

Tensor insertion_points(Tensor sorted, Tensor values, bool after_ties) {
  const Tensor order = argsort(after_ties ? concatenate({sorted, values}, 1) : concatenate({values, sorted}, 1), 1);
  const Tensor count = dim_of(values, 1);
  const Tensor first_value = after_ties ? dim_of(sorted, 1) : zeros_like(count);
  const Tensor passed = cumsum((order < first_value) | (order >= first_value + count), 1);
  const Tensor unsorted = put_along_axis(zeros_like(order), order, passed, 1, Combine::replace);
  return slice(unsorted, {first_value}, {first_value + count}, {1});
}

Tensors pack_rows_sparsely(Tensor x, Tensor kept) {
  const Tensor coordinates = argwhere(kept);
  const Tensor places = gather_nd(cumsum(kept, -1) - 1, coordinates);
  return {concatenate({slice(coordinates, {0}, {-1}, {1}), expand_dims(places, {1})}, 1), gather_nd(x, coordinates),
          to_vector(graph_of(x), {dims_between(kept, 0, kept.rank() - 1), count_of_ids(places)})};
}

bool has_channels_first(const TfNode& n) {
  const std::string format = n.attr("data_format", "NHWC");
  if (format == "NCHW" || format == "NCDHW" || format == "CHANNELS_FIRST") return true;
  if (format == "NHWC" || format == "NDHWC" || format == "CHANNELS_LAST") return false;
  unsupported("the data format {} is not supported", quote(format));
}

Tensor to_channels_first(const TfNode& n, Tensor x) { return has_channels_first(n) ? x : moveaxis(x, -1, 1); }
Tensor from_channels_first(const TfNode& n, Tensor x) { return has_channels_first(n) ? x : moveaxis(x, 1, -1); }

Tensor shape_to_channels_first(const TfNode& n, Tensor shape, int rank) {
  if (!compatible(shape->type(), Type::of(shape.dtype(), {rank}))) {
    fail("expected a shape of {} sizes, got {}", rank, shape->type());
  }
  if (has_channels_first(n)) return shape;
  Axes order = axis_range(0, rank - 1);
  order.insert(order.begin() + 1, rank - 1);
  return take(shape, Array(order));
}

Shape spatial_entries(const TfNode& n, const Shape& list, int rank, std::string_view what, int64_t neutral) {
  if (rank < 3 || std::ssize(list) != rank) fail("expected {} for each of {} axes, got {}", what, rank, list);
  const bool channels_first = has_channels_first(n);
  if (list[0] != neutral || list[channels_first ? 1 : rank - 1] != neutral) {
    unsupported("{} along the batch or the channels are not supported, got {}", what, list);
  }
  const auto first = list.begin() + (channels_first ? 2 : 1);
  return {first, first + rank - 2};
}

Window window_of(const TfNode& n, const Shape& strides, int rank) {
  Window window{.strides = spatial_entries(n, strides, rank, "strides")};
  const auto padding = n.attr<std::string>("padding");
  if (padding == "SAME") {
    window.padding = Padding::same_upper;
  } else if (padding == "EXPLICIT") {
    const auto pairs = n.attr<Shape>("explicit_paddings");
    for (size_t i = 0; i < pairs.size(); ++i) (i % 2 == 0 ? window.before : window.after).push_back(pairs[i]);
    window.before = spatial_entries(n, window.before, rank, "paddings", 0);
    window.after = spatial_entries(n, window.after, rank, "paddings", 0);
  } else if (padding != "VALID") {
    unsupported("the padding {} is not supported", quote(padding));
  }
  return window;
}

}  // namespace regraft::tf
