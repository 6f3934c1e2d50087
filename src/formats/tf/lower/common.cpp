#include "formats/tf/lower/common.h"

namespace regraft::tf {

using namespace ops;

Tensor scalar_index(Tensor operand) { return to_scalar(to_indices(graph_of(operand), operand)); }

std::vector<Operand> to_operands(const Tensors& list) {
  if (list.empty()) fail("expected at least one tensor");
  return {list.begin(), list.end()};
}

Tensor as_index_type(const TfNode& n, Tensor x, std::string_view attribute, DType fallback) {
  return to_tensor(n.graph(), x, n.dtype(attribute, fallback));
}

Tensor truth_of(Tensor x) { return x.rank() == 0 ? to_tensor(graph_of(x), x, DType::boolean) : prod(shape_of(x)) > 0; }

Tensor count_of_ids(Tensor ids) { return maximum(max(ids), -1) + 1; }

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
