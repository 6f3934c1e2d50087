#include "ops/list.h"

#include "formats/onnx/raise/list.h"
#include "formats/onnx/raise/table.h"
#include "ops/control_flow.h"
#include "ops/shape.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// A list still has no rank only if nothing is ever written to it or read from it, and then any will do.
int rank_of(Tensor list) { return list.has_rank() ? list.rank() : 0; }
Type resized(Tensor list) { return {list.dtype(), list.shape(), Dim::unknown()}; }

Tensor empty_like(Tensor list) {
  const Type type{list.dtype(), {}, 0};
  return standard_many(graph_of(list), "SequenceEmpty", {}, {type}, {{"dtype", list.dtype()}})[0];
}

/// An element or a hole.
Tensor entry_at(Tensor list, Tensor position) {
  return standard("SequenceAt", {list, position}, {list.dtype(), Dims(rank_of(list), Dim::unknown())});
}

Tensor append(Tensor list, Tensor entry) { return standard("SequenceInsert", {list, entry}, resized(list)); }
Tensor drop_last(Tensor list) { return standard("SequenceErase", {list}, resized(list)); }
Tensor hole_for(Tensor list) { return constant(graph_of(list), Array::zeros(list.dtype(), Shape(rank_of(list)))); }

Tensor replace_entry(Tensor list, Tensor position, Tensor entry) {
  position = from_start(position, list_size(list));
  return standard("SequenceInsert", {standard("SequenceErase", {list, position}, resized(list)), entry, position},
                  list->type());
}

/// Padding fills a hole and leaves an element as it is, with no need for a branch.
Tensor or_zeros(Tensor entry, Tensor shape) { return pad(entry, Shape(entry.rank()), shape - shape_of(entry)); }

Tensor times(Tensor count, Tensor state, const std::function<Tensor(Tensor iteration, Tensor state)>& step) {
  if (const std::optional<Shape> known = known_integers(count); known && (*known)[0] <= 1) {
    return (*known)[0] == 1 ? step(to_indices(graph_of(count), 0), state) : state;
  }
  return repeat(count, {state},
                [&](Tensor iteration, const Tensors& now) { return Tensors{step(iteration, now[0])}; })[0];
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
               [&](Tensor i, Tensor shape) { return maximum(shape, shape_of(entry_at(list, i))); });
}

Tensor unstack(const CoreNode& n, Tensor x) {
  constexpr Dtypes kSplit = kNumbers | Dtypes{DType::boolean};
  if (kSplit.contains(x.dtype())) return n.as("SplitToSequence", {x}, {{"keepdims", false}});
  return times(dim_of(x, 0), empty_like(x), [&](Tensor i, Tensor list) { return append(list, take(x, i)); });
}

Tensor raise_new(const CoreNode& n) {
  const Tensor like = n.node().output();
  if (known_integers(n.input(0)) == Shape{0}) return empty_like(like);
  return unstack(n, zeros({n.input(0), Array(Shape(rank_of(like)))}, like));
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
  return times(n.input(4), n.input(0), [&](Tensor i, Tensor list) {
    const Tensor entry = entry_at(source, from + i);
    if (!accumulate) return replace_entry(list, at + i, entry);
    const Tensor old = entry_at(list, at + i);
    const Tensor shape = maximum(shape_of(old), shape_of(entry));
    return replace_entry(list, at + i, or_zeros(old, shape) + or_zeros(entry, shape));
  });
}

constexpr Raising kListRaisings[] = {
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
  // Among vectors of several lengths, an empty one is more likely an element than a hole.
  if (entry.rank() == 1) return n.as("SequenceAt", {list, n.input(1)});
  const auto others = [&] { return Tensors{common_shape(list)}; };
  return or_zeros(entry, cond(
                             sum(shape_of(entry)) > 0, [&] { return Tensors{shape_of(entry)}; }, others)[0]);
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

Raisings list_raisings() { return kListRaisings; }

}  // namespace regraft::onnx
