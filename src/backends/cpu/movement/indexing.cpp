// Kernels that read or write at computed positions. They check every index first, so a bad one changes nothing.
#include "ops/indexing.h"

#include <utility>

#include "array/index_math.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/movement/strided.h"
#include "backends/cpu/reduction/combine.h"
#include "backends/cpu/reduction/reduction.h"

namespace regraft::cpu {
namespace {

// What a scattered access costs, next to a simple operation on one element.
constexpr int64_t kAccessCost = 4 * kScalarCost;

/// Operand 1, checked against the size of the axis.
const int64_t* checked_indices(const Buffers& buffers, int64_t count, int64_t size) {
  const auto* indices = buffers.in<int64_t>(1);
  // Without a branch, this is vectorised.
  int64_t signs = 0;
  for (int64_t i = 0; i < count; ++i)
    signs |= static_cast<int64_t>((size + static_cast<uint64_t>(indices[i])) |
                                  (size - 1 - static_cast<uint64_t>(indices[i])));
  for (int64_t i = 0; signs < 0 && i < count; ++i) checked_index(indices[i], size);
  return indices;
}

int64_t wrap(int64_t index, int64_t size) { return index < 0 ? index + size : index; }

/// The rows that `take` and `put` address: `count` of them in each of the outer matrices.
struct Rows {
  AxisView view;
  int64_t count;

  Rows(const KernelRequest& request, int axis)
      : view(AxisView::of(request.shape(), axis)), count(element_count(request.shape(1))) {}
};

/// The elements that `take_along_axis` and `put_along_axis` address.
struct Elements {
  /// From the indices to the array, whose stride along the axis is left out.
  std::vector<Stride> axes;
  /// The innermost of those.
  Stride run;
  AxisView array;
  AxisView indices;
  int64_t count;

  Elements(const KernelRequest& request, int axis)
      : array(AxisView::of(request.shape(), axis)),
        indices(AxisView::of(request.shape(1), axis)),
        count(element_count(request.shape(1))) {
    Placement to = Placement::dense(request.shape());
    to.strides[axis] = 0;
    axes = collapse(request.shape(1), Placement::dense(request.shape(1)), to);
    if (axes.empty()) return;
    run = axes.back();
    axes.pop_back();
  }

  /// Calls `body(position among the indices, position in the array)`.
  template <class Body>
  void visit(const int64_t* chosen, int64_t begin, int64_t end, const Body& body) const {
    if (begin == end) return;
    walk(axes, begin / run.size, divide_up(end, run.size), [&](int64_t first, int64_t offset, const Position&) {
      const int64_t size = array.size;
      const int64_t inner = array.inner;
      const int64_t step = run.to;
      const int64_t stop = std::min(first + run.size, end);
      for (int64_t i = std::max(first, begin); i < stop; ++i)
        body(i, offset + (i - first) * step + wrap(chosen[i], size) * inner);
    });
  }
};

/// The positions in the longest run of consecutive indices. In a padding by copies, that is nearly all of them.
std::pair<int64_t, int64_t> longest_run(const int64_t* indices, int64_t count) {
  std::pair<int64_t, int64_t> longest;
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    for (++end; end < count && indices[end] == indices[end - 1] + 1 && indices[end] != 0;) ++end;
    if (end - begin > longest.second - longest.first) longest = {begin, end};
  }
  return longest;
}

template <class T>
void take_rows(const Rows& rows, const int64_t* indices, const T* x, T* out) {
  // The search pays only if many matrices share it.
  const auto run = longest_run(indices, rows.view.outer < 16 ? 0 : rows.count);
  parallel_for(rows.view.outer * rows.count, rows.view.inner + kAccessCost, [&](Range range) {
    const int64_t size = rows.view.size, inner = rows.view.inner, count = rows.count;
    for (int64_t matrix = range.begin / count; matrix * count < range.end; ++matrix) {
      const T* from = x + matrix * size * inner;
      T* to = out + matrix * count * inner;
      const auto take_singly = [&](int64_t begin, int64_t end) {
        if (inner == 1) {
          for (int64_t i = begin; i < end; ++i) to[i] = from[wrap(indices[i], size)];
        } else {
          for (int64_t i = begin; i < end; ++i) copy_run(from + wrap(indices[i], size) * inner, to + i * inner, inner);
        }
      };
      const int64_t first = std::max<int64_t>(range.begin - matrix * count, 0);
      const int64_t end = std::min(range.end - matrix * count, count);
      if ((run.second - run.first) * inner < 8 || run.first < first || run.second > end) {
        take_singly(first, end);
        continue;
      }
      take_singly(first, run.first);
      copy_run(from + wrap(indices[run.first], size) * inner, to + run.first * inner, (run.second - run.first) * inner);
      take_singly(run.second, end);
    }
  });
}

Kernel make_take(const KernelRequest& request) {
  const Rows rows(request, request.params<ops::OnAxis>().axis);
  return dispatch_width(request.dtype(), [&]<class T>(T) -> Kernel {
    return {[rows](const Buffers& buffers) {
      take_rows(rows, checked_indices(buffers, rows.count, rows.view.size), buffers.in<T>(), buffers.out<T>());
    }};
  });
}

Kernel make_take_along_axis(const KernelRequest& request) {
  const Elements elements(request, request.params<ops::OnAxis>().axis);
  return dispatch_width(request.dtype(), [&]<class T>(T) -> Kernel {
    return {[elements](const Buffers& buffers) {
      const int64_t* indices = checked_indices(buffers, elements.count, elements.array.size);
      parallel_for(elements.count, kAccessCost, [&, x = buffers.in<T>(), out = buffers.out<T>()](Range range) {
        elements.visit(indices, range.begin, range.end, [&](int64_t i, int64_t place) { out[i] = x[place]; });
      });
    }};
  });
}

struct Replace {
  template <class T>
  static T apply(T, T update) {
    return update;
  }
};

template <class Body>
auto dispatch_put(const KernelRequest& request, const Body& body) {
  const DType dtype = request.dtype();
  switch (request.params<ops::Put>().combine) {
    case ops::Combine::add: return dispatch_combine<Add>(dtype, body);
    case ops::Combine::multiply: return dispatch_combine<Multiply>(dtype, body);
    case ops::Combine::maximum: return dispatch_combine<Maximum>(dtype, body);
    case ops::Combine::minimum: return dispatch_combine<Minimum>(dtype, body);
    default: return dispatch_width(dtype, [&](auto element) { return body(Replace{}, element); });
  }
}

/// Threads share rows of this length by their columns, as they do those of the op that made the updates.
constexpr int64_t kLongRow = 4096;

/// Writes the updates to one of the parts of a matrix, in the order of the indices.
template <class Op, class T>
void put_rows(const Rows& rows, const Buffers& buffers, int64_t matrix, int64_t part, int64_t parts) {
  const auto [outer, size, inner] = rows.view;
  const auto share_of = [&](int64_t whole, bool is_shared) {
    return is_shared ? std::pair(whole * part / parts, whole * (part + 1) / parts) : std::pair(int64_t{0}, whole);
  };
  const auto [begin, end] = share_of(size, inner < kLongRow);
  const auto [left, right] = share_of(inner, inner >= kLongRow);
  const int64_t count = rows.count;
  const auto* indices = buffers.in<int64_t>(1);
  const T* __restrict from = buffers.in<T>(2) + matrix * count * inner;
  T* __restrict out = buffers.out<T>() + matrix * size * inner;
  if (inner == 1) {
    for (int64_t i = 0; i < count; ++i) {
      T& place = out[wrap(indices[i], size)];
      place = Op::apply(place, from[i]);
    }
    return;
  }
  for (int64_t i = 0; i < count; ++i, from += inner) {
    const int64_t row = wrap(indices[i], size);
    if (row < begin || row >= end) continue;
    for (int64_t j = left; j < right; ++j) out[row * inner + j] = Op::apply(out[row * inner + j], from[j]);
  }
}

Kernel make_put(const KernelRequest& request) {
  const Rows rows(request, request.params<ops::Put>().axis);
  const StridedCopy copy_base(request.dtype(), request.shape());
  const auto write = dispatch_put(request, []<class Op, class T>(Op, T) { return &put_rows<Op, T>; });
  const AxisView view = rows.view;
  // Threads that share a matrix each own some of its rows, and each reads all indices. Short rows are not worth that.
  constexpr int64_t kShortestSharedRow = 32;
  const int64_t work = rows.count * (view.inner < kLongRow ? view.inner + kScalarCost : view.inner * kScalarCost);
  const int64_t parts = view.inner < kShortestSharedRow ? 1 : divide_up(threads_for(view.outer * work, 1), view.outer);
  return {[=](const Buffers& buffers) {
    checked_indices(buffers, rows.count, view.size);
    copy_base(buffers);
    parallel_for(view.outer * parts, work / parts, [&](Range range) {
      for (int64_t item = range.begin; item < range.end; ++item)
        write(rows, buffers, item / parts, item % parts, parts);
    });
  }};
}

template <class Op, class T>
void put_elements(const Elements& elements, const Buffers& buffers, int64_t begin, int64_t end) {
  const T* updates = buffers.in<T>(2);
  T* out = buffers.out<T>();
  elements.visit(buffers.in<int64_t>(1), begin, end,
                 [&](int64_t i, int64_t place) { out[place] = Op::apply(out[place], updates[i]); });
}

Kernel make_put_along_axis(const KernelRequest& request) {
  const Elements elements(request, request.params<ops::Put>().axis);
  const StridedCopy copy_base(request.dtype(), request.shape());
  const auto write = dispatch_put(request, []<class Op, class T>(Op, T) { return &put_elements<Op, T>; });
  return {[=](const Buffers& buffers) {
    checked_indices(buffers, elements.count, elements.array.size);
    copy_base(buffers);
    // Only updates to different outer matrices are certain not to meet.
    const int64_t each = elements.indices.size * elements.indices.inner;
    parallel_for(elements.indices.outer, each * kAccessCost,
                 [&](Range range) { write(elements, buffers, range.begin * each, range.end * each); });
  }};
}

Kernel make_ravel_index(const KernelRequest& request) {
  return {[count = element_count(request.output_shape()), rank = request.shape().back()](const Buffers& buffers) {
    const auto* coordinate = buffers.in<int64_t>(0);
    const auto* sizes = buffers.in<int64_t>(1);
    for (int64_t i = 0; i < count; ++i) {
      int64_t offset = 0;
      for (int64_t k = 0; k < rank; ++k, ++coordinate) {
        offset = offset * sizes[k] + checked_index(*coordinate, sizes[k]);
      }
      buffers.out<int64_t>()[i] = offset;
    }
  }};
}

Kernel make_argwhere(const KernelRequest& request) {
  const Shape shape = request.shape();
  return {[shape, size = element_count(shape), count = request.output_shape()[0]](const Buffers& buffers) {
    const auto* mask = buffers.in<uint8_t>();
    const int64_t found = size - std::count(mask, mask + size, 0);
    if (found != count) fail("expected {} true elements, got {}", count, found);
    // The offsets come first, without a branch on the mask. They wait at the end of the result.
    const int64_t rank = std::ssize(shape);
    auto* row = buffers.out<int64_t>();
    int64_t* const offsets = row + (rank - 1) * found;
    for (int64_t i = 0, done = 0; done < found; done += mask[i++] != 0 ? 1 : 0) offsets[done] = i;
    for (int64_t i = 0; rank > 1 && i < found; ++i, row += rank) {
      int64_t rest = offsets[i];
      for (int64_t k = rank - 1; k > 0; --k) row[k] = std::exchange(rest, rest / shape[k]) % shape[k];
      row[0] = rest;
    }
  }};
}

constexpr KernelEntry kKernels[] = {
    {.op = &ops::take_op, .make = make_take, .only_moves = true},
    {.op = &ops::take_along_axis_op, .make = make_take_along_axis, .only_moves = true},
    {.op = &ops::put_op, .make = make_put, .in_place = true},
    {.op = &ops::put_along_axis_op, .make = make_put_along_axis, .in_place = true},
    {.op = &ops::ravel_index_op, .make = make_ravel_index},
    {.op = &ops::argwhere_op, .make = make_argwhere},
};

}  // namespace

KernelTable indexing_kernels() { return kKernels; }

}  // namespace regraft::cpu
