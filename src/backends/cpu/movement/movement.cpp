// Kernels that rearrange elements. Each one describes its blocks, and StridedCopy does the rest.
#include <algorithm>
#include <numeric>

#include "array/index_math.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/movement/strided.h"
#include "backends/cpu/parallel.h"
#include "nn/bitcast.h"
#include "ops/shape.h"
#include "ops/slicing.h"

namespace regraft::cpu {
namespace {

/// A copy from one of the operands into the output.
struct Move {
  size_t input;
  StridedCopy copy;
};

Kernel moving(std::vector<Move> moves) {
  return {[moves = std::move(moves)](const Buffers& buffers) {
    for (const Move& move : moves) move.copy(buffers.inputs[move.input], buffers.outputs[0]);
  }};
}

/// Fills the whole output from operand 0, read as `from` says.
Kernel reading(const KernelRequest& request, const Placement& from) {
  const Shape shape = request.output_shape();
  return {StridedCopy(request.dtype(), shape, from, Placement::dense(shape))};
}

Kernel make_transpose(const KernelRequest& request) {
  const Placement source = Placement::dense(request.shape());
  Placement from;
  for (const int64_t axis : request.params<ops::OnAxes>().axes) from.strides.push_back(source.strides[axis]);
  return reading(request, from);
}

Kernel make_broadcast_to(const KernelRequest& request) {
  Shape shape = request.shape();
  shape.insert(shape.begin(), request.output_shape().size() - shape.size(), 1);
  Placement from = Placement::dense(shape);
  for (size_t k = 0; k < shape.size(); ++k) {
    if (shape[k] == 1) from.strides[k] = 0;
  }
  return reading(request, from);
}

/// Where the slice lies in operand 0.
Placement sliced(const KernelRequest& request) {
  const auto& [axes, steps] = request.params<ops::Slicing>();
  const Shape shape = request.shape();
  const Shape starts = request.sizes(1);
  const Shape stops = request.sizes(2);
  Placement window = Placement::dense(shape);
  for (size_t i = 0; i < axes.size(); ++i) {
    const ops::SliceRange range = ops::resolve_slice(shape[axes[i]], starts[i], stops[i], steps[i]);
    window.offset += range.start.size() * window.strides[axes[i]];
    if (range.count.size() > 1) window.strides[axes[i]] *= steps[i];
  }
  return window;
}

Kernel make_slice(const KernelRequest& request) { return reading(request, sliced(request)); }

Kernel make_slice_add(const KernelRequest& request) {
  const Shape update = request.shape(3);
  const StridedCopy copy_base(request.dtype(), request.shape());
  const StridedCopy add(request.dtype(), update, Placement::dense(update), sliced(request), StridedCopy::Mode::add);
  return {[=](const Buffers& buffers) {
    copy_base(buffers);
    add(buffers.inputs[3], buffers.outputs[0]);
  }};
}

Kernel make_concatenate(const KernelRequest& request) {
  // A band of rows at a time stays in the cache, so that the result is written once, and in order.
  constexpr int64_t kBandElements = 4096;
  const Shape shape = request.output_shape();
  const int64_t rows = element_count({shape.begin(), shape.begin() + request.params<ops::OnAxis>().axis});
  const int64_t pitch = element_count(shape) / rows;
  Shape widths;
  for (size_t i = 0; i < request.inputs.size(); ++i) widths.push_back(element_count(request.shape(i)) / rows);
  const auto moves_of = [&](int64_t count) {
    std::vector<Move> moves;
    for (int64_t i = 0, offset = 0; i < std::ssize(widths); offset += widths[i++]) {
      moves.push_back(
          {static_cast<size_t>(i), {request.dtype(), {count, widths[i]}, {{widths[i], 1}}, {{pitch, 1}, offset}}});
    }
    return moves;
  };
  const int64_t band = kBandElements / pitch;
  if (band == 0 || rows <= band) return moving(moves_of(rows));
  const auto bytes = static_cast<int64_t>(size_of(request.dtype()));
  return {[=, whole = moves_of(band), rest = moves_of(rows % band)](const Buffers& buffers) {
    parallel_for(divide_up(rows, band), 4 * band * pitch, [&](Range range) {
      for (int64_t row = range.begin * band; row < range.end * band; row += band) {
        for (const auto& [input, copy] : row + band <= rows ? whole : rest)
          copy(buffers.in<std::byte>(input) + row * widths[input] * bytes,
               buffers.out<std::byte>() + row * pitch * bytes);
      }
    });
  }};
}

/// Peels the margins off one axis after another, so that every element is written once. What is left is the operand.
Kernel make_pad(const KernelRequest& request) {
  const Shape shape = request.shape();
  const Shape before = request.sizes(1);
  Shape rest = request.output_shape();
  Placement from = Placement::dense(shape);
  Placement to = Placement::dense(rest);
  std::vector<Move> moves;
  for (size_t k = 0; k < shape.size(); ++k) {
    const auto fill = [&](int64_t start, int64_t stop) {
      Shape margin = rest;
      margin[k] = stop - start;
      if (element_count(margin) == 0) return;
      const Placement place{to.strides, to.offset + start * to.strides[k]};
      moves.push_back({3, {request.dtype(), margin, Placement{Shape(shape.size())}, place}});
    };
    const int64_t first = std::clamp<int64_t>(before[k], 0, rest[k]);
    const int64_t end = std::clamp(before[k] + shape[k], first, rest[k]);
    fill(0, first);
    fill(end, rest[k]);
    rest[k] = end - first;
    if (rest[k] == 0) break;
    from.offset += (first - before[k]) * from.strides[k];
    to.offset += first * to.strides[k];
  }
  moves.push_back({0, {request.dtype(), rest, from, to}});
  return moving(std::move(moves));
}

Kernel make_bitcast(const KernelRequest& request) { return reading(request, Placement::dense(request.shape())); }

Kernel make_shape_of(const KernelRequest& request) {
  return {[shape = request.shape()](const Buffers& buffers) { std::ranges::copy(shape, buffers.out<int64_t>()); }};
}

Kernel make_iota(const KernelRequest& request) {
  return {[count = element_count(request.output_shape())](const Buffers& buffers) {
    std::iota(buffers.out<int64_t>(), buffers.out<int64_t>() + count, int64_t{0});
  }};
}

constexpr KernelEntry kKernels[] = {
    {.op = &ops::transpose_op, .make = make_transpose, .only_moves = true},
    {.op = &ops::broadcast_to_op, .make = make_broadcast_to, .only_moves = true},
    {.op = &ops::slice_op, .make = make_slice, .only_moves = true},
    {.op = &ops::slice_add_op, .make = make_slice_add, .in_place = true},
    {.op = &ops::concatenate_op, .make = make_concatenate, .only_moves = true},
    {.op = &ops::pad_op, .make = make_pad, .only_moves = true},
    {.op = &ops::bitcast_op, .make = make_bitcast, .only_moves = true},
    {.op = &ops::shape_of_op, .make = make_shape_of, .only_moves = true},
    {.op = &ops::iota_op, .make = make_iota},
};

}  // namespace

KernelTable movement_kernels() { return kKernels; }

}  // namespace regraft::cpu
