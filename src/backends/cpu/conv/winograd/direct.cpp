#include "backends/cpu/conv/winograd/direct.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>

#include "array/grid.h"
#include "backends/cpu/conv/winograd/transforms.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu::winograd {
namespace {

/// The windows that a thread multiplies at a time.
constexpr int64_t kRows = 96;
/// The windows that a gradient of the weights sums at a time.
constexpr int64_t kDepth = 768;

/// The channels of a pixel in order, or zeros for the pixel -1.
void gather_pixel(const Images& images, const float* data, int64_t image, int64_t pixel, float* to) {
  if (pixel < 0) return static_cast<void>(std::fill_n(to, images.channels, 0.0F));
  const float* from = data + images.offset(image, pixel);
  for (int64_t channel = 0; channel < images.channels; channel += kBlock, from += images.block_stride)
    std::memcpy(to + channel, from, sizeof(float) * kBlock);
}

/// As [tap][channel].
void gather_window(const Geometry& geometry, const float* x, int64_t image, int64_t pixel, float* to) {
  const int64_t row = pixel / geometry.out.width;
  const int64_t column = pixel % geometry.out.width;
  for (int64_t tap = 0; tap < kTaps; ++tap)
    gather_pixel(geometry.in, x, image, geometry.source(row, column, tap), to + tap * geometry.in.channels);
}

/// The weights of one channel of the result.
struct Filter {
  template <class Test>
  bool all_kernels(const Test& test) const {
    for (int64_t input = 0; input < geometry.in.channels; ++input) {
      const int64_t first = geometry.weight(output, input, geometry.is_turned ? kTaps - 1 : 0);
      if (!test(std::span<const float, kTaps>(weights + first, kTaps))) return false;
    }
    return true;
  }

  bool is_empty() const {
    return all_kernels([](auto kernel) { return std::ranges::count(kernel, 0.0F) == kTaps; });
  }

  bool is_coarse() const {
    CoarseGrid grid;
    return all_kernels(
        [&](auto kernel) { return std::ranges::all_of(kernel, [&](float w) { return grid.admit(w); }); });
  }

  bool is_symmetric() const {
    return all_kernels([](auto w) {
      const auto mirror = [&](int a, int b) { return std::abs(w[a]) == std::abs(w[b]); };
      return mirror(0, 2) || mirror(0, 6) || mirror(0, 8) || mirror(2, 6);
    });
  }

  /// Whether it may be blind to a channel or a tap. The odd zero, as rounding to 8 bits leaves, does not count.
  bool is_pruned() const {
    int64_t zeros = 0;
    return !all_kernels([&](auto kernel) {
      const int64_t own = std::ranges::count(kernel, 0.0F);
      return own < kTaps && (zeros += own) < geometry.in.channels;
    });
  }

  const Geometry& geometry;
  const float* weights;
  int64_t output;
};

}  // namespace

bool has_patterned_filter(const Geometry& geometry, const float* weights) {
  std::atomic<bool> has_zeros = false;
  parallel_for(geometry.weight_count(), 1, [&](Share share) {
    int is_zero = 0;
    for (int64_t i = share.begin; i < share.end; ++i) is_zero |= weights[i] == 0 ? 1 : 0;
    if (is_zero != 0) has_zeros = true;
  });
  std::atomic<bool> found = false;
  parallel_for(geometry.out.channels, has_zeros ? geometry.in.channels * kTaps * kScalarCost : 0, [&](Share share) {
    for (int64_t output = share.begin; output < share.end && !found; ++output) {
      const Filter filter{geometry, weights, output};
      if (!filter.is_empty() && (filter.is_coarse() || filter.is_symmetric() || (has_zeros && filter.is_pruned())))
        found = true;
    }
  });
  return found;
}

bool are_coarse(const Geometry& geometry, const float* x, const float* grad) {
  const int64_t x_size = geometry.in.offset(geometry.batch, 0);
  const int64_t grad_size = geometry.out.offset(geometry.batch, 0);
  CoarseGrid x_grid, grad_grid;
  // In turns, since one of them often is.
  for (int64_t i = 0; i < std::max(x_size, grad_size); ++i) {
    if ((i < x_size && !x_grid.admit(x[i])) || (i < grad_size && !grad_grid.admit(grad[i]))) return false;
  }
  return true;
}

DirectConvolution::DirectConvolution(const Geometry& geometry, size_t& scratch_end)
    : geometry_(geometry),
      threads_(threads_for(divide_up(geometry.batch * geometry.out.pixels(), kRows), kWorthAThread)),
      thread_floats_(kRows * (kTaps * geometry.in.channels + geometry.out.channels) +
                     static_cast<int64_t>(matmul_of(kRows).scratch_bytes() / sizeof(float))),
      jobs_(scratch_end, geometry.batch * geometry.out.pixels()),
      panels_(scratch_end, kTaps * geometry.in.channels * round_up(geometry.out.channels, panel_width())),
      work_(scratch_end, threads_ * thread_floats_) {}

BlockedMatmul DirectConvolution::matmul_of(int64_t rows) const {
  return {{rows, geometry_.out.channels, kTaps * geometry_.in.channels, false, false}, true, 1};
}

std::span<const DirectConvolution::Job> DirectConvolution::list_jobs(const TilePlan* plans, Job* jobs) const {
  size_t count = 0;
  for (int64_t tile = 0; tile < geometry_.tile_count(); ++tile) {
    const auto [unique, leaders, direct_from] = plans[tile];
    for (unsigned left = leaders | (direct_from < geometry_.out.channels ? unique : 0); left != 0; left &= left - 1) {
      const int bit = std::countr_zero(left);
      const int64_t row = tile / geometry_.tile_columns % geometry_.tile_rows * kSide + bit / kSide;
      const int64_t column = tile % geometry_.tile_columns * kSide + bit % kSide;
      jobs[count++] = {static_cast<int32_t>(tile / geometry_.tile_columns / geometry_.tile_rows),
                       static_cast<int32_t>(row * geometry_.out.width + column),
                       (leaders >> bit & 1) != 0 ? -1 : direct_from};
    }
  }
  return {jobs, count};
}

void DirectConvolution::pack(const float* weights, float* panels) const {
  const int64_t inputs = geometry_.in.channels;
  const int64_t outputs = geometry_.out.channels;
  const int64_t width = panel_width();
  parallel_for(divide_up(outputs, width) * inputs, width * kTaps * kScalarCost, [&](Share share) {
    for (int64_t i = share.begin; i < share.end; ++i) {
      const int64_t panel = i / inputs;
      const int64_t input = i % inputs;
      for (int64_t lane = 0, output = panel * width; lane < width; ++lane, ++output) {
        for (int64_t tap = 0; tap < kTaps; ++tap) {
          panels[((panel * kTaps + tap) * inputs + input) * width + lane] =
              output < outputs ? weights[geometry_.weight(output, input, tap)] : 0;
        }
      }
    }
  });
}

void DirectConvolution::operator()(const Operands& operands, const TilePlan* plans, const int32_t* next,
                                   void* scratch) const {
  const std::span<const Job> jobs = list_jobs(plans, jobs_.in(scratch));
  if (jobs.empty()) return;
  pack(operands.weights, panels_.in(scratch));
  const Images& out = geometry_.out;
  const int64_t depth = kTaps * geometry_.in.channels;
  const int64_t parts = std::min<int64_t>(threads_, divide_up(std::ssize(jobs), 2 * kStripHeight));
  parallel_for(parts, kWorthAThread, [&](Share share) {
    float* const windows = work_.in(scratch) + share.thread * thread_floats_;
    float* const sums = windows + kRows * depth;
    const int64_t end = std::ssize(jobs) * share.end / parts;
    for (int64_t first = std::ssize(jobs) * share.begin / parts; first < end; first += kRows) {
      const int64_t rows = std::min(kRows, end - first);
      for (int64_t row = 0; row < rows; ++row)
        gather_window(geometry_, operands.x, jobs[first + row].image, jobs[first + row].pixel, windows + row * depth);
      matmul_of(rows)({windows, panels_.in(scratch), sums}, sums + kRows * out.channels);
      for (int64_t row = 0; row < rows; ++row) {
        const auto [image, leader, first_channel] = jobs[first + row];
        for (int64_t pixel = leader; pixel >= 0; pixel = first_channel < 0 ? next[image * out.pixels() + pixel] : -1)
          store_pixel(sums + row * out.channels, std::max(first_channel, 0), out, out.offset(image, pixel),
                      operands.finish, operands.y);
      }
    }
  });
}

DirectGradient::DirectGradient(const Geometry& geometry, size_t& scratch_end)
    : geometry_(geometry),
      rows_(
          divide_up(geometry.batch * geometry.out.pixels(), divide_up(geometry.batch * geometry.out.pixels(), kDepth))),
      matmul_({geometry.out.channels, kTaps * geometry.in.channels, rows_, true, false}, false,
              threads_for(geometry.weight_count(), rows_ / 8)),
      windows_(scratch_end, rows_ * kTaps * geometry.in.channels),
      grads_(scratch_end, rows_ * geometry.out.channels),
      sums_(scratch_end, geometry.weight_count()),
      work_(scratch_end, static_cast<int64_t>(matmul_.scratch_bytes())) {}

void DirectGradient::operator()(const float* x, const float* grad, float* result, void* scratch) const {
  const Images& out = geometry_.out;
  const int64_t inputs = geometry_.in.channels;
  const int64_t depth = kTaps * inputs;
  float* const windows = windows_.in(scratch);
  float* const grads = grads_.in(scratch);
  float* const sums = sums_.in(scratch);
  for (int64_t first = 0; first < geometry_.batch * out.pixels(); first += rows_) {
    const int64_t rows = std::min(rows_, geometry_.batch * out.pixels() - first);
    parallel_for(rows, depth, [&](Share share) {
      for (int64_t row = share.begin; row < share.end; ++row) {
        const int64_t image = (first + row) / out.pixels();
        const int64_t pixel = (first + row) % out.pixels();
        gather_window(geometry_, x, image, pixel, windows + row * depth);
        gather_pixel(out, grad, image, pixel, grads + row * out.channels);
      }
    });
    std::fill(windows + rows * depth, windows + rows_ * depth, 0.0F);
    std::fill(grads + rows * out.channels, grads + rows_ * out.channels, 0.0F);
    matmul_({grads, windows, sums, {first == 0 ? nullptr : sums, depth}}, work_.in(scratch));
  }
  parallel_for(out.channels, depth * kScalarCost, [&](Share share) {
    for (int64_t output = share.begin; output < share.end; ++output) {
      for (int64_t i = 0; i < depth; ++i)
        result[output * depth + i] = sums[output * depth + i % kTaps * inputs + i / kTaps];
    }
  });
}

DoubtResolver::DoubtResolver(const Geometry& geometry, size_t& scratch_end)
    : geometry_(geometry),
      lists_(scratch_end, threads_for(geometry.out.channels, filter_cost()) * geometry.in.channels * kTaps) {}

bool DoubtResolver::resolve(const float* x, const float* grad, int64_t output, std::span<Doubt> open,
                            float* result) const {
  const Images& out = geometry_.out;
  // A matmul sums all terms of the filter in the time of so many single ones.
  int64_t budget = geometry_.batch * out.pixels() * std::max<int64_t>(geometry_.in.channels / 8, kTaps);
  for (int64_t line = 0; line < geometry_.batch * out.height && !open.empty(); ++line) {
    const int64_t image = line / out.height;
    const int64_t row = line % out.height;
    for (int64_t column = 0; column < out.width && !open.empty(); ++column) {
      const float factor = grad[out.offset(image, row * out.width + column, output)];
      if (factor == 0) continue;
      if ((budget -= std::ssize(open)) < 0) return false;
      for (size_t i = open.size(); i-- > 0;) {
        const int64_t source = geometry_.source(row, column, open[i].tap);
        if (source >= 0) open[i].sum += factor * x[geometry_.in.offset(image, source, open[i].input)];
        if (!open[i].is_alone || open[i].sum == 0) continue;
        open[i] = open.back();
        open = open.first(open.size() - 1);
      }
    }
  }
  for (const Doubt& doubt : open) result[geometry_.weight(output, doubt.input, doubt.tap)] = doubt.sum;
  return true;
}

bool DoubtResolver::operator()(const float* x, const float* grad, const uint16_t* doubts, float* result,
                               void* scratch) const {
  const int64_t inputs = geometry_.in.channels;
  std::atomic<bool> is_quick = true;
  parallel_for(geometry_.out.channels, filter_cost(), [&](Share share) {
    Doubt* const list = lists_.in(scratch) + share.thread * inputs * kTaps;
    for (int64_t output = share.begin; output < share.end && is_quick; ++output) {
      size_t count = 0;
      for (int32_t input = 0; input < inputs; ++input) {
        const unsigned taps = doubts[output * inputs + input];
        for (unsigned left = taps; left != 0; left &= left - 1)
          list[count++] = {input, static_cast<int16_t>(std::countr_zero(left)), std::has_single_bit(taps), 0};
      }
      if (!resolve(x, grad, output, {list, count}, result)) is_quick = false;
    }
  });
  return is_quick;
}

}  // namespace regraft::cpu::winograd
