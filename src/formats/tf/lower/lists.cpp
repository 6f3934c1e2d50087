// TensorLists, which are values.
#include "formats/tf/lower/lists.h"

#include <algorithm>

#include "formats/tf/lower/ragged.h"
#include "formats/tf/nodes.h"

namespace regraft::tf {

using namespace ops;

namespace {

bool is_constant(Tensor source, int64_t value) {
  const ir::Node& node = original_of(source)->producer();
  return node.role == ir::Role::constant && node.cell->read().to_integers() == Shape{value};
}

bool counts_up(Tensor source, Tensor positions) {
  if (const Array& known = positions->known()) return known.to_integers() == axis_range(0, known.size());
  const ir::Node& range = original_of(source)->producer();
  return is_op(range, "Range") && range.inputs().size() == 3 && is_constant(range.input(0), 0) &&
         is_constant(range.input(2), 1);
}

/// An operand has -1 for an unknown size, and is the scalar -1 for an unknown rank.
PartialShape to_element_shape(Tensor operand) {
  std::optional<Dims> sizes = operand->facts().symbolic_elements();
  if (!sizes || operand.rank() == 0) return std::nullopt;
  for (Dim& size : *sizes) {
    if (!size.is_static() || size.size() < 0) size = Dim::unknown();
  }
  return sizes;
}

/// When TensorFlow differentiates nested loops it saves lists in lists, which the forward pass does not need.
Tensor list_input(const TfNode& n) {
  if (!n.input(0)->type().is_list()) unsupported("lists of lists, of handles or of strings are not supported");
  return n.input(0);
}

Tensor make_list(const TfNode& n, Tensor length) {
  const auto dtype = n.attr<DType>("element_dtype");
  if (dtype == DType::unknown || dtype == DType::string) return to_tensor(n.graph(), 0, DType::boolean);
  return new_list(length, dtype, to_element_shape(n.input(0)));
}

Tensor empty_list(const TfNode& n) { return make_list(n, to_indices(n.graph(), 0)); }

/// The only variants that a list can hold are ragged tensors, whose declared shape says nothing of how they are stored.
bool holds_variants(const TfNode& n) { return n.attr<DType>("element_dtype") == DType::unknown; }

Tensor reserve(const TfNode& n) {
  return holds_variants(n) ? list_new(n.input(1), kVariantDType) : make_list(n, n.input(1));
}
Tensor from_tensor(const TfNode& n) { return is_batch_of_variants(n, 0) ? n.input(0) : list_unstack(n.input(0)); }
Tensor length(const TfNode& n) { return cast(list_size(list_input(n)), DType::int32); }

Tensor resize_list(const TfNode& n) { return list_grow(list_input(n), n.input(1) - list_size(n.input(0))); }

Tensor element_shape(const TfNode& n) {
  const PartialShape shape = list_input(n).shape();
  Shape sizes;
  for (const Dim& size : shape.value_or(Dims())) sizes.push_back(size.is_static() ? size.size() : -1);
  return to_tensor(n.graph(), shape ? Array(sizes) : Array::scalar(-1), n.dtype("shape_type"));
}

/// The list in input 0, for an op that reads it and expects elements of the shape in another input.
Tensor readable(const TfNode& n, int shape_input) {
  return expect_elements(list_input(n), to_element_shape(n.input(shape_input)));
}

/// A list to which nothing has been written is the gradient of one, and is read with the exact shape of an element.
Tensor exact_shape(const TfNode& n, int shape_input) {
  const Tensor shape = n.input(shape_input);
  return n.input(0).has_rank() || shape->known() || shape.rank() != 1 ? Tensor() : shape;
}

Tensor get_item(const TfNode& n) { return list_get(readable(n, 2), checked_indices(n.input(1)), exact_shape(n, 2)); }

Tensor set_item(const TfNode& n) {
  const bool grows = n.attr("resize_if_index_out_of_bounds", false);
  return list_set(grows ? grow_to(list_input(n), n.input(1) + 1) : list_input(n), checked_indices(n.input(1)),
                  n.input(2));
}

Tensor push_back(const TfNode& n) {
  return n.input(0)->type().is_list() ? list_push(n.input(0), n.input(1)) : n.input(0);
}

Tensors pop_back(const TfNode& n) {
  const Tensor last = list_get(readable(n, 1), -1, exact_shape(n, 1));
  return {list_grow(n.input(0), -1), last};
}

Tensor stack_list(const TfNode& n) {
  if (holds_variants(n)) return list_input(n);
  const Tensor stacked = list_stack(readable(n, 1), exact_shape(n, 1));
  const int64_t count = n.attr("num_elements", -1);
  if (count < 0) return stacked;
  require(stacked, equal(dim_of(stacked, 0), count), text("the list does not have {} elements", count));
  return reshape(stacked, {count, dims_between(stacked, 1, stacked.rank())});
}

Tensor gather_list(const TfNode& n) { return list_stack(Positions(n, 1).pick(readable(n, 2)), exact_shape(n, 2)); }

Tensor scatter_into(const TfNode& n, Tensor list, int rows_input) {
  const Positions positions(n, rows_input + 1);
  return positions.fill(grow_to(list, positions.end()), list_unstack(n.input(rows_input)), false);
}

Tensor scatter_list(const TfNode& n) {
  const Tensor count = n.inputs().size() > 3 ? maximum(n.input(3), 0) : to_indices(n.graph(), 0);
  return scatter_into(n, list_new(count, n.input(0).dtype()), 0);
}

Tensor scatter_into_existing(const TfNode& n) { return scatter_into(n, list_input(n), 1); }
Tensors concat_list(const TfNode& n) { return concatenate_with_lengths(list_input(n)); }
Tensor split_tensor(const TfNode& n) { return list_split(n.input(0), n.input(2), 0); }

constexpr Lowering kLists[] = {
    {"EmptyTensorList", empty_list, kNoInputs},
    {"TensorListReserve", reserve, kNoInputs},
    {"TensorListFromTensor", from_tensor},
    {"TensorListLength", length, kNoInputs},
    {"TensorListResize", resize_list},
    {"TensorListElementShape", element_shape, kNoInputs},
    {"TensorListGetItem", get_item},
    {"TensorListSetItem", set_item},
    {"TensorListPushBack", push_back},
    {"TensorListPopBack", pop_back, kAllInputs, "output_handle tensor"},
    {"TensorListStack", stack_list},
    {"TensorListGather", gather_list},
    {"TensorListScatter TensorListScatterV2", scatter_list},
    {"TensorListScatterIntoExistingList", scatter_into_existing},
    {"TensorListConcat TensorListConcatV2", concat_list, kAllInputs, "tensor lengths"},
    {"TensorListSplit", split_tensor},
};

}  // namespace

Tensor new_list(Tensor length, DType dtype, const PartialShape& element_shape) {
  return list_new(length, dtype, Type{dtype, element_shape}.is_static() ? element_shape : PartialShape());
}

Tensor expect_elements(Tensor list, const PartialShape& element_shape) {
  if (list.has_rank() || !element_shape) return list;
  return list_splice(list, 0, list_new(to_indices(graph_of(list), 0), list.dtype(), element_shape), 0, 0);
}

Tensor grow_to(Tensor list, Tensor length) { return list_grow(list, maximum(length - list_size(list), 0)); }

Positions::Positions(const TfNode& n, int input)
    : positions_(to_vector(n.graph(), n.input(input))),
      count_(dim_of(positions_, 0)),
      counts_up_(counts_up(n.source().input(input), positions_)) {
  if (!counts_up_) checked_indices(positions_);
}

Tensor Positions::end() const { return counts_up_ ? count_ : max(concatenate({positions_ + 1, Array(Shape{0})})); }

Tensor Positions::pick(Tensor list) const {
  if (counts_up_ && *list->type().length == positions_->type().dim(0)) return list;
  const Tensor holes = list_new(count_, list.dtype(), list.shape());
  if (counts_up_) return list_splice(holes, 0, list, 0, count_);
  return repeat(count_, {holes}, [&](Tensor i, const Tensors& picked) -> Tensors {
    return {list_splice(picked[0], i, list, take(positions_, i), 1)};
  })[0];
}

Tensor Positions::fill(Tensor list, Tensor source, bool accumulate) const {
  require(list, equal(list_size(source), count_), "the numbers of indices and of elements differ");
  if (counts_up_) return list_splice(list, 0, source, 0, count_, accumulate);
  return repeat(count_, {list}, [&](Tensor i, const Tensors& filled) -> Tensors {
    return {list_splice(filled[0], take(positions_, i), source, i, 1, accumulate)};
  })[0];
}

Tensors concatenate_with_lengths(Tensor list) {
  const Tensor count = list_size(list);
  const auto measure = [&](Tensor i, const Tensors& lengths) -> Tensors {
    return {list_set(lengths[0], i, dim_of(list_get(list, i), 0))};
  };
  return {list_concatenate(list, 0), list_stack(repeat(count, {list_new(count, DType::int64, Dims())}, measure)[0])};
}

Lowerings list_lowerings() { return kLists; }

}  // namespace regraft::tf
