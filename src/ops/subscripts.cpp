// NumPy's indexing rules, in terms of slice, take and gather_nd.
#include <algorithm>

#include "ops/control_flow.h"
#include "ops/indexing.h"
#include "ops/shape.h"
#include "ops/slicing.h"

namespace regraft::ops {
namespace {

/// An axis that is indexed by integers.
struct ArrayIndex {
  int64_t axis;
  Tensor indices;
};

int rank_of(const Operand& operand) { return operand.literal() ? operand.literal().rank() : operand.tensor().rank(); }

bool is_mask(const Operand& operand) {
  return (operand.literal() ? operand.literal().dtype() : operand.tensor().dtype()) == DType::boolean;
}

/// How many axes of the indexed tensor a subscript uses up.
int axes_used(const Subscript& subscript) {
  const auto* operand = std::get_if<Operand>(&subscript);
  if (!operand) return std::holds_alternative<Slice>(subscript) ? 1 : 0;
  if (is_mask(*operand) && rank_of(*operand) == 0) unsupported("indexing with a scalar boolean is not supported");
  return is_mask(*operand) ? rank_of(*operand) : 1;
}

Tensor apply_slice(Tensor x, const Slice& range, int64_t axis) {
  if (!range.start && !range.stop && range.step == 1) return x;
  const bool forwards = range.step > 0;
  return slice(x, {range.start.value_or(forwards ? 0 : kPastEnd)},
               {range.stop.value_or(forwards ? kPastEnd : kBeforeStart)}, {axis}, {range.step});
}

/// The index arrays broadcast together. Their axes go where the indexed ones were if those are `adjacent`, else first.
Tensor apply_array_indices(Tensor x, const std::vector<ArrayIndex>& arrays, bool adjacent) {
  if (arrays.size() == 1) return take(x, arrays[0].indices, arrays[0].axis);
  Tensor together = arrays[0].indices;
  Axes order;
  for (const ArrayIndex& array : arrays) {
    together = together + array.indices;
    order.push_back(array.axis);
  }
  std::vector<Operand> coordinates;
  for (const ArrayIndex& array : arrays) coordinates.emplace_back(broadcast_to(array.indices, shape_of(together)));
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(arrays, axis, &ArrayIndex::axis) == 0) order.push_back(axis);
  }
  const Tensor gathered = gather_nd(transpose(x, order), stack(coordinates, -1));
  if (!adjacent) return gathered;
  order = axis_range(0, gathered.rank());
  std::rotate(order.begin(), order.begin() + together.rank(), order.begin() + together.rank() + arrays[0].axis);
  return transpose(gathered, order);
}

bool is_ellipsis(const Subscript& subscript) { return std::holds_alternative<Ellipsis>(subscript); }

/// An integer or a slice.
struct BasicIndex {
  int64_t axis;
  const Subscript* subscript;

  /// What is computed goes first. In a loop, `x[t, 1:]` then costs a row per iteration, and so does its gradient.
  int order() const {
    const auto is_computed = [](const std::optional<Operand>& bound) { return bound && !bound->literal(); };
    const auto* range = std::get_if<Slice>(subscript);
    if (!range) return std::get<Operand>(*subscript).literal() ? 2 : 0;
    return is_computed(range->start) || is_computed(range->stop) ? 1 : 3;
  }
};

/// With no arrays among the subscripts. An ellipsis stands for `unnamed` axes.
Tensor index_basic(Tensor x, const std::vector<Subscript>& subscripts, int unnamed) {
  std::vector<BasicIndex> indices;
  Axes new_axes;
  int64_t read = 0;
  int64_t written = 0;
  for (const Subscript& subscript : subscripts) {
    if (is_ellipsis(subscript)) {
      read += unnamed;
      written += unnamed;
    } else if (std::holds_alternative<NewAxis>(subscript)) {
      new_axes.push_back(written++);
    } else {
      indices.push_back({read++, &subscript});
      written += std::holds_alternative<Slice>(subscript) ? 1 : 0;
    }
  }
  std::ranges::stable_sort(indices, {}, &BasicIndex::order);
  for (const BasicIndex each : indices) {
    if (const auto* range = std::get_if<Slice>(each.subscript)) {
      x = apply_slice(x, *range, each.axis);
    } else {
      x = take(x, std::get<Operand>(*each.subscript), each.axis);
      for (BasicIndex& other : indices) other.axis -= other.axis > each.axis ? 1 : 0;
    }
  }
  return new_axes.empty() ? x : expand_dims(x, new_axes);
}

Tensor index_advanced(Tensor x, const std::vector<Subscript>& subscripts, int unnamed) {
  ir::Graph& graph = graph_of(x);
  std::vector<ArrayIndex> arrays;
  int runs_of_arrays = 0;
  bool in_run = false;
  int64_t axis = 0;
  for (const Subscript& subscript : subscripts) {
    const auto* operand = std::get_if<Operand>(&subscript);
    runs_of_arrays += operand && !in_run ? 1 : 0;
    in_run = operand != nullptr;
    if (is_ellipsis(subscript)) {
      axis += unnamed;
    } else if (std::holds_alternative<NewAxis>(subscript)) {
      x = expand_dims(x, {axis++});
    } else if (!operand) {
      x = apply_slice(x, std::get<Slice>(subscript), axis++);
    } else if (is_mask(*operand)) {
      const Tensor mask = to_tensor(graph, *operand, DType::boolean);
      x = require(x, all(equal(shape_of(mask), dims_between(x, axis, axis + mask.rank()))),
                  text("the mask {} does not fit {} at axis {}", mask->type(), x->type(), axis));
      const Tensor coordinates = argwhere(mask);
      for (int k = 0; k < mask.rank(); ++k) arrays.push_back({axis++, take(coordinates, k, 1)});
    } else {
      arrays.push_back({axis++, to_indices(graph, *operand)});
    }
  }
  return apply_array_indices(x, arrays, runs_of_arrays == 1);
}

Tensor index_ranked(Tensor x, const std::vector<Subscript>& subscripts) {
  int unnamed = x.rank();
  for (const Subscript& subscript : subscripts) unnamed -= axes_used(subscript);
  if (unnamed < 0) fail("too many indices for {}", x);
  if (std::ranges::count_if(subscripts, is_ellipsis) > 1) fail("an index can have only one ellipsis");
  const bool has_arrays = std::ranges::any_of(subscripts, [](const Subscript& subscript) {
    return std::holds_alternative<Operand>(subscript) && rank_of(std::get<Operand>(subscript)) > 0;
  });
  const Tensor result = has_arrays ? index_advanced(x, subscripts, unnamed) : index_basic(x, subscripts, unnamed);
  return result == x ? identity(x) : result;
}

/// The places in the subscripts that hold tensors.
std::vector<Operand*> tensors_in(std::vector<Subscript>& subscripts) {
  std::vector<Operand*> found;
  for (Subscript& subscript : subscripts) {
    if (auto* operand = std::get_if<Operand>(&subscript)) found.push_back(operand);
    auto* range = std::get_if<Slice>(&subscript);
    if (range && range->start) found.push_back(&*range->start);
    if (range && range->stop) found.push_back(&*range->stop);
  }
  std::erase_if(found, [](const Operand* operand) { return static_cast<bool>(operand->literal()); });
  return found;
}

}  // namespace

Tensor index(Tensor x, const std::vector<Subscript>& subscripts) {
  std::vector<Subscript> pattern = subscripts;
  Tensors inputs{x};
  for (const Operand* operand : tensors_in(pattern)) inputs.push_back(operand->tensor());
  return when_ranked("index", inputs, x.dtype(), [pattern](const Tensors& in) {
    std::vector<Subscript> filled = pattern;
    auto next = in.begin();
    for (Operand* operand : tensors_in(filled)) *operand = *++next;
    return index_ranked(in[0], filled);
  });
}

}  // namespace regraft::ops
