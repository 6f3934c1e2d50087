#include "core/list.h"

#include "core/control_flow.h"
#include "core/shape.h"
#include "onnx/raise/sequence.h"
#include "onnx/raise/table.h"

namespace regraft::onnx {
namespace {

using namespace ops;

constexpr int kHoleRank = 8;

Type scalar_index() { return Type::of(DType::int64, {}); }
Type resized(Tensor list) { return {list.dtype(), list.shape(), Dim::unknown()}; }

Tensor empty_like(Tensor list) {
  const Type type{list.dtype(), {}, 0};
  return standard_many(graph_of(list), "SequenceEmpty", {}, {type}, {{"dtype", list.dtype()}})[0];
}

/// An element or a hole, so not even its rank is known.
Tensor entry_at(Tensor list, Tensor position) { return standard("SequenceAt", {list, position}, {list.dtype()}); }
Tensor append(Tensor list, Tensor entry) { return standard("SequenceInsert", {list, entry}, resized(list)); }
Tensor drop_last(Tensor list) { return standard("SequenceErase", {list}, resized(list)); }
Tensor hole_for(Tensor list) { return constant(graph_of(list), Array::zeros(list.dtype(), Shape(kHoleRank))); }

Tensor replace_entry(Tensor list, Tensor position, Tensor entry) {
  position = from_start(position, list_size(list));
  return standard("SequenceInsert", {standard("SequenceErase", {list, position}, resized(list)), entry, position},
                  list->type());
}

Tensor sizes_of(Tensor entry) { return standard("Shape", {entry}, {DType::int64, Dims{Dim::unknown()}}); }
Tensor count_of(Tensor entry) { return standard("Size", {entry}, scalar_index()); }
Tensor is_hole(Tensor entry) { return equal(count_of(sizes_of(entry)), kHoleRank) & equal(count_of(entry), 0); }

/// All zeros for a hole.
Tensor shape_of_entry(Tensor entry, int rank) {
  return take(concatenate({sizes_of(entry), Array(Shape(rank))}), Array(axis_range(0, rank)));
}

/// Padding fills a hole and leaves an element as it is, with no need for a branch.
Tensor or_zeros(Tensor entry, Tensor shape) {
  const Tensor flat =
      standard("Reshape", {entry, vector_of(graph_of(entry), {-1})}, {entry.dtype(), Dims{Dim::unknown()}});
  return reshape(pad(flat, {0}, {prod(shape) - count_of(entry)}), shape);
}

Tensor times(Tensor count, Tensor state, const std::function<Tensor(Tensor trip, Tensor state)>& step) {
  if (const std::optional<Shape> known = known_integers(count); known && (*known)[0] <= 1) {
    return (*known)[0] == 1 ? step(to_indices(graph_of(count), 0), state) : state;
  }
  return repeat(count, {state}, [&](Tensor trip, const Tensors& now) { return Tensors{step(trip, now[0])}; })[0];
}

/// The static sizes of the elements, with 0 for the others.
Shape least_shape(Tensor list) {
  Shape shape;
  for (const Dim& size : list->type().dims()) shape.push_back(size.is_static() ? size.size() : 0);
  return shape;
}

bool has_static_elements(Tensor list) { return Type{list.dtype(), list.shape()}.is_static(); }

/// What a hole reads as if nothing says: the shape of the other elements.
Tensor common_shape(Tensor list) {
  const Tensor least = vector_of(graph_of(list), least_shape(list));
  if (has_static_elements(list)) return least;
  return times(list_size(list), least,
               [&](Tensor i, Tensor shape) { return maximum(shape, shape_of_entry(entry_at(list, i), list.rank())); });
}

Tensor unstack(const CoreNode& n, Tensor x) {
  constexpr Dtypes kSplit = kNumbers | Dtypes{DType::boolean};
  if (kSplit.contains(x.dtype())) return n.as("SplitToSequence", {x}, {{"keepdims", false}});
  return times(dim_of(x, 0), empty_like(x), [&](Tensor i, Tensor list) { return append(list, take(x, i)); });
}

Tensor raise_new(const CoreNode& n) {
  const Tensor like = n.node().output();
  if (known_integers(n.input(0)) == Shape{0}) return empty_like(like);
  return unstack(n, zeros({n.input(0), Array(Shape(kHoleRank))}, like));
}

Tensor raise_grow(const CoreNode& n) {
  const Tensor count = n.input(1);
  const Tensor longer = times(count, n.input(0), [](Tensor, Tensor list) { return append(list, hole_for(list)); });
  return is_nonnegative(count) ? longer : times(-count, longer, [](Tensor, Tensor list) { return drop_last(list); });
}

Tensor raise_set(const CoreNode& n) {
  Tensor element = n.input(2);
  if (n.params<ListWrite>().accumulate)
    element = or_zeros(entry_at(n.input(0), n.input(1)), shape_of(element)) + element;
  return replace_entry(n.input(0), n.input(1), element);
}

Tensor raise_splice(const CoreNode& n) {
  const Tensor source = n.input(2);
  const Tensor at = from_start(n.input(1), list_size(n.input(0)));
  const Tensor from = from_start(n.input(3), list_size(source));
  const bool accumulate = n.params<ListWrite>().accumulate;
  // Nothing was ever written to it.
  if (accumulate && !source.has_rank()) return n.input(0);
  return times(n.input(4), n.input(0), [&](Tensor i, Tensor list) {
    const Tensor entry = entry_at(source, from + i);
    if (!accumulate) return replace_entry(list, at + i, entry);
    const Tensor old = entry_at(list, at + i);
    const auto sum = [&] {
      const Tensor shape = shape_of_entry(entry, source.rank());
      return Tensors{replace_entry(list, at + i, or_zeros(old, shape) + or_zeros(entry, shape))};
    };
    return cond(
        is_hole(entry), [&] { return Tensors{list}; }, sum)[0];
  });
}

constexpr Raising kLists[] = {
    {&list_new_op, raise_new, kPlain},
    {&list_size_op, "SequenceLength", kPlain},
    {&list_grow_op, raise_grow, kPlain},
    {&list_get_op, [](const CoreNode& n) { return read_element(n, Holes::possible); }, kPlain},
    {&list_set_op, raise_set, kPlain},
    {&list_splice_op, raise_splice, kPlain},
    {&list_stack_op, [](const CoreNode& n) { return stack_elements(n, Holes::possible); }, kPlain},
    {&list_unstack_op, [](const CoreNode& n) { return unstack(n, n.input(0)); }, kPlain},
};

}  // namespace

Tensor read_element(const CoreNode& n, Holes holes) {
  const Tensor list = n.input(0);
  if (holes == Holes::none) return n.as("SequenceAt", {list, n.input(1)});
  const Tensor entry = entry_at(list, n.input(1));
  if (n.count() > 2) return or_zeros(entry, n.input(2));
  if (has_static_elements(list)) return or_zeros(entry, common_shape(list));
  const Tensors shape = cond(
      is_hole(entry), [&] { return Tensors{common_shape(list)}; },
      [&] { return Tensors{shape_of_entry(entry, list.rank())}; });
  return or_zeros(entry, shape[0]);
}

Tensor copy_sequence(Tensor list, int opset) {
  return opset >= 14 ? standard("Identity", {list}, list->type()) : drop_last(append(list, hole_for(list)));
}

Tensor fill_holes(Tensor list, Tensor shape) {
  if (!shape) shape = common_shape(list);
  return times(list_size(list), empty_like(list),
               [&](Tensor i, Tensor filled) { return append(filled, or_zeros(entry_at(list, i), shape)); });
}

Tensor stack_elements(const CoreNode& n, Holes holes) {
  const Tensor list = n.input(0);
  const Tensor shape = n.count() > 1 ? n.input(1) : Tensor();
  const auto stacked = [&] {
    const Tensor whole = holes == Holes::none ? list : fill_holes(list, shape);
    return Tensors{n.as("ConcatFromSequence", {whole}, {{"axis", int64_t{0}}, {"new_axis", true}})};
  };
  // ONNX cannot join no tensors at all.
  const auto empty = [&] { return Tensors{zeros({0, shape ? shape : vector_of(n.graph(), least_shape(list))}, list)}; };
  return cond(list_size(list) > 0, stacked, empty)[0];
}

Raisings list_raisings() { return kLists; }

}  // namespace regraft::onnx
