// Convolutions with one kernel for each channel. They do too little arithmetic to pay for staging, so they read the
// images where they lie, and leave out the taps in the padding.
#include <algorithm>

#include "backends/cpu/conv/depthwise_microkernel.h"
#include "backends/cpu/conv/implicit/problem.h"
#include "backends/cpu/conv/scratch.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

using implicit::Axis;
using implicit::Offsets;
using implicit::OffsetTable;
using implicit::Phase;

/// So many floats of each image stay in the second-level cache.
constexpr int64_t kCachedFloats = 16 * 1024;

/// Cuts the last axis into runs of at most `longest` positions that have the same taps.
std::vector<PixelRun> runs_along(const Axis& axis, int64_t longest) {
  const Offsets step{axis.source_step * axis.source_stride, axis.result_step * axis.result_stride};
  const auto offsets_of = [&](const Phase::Tap& tap) {
    return Offsets{tap.source * axis.source_stride, tap.kernel * axis.kernel_stride};
  };
  std::vector<PixelRun> runs;
  for (const Phase& phase : axis.phases) {
    for (int64_t begin = 0, end = 0; begin < phase.positions; begin = end) {
      end = std::min(begin + longest, phase.positions);
      Progression terms{};
      for (const Phase::Tap& tap : phase.taps) {
        if (tap.end > begin) end = std::min(end, tap.begin > begin ? tap.begin : tap.end);
        if (tap.begin > begin || tap.end <= begin) continue;
        const Offsets own = offsets_of(tap);
        if (terms.count == 0) terms.start = own;
        if (terms.count++ == 1) terms.step = {own.first - terms.start.first, own.second - terms.start.second};
      }
      runs.push_back(
          {{end - begin, {begin * step.first, phase.result * axis.result_stride + begin * step.second}, step}, terms});
    }
  }
  return runs;
}

/// Adds the taps that meet the image for one line of the result, which `line` numbers along these axes.
void add_lines(std::span<const Axis> axes, const Shape& sizes, int64_t line, OffsetTable& table) {
  for (size_t i = axes.size(); i-- > 0; line /= sizes[i]) {
    const Axis& axis = axes[i];
    const int64_t position = line % sizes[i] / axis.result_step;
    table.add_taps(axis, axis.phases[line % sizes[i] % axis.result_step], position);
    table.shift({position * axis.source_step * axis.source_stride, 0});
  }
}

/// The result as lines along its last axis.
struct Lines {
  explicit Lines(const ConvolutionProblem& problem) : channels(problem.groups) {
    const implicit::Sliding sliding(problem);
    const Shape& result = sliding.is_backward ? problem.x : problem.y;
    sizes.push_back(result[0]);
    for (const size_t axis : sliding.kept_axes) sizes.push_back(result[axis + 2]);
    taps = sliding.taps;
    floats = sizes.back() * channels;
    sizes.pop_back();
    count = element_count(sizes);
    axes = sliding.axes(channels);
    runs = runs_along(axes.back(), round_up(divide_up(kCachedFloats, channels), 6));
    axes.pop_back();
    for (Axis& axis : axes) axis.read_in_place();
  }

  int64_t channels;
  int64_t taps;
  /// Of one line.
  int64_t floats;
  int64_t count;
  std::vector<PixelRun> runs;
  // The others.
  Shape sizes;
  std::vector<Axis> axes;
};

Kernel make_image_convolution(const ConvolutionProblem& problem) {
  const Lines lines(problem);
  const int64_t runs = std::ssize(lines.runs);
  const int64_t cost = lines.floats * (lines.taps + 4) / 4 / runs + 1;
  const int64_t table_size = round_up(lines.taps, 8);
  const auto run = [=](const Buffers& buffers) {
    const EpilogueArgs epilogue = problem.epilogue.on(buffers);
    parallel_for(lines.count * runs, cost, [&](Range range) {
      for (int64_t line = range.begin / runs; line * runs < range.end; ++line) {
        OffsetTable table(static_cast<Offsets*>(buffers.scratch) + range.thread * table_size);
        add_lines(lines.axes, lines.sizes, line, table);
        const DepthwiseSums sums{lines.channels,
                                 buffers.in<float>(0),
                                 buffers.in<float>(1),
                                 table.entries(),
                                 epilogue.from(line * lines.floats),
                                 buffers.out<float>() + line * lines.floats};
        for (int64_t i = std::max(range.begin, line * runs); i < std::min(range.end, (line + 1) * runs); ++i)
          sum_depthwise(sums, lines.runs[i - line * runs]);
      }
    });
  };
  return {run, sizeof(Offsets) * table_size * threads_for(lines.count * runs, cost)};
}

/// From [rows, columns] to [columns, rows].
StridedCopy transposition(int64_t rows, int64_t columns) {
  return {DType::float32, {columns, rows}, Placement{{1, columns}}, Placement::dense({columns, rows})};
}

/// Each thread sums bands of lines into kernels of its own. Here the taps are the pixels, and the positions the terms.
Kernel make_weights_gradient(const ConvolutionProblem& problem) {
  Lines lines(problem);
  for (PixelRun& run : lines.runs) std::swap(run.pixels, run.terms);
  const int64_t size = lines.taps * lines.channels;
  const int64_t band = divide_up(kCachedFloats, lines.floats);
  const int64_t runs = std::ssize(lines.runs);
  const int64_t items = divide_up(lines.count, band) * runs;
  const int64_t parts = threads_for(items, band * lines.floats * lines.taps / 4 / runs + 1);
  // For each line of the kernel, the lines of a band that it meets.
  const int64_t kernel_line = problem.weights[implicit::Sliding(problem).kept_axes.back() + 2] * lines.channels;
  const int64_t kernel_lines = size / kernel_line;
  size_t part_bytes = 0;
  const ScratchArray<float> totals(part_bytes, size);
  const ScratchArray<Offsets> table_memory(part_bytes, kernel_lines);
  const ScratchArray<Offsets> met(part_bytes, kernel_lines * band);
  const ScratchArray<size_t> counts(part_bytes, kernel_lines);

  const auto sum_items = [=](const Buffers& buffers, int64_t begin, int64_t end, void* scratch) {
    std::fill_n(totals.in(scratch), size, 0.0F);
    for (int64_t index = begin / runs; index * runs < end; ++index) {
      std::fill_n(counts.in(scratch), kernel_lines, 0);
      for (int64_t line = index * band; line < std::min((index + 1) * band, lines.count); ++line) {
        OffsetTable table(table_memory.in(scratch));
        add_lines(lines.axes, lines.sizes, line, table);
        for (const auto [x, weight] : table.entries())
          met.in(scratch)[weight / kernel_line * band + counts.in(scratch)[weight / kernel_line]++] = {
              x, line * lines.floats};
      }
      for (int64_t i = std::max(begin, index * runs); i < std::min(end, (index + 1) * runs); ++i) {
        for (int64_t k = 0; k < kernel_lines; ++k) {
          float* const sums = totals.in(scratch) + k * kernel_line;
          const std::span<const Offsets> own(met.in(scratch) + k * band, counts.in(scratch)[k]);
          if (own.empty()) continue;
          sum_depthwise({lines.channels, buffers.in<float>(0), buffers.in<float>(1), own, {.addend = sums}, sums},
                        lines.runs[i - index * runs]);
        }
      }
    }
  };
  const auto run = [=, unpack = transposition(lines.taps, lines.channels)](const Buffers& buffers) {
    const auto scratch_of = [&](int64_t part) { return static_cast<std::byte*>(buffers.scratch) + part * part_bytes; };
    parallel_for(parts, kGrainSize, [&](Range range) {
      for (int64_t part = range.begin; part < range.end; ++part)
        sum_items(buffers, items * part / parts, items * (part + 1) / parts, scratch_of(part));
    });
    float* const total = totals.in(buffers.scratch);
    for (int64_t part = 1; part < parts; ++part)
      std::transform(total, total + size, totals.in(scratch_of(part)), total, std::plus<>());
    unpack(total, buffers.outputs[0]);
  };
  return {run, parts * part_bytes};
}

}  // namespace

constinit const ConvolutionMethod depthwise_method{
    .name = "depthwise",
    .suits =
        [](const ConvolutionProblem& problem) {
          return problem.groups >= 8 && problem.x[1] == problem.groups && problem.y[1] == problem.groups;
        },
    .choose_layouts = put_channels_last,
    .packed_weight_count = [](const ConvolutionProblem& problem) { return element_count(problem.weights); },
    .make_weight_packer = [](const ConvolutionProblem& problem) -> Kernel {
      return {transposition(problem.groups, element_count(problem.weights) / problem.groups)};
    },
    .make_convolution =
        [](const ConvolutionProblem& problem) {
          return problem.direction == Direction::weights_grad ? make_weights_gradient(problem)
                                                              : make_image_convolution(problem);
        },
    .has_epilogue = true,
    .has_activation = true,
    .may_overwrite_epilogue = true,
};

}  // namespace regraft::cpu
