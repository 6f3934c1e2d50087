// Convolutions with one kernel for each channel, where oneDNN has only its general code: for the gradients of kernels
// larger than 3x3, for channels that do not fill its blocks, and on Arm.
#include <algorithm>

#include "backends/cpu/conv/depthwise_microkernel.h"
#include "backends/cpu/conv/method.h"
#include "backends/cpu/conv/onednn.h"
#include "backends/cpu/conv/taps.h"
#include "backends/cpu/movement/strided.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

using Factor = int64_t Tap::*;

/// The two operands and the result of a direction.
struct Roles {
  Factor a;
  Factor b;
  Factor result;
};

/// For each of `count` positions of the result, which lie `step` apart, the products that are summed there.
std::vector<Terms> group(const std::vector<Tap>& taps, Roles roles, int64_t count, int64_t step, int64_t channels) {
  std::vector<Terms> groups(count);
  for (const Tap& tap : taps)
    groups[tap.*roles.result / step].push_back({tap.*roles.a * channels, tap.*roles.b * channels});
  return groups;
}

/// Adds a pixel to the run, if it has the run's terms, moved along in a.
bool extend(PixelRun& run, const Terms& terms, int64_t offset) {
  if (run.count == PixelRun::kLongest || terms.size() != run.terms.size()) return false;
  const int64_t shift = terms.empty() ? 0 : terms[0].a - run.terms[0].a;
  const auto is_shifted = [&](Term own, Term first) { return own.a == first.a + shift && own.b == first.b; };
  if (!std::ranges::equal(terms, run.terms, is_shifted)) return false;
  if (run.count == 1) {
    run.step = offset - run.offset;
    run.a_step = shift;
  }
  if (offset != run.offset + run.count * run.step || shift != run.count * run.a_step) return false;
  ++run.count;
  return true;
}

/// In the gradient of the input, pixels that are alike lie a stride apart.
std::vector<PixelRun> runs_along_row(const Taps& taps, Roles roles, int64_t channels, int64_t stride) {
  std::vector<PixelRun> runs;
  int64_t offset = 0;
  for (const Terms& terms : group(taps.columns, roles, taps.width.*roles.result, 1, channels)) {
    auto recent = runs.end() - std::min(stride, std::ssize(runs));
    while (recent != runs.end() && !extend(*recent, terms, offset)) ++recent;
    if (recent == runs.end()) runs.push_back({terms, offset});
    offset += channels;
  }
  return runs;
}

/// Where the last row of a that these terms read starts.
int64_t reach_of(const Terms& rows) { return rows.empty() ? 0 : rows.back().a; }

Kernel make_image_convolution(const ConvolutionProblem& problem) {
  const Roles roles = problem.direction == Direction::forward ? Roles{&Tap::x, &Tap::weight, &Tap::y}
                                                              : Roles{&Tap::y, &Tap::weight, &Tap::x};
  const Taps taps(problem);
  const int64_t channels = problem.x[1];
  const int64_t width = taps.width.*roles.result;
  const int64_t height = taps.image.*roles.result / width;
  const int64_t a_width = taps.width.*roles.a * channels;
  const int64_t row_cost = width * channels * taps.image.weight / 4;
  return {[=, rows = group(taps.rows, roles, height, width, channels),
           runs = runs_along_row(taps, roles, channels, problem.window.strides.back()),
           image_size = taps.image.*roles.a * channels](const Buffers& buffers) {
    const EpilogueArgs epilogue = problem.epilogue.on(buffers);
    parallel_for(problem.x[0] * height, row_cost, [&](Range range) {
      for (int64_t row = range.begin; row < range.end; ++row) {
        const int64_t offset = row * width * channels;
        const float* image = buffers.in<float>(0) + row / height * image_size;
        const int64_t seen = reach_of(rows[row % height]);
        const PrefetchRegion fresh{image + seen + a_width, 1, reach_of(rows[(row + 1) % height]) - seen};
        float* result = buffers.out<float>() + offset;
        depthwise_row({channels,
                       image,
                       buffers.in<float>(1),
                       rows[row % height],
                       runs,
                       epilogue.from(offset),
                       result,
                       fresh,
                       {result + width * channels, 1, width * channels}});
      }
    });
  }};
}

/// From [rows, columns] to [columns, rows].
StridedCopy transposition(int64_t rows, int64_t columns) {
  return {DType::float32, {columns, rows}, Placement{{1, columns}}, Placement::dense({columns, rows})};
}

/// Each thread sums some rows of the images into kernels of its own.
Kernel make_weights_gradient(const ConvolutionProblem& problem) {
  const Taps taps(problem);
  const int64_t channels = problem.x[1];
  const int64_t size = taps.image.weight * channels;
  const int64_t rows = problem.x[0] * std::ssize(taps.rows);
  const int64_t parts = threads_for(rows, std::ssize(taps.columns) * channels / 4);
  const auto run = [=, runs = runs_along_row(taps, {&Tap::x, &Tap::y, &Tap::weight}, channels, 1),
                    unpack = transposition(taps.image.weight, channels)](const Buffers& buffers) {
    auto* const totals = static_cast<float*>(buffers.scratch);
    std::fill_n(totals, parts * size, 0.0F);
    parallel_for(parts, kGrainSize, [&](Range range) {
      for (int64_t row = rows * range.begin / parts; row < rows * range.end / parts; ++row) {
        const int64_t image = row / std::ssize(taps.rows);
        const Tap& tap = taps.rows[row % std::ssize(taps.rows)];
        const Term term{(image * taps.image.x + tap.x) * channels, (image * taps.image.y + tap.y) * channels};
        float* const sums = totals + range.begin * size + tap.weight * channels;
        depthwise_row({channels, buffers.in<float>(0), buffers.in<float>(1), {&term, 1}, runs, {.addend = sums}, sums});
      }
    });
    for (int64_t part = 1; part < parts; ++part)
      std::transform(totals, totals + size, totals + part * size, totals, std::plus<>());
    unpack(totals, buffers.outputs[0]);
  };
  return {run, sizeof(float) * parts * size};
}

}  // namespace

constinit const ConvolutionMethod depthwise_method{
    .name = "depthwise",
    .suits =
        [](const ConvolutionProblem& problem) {
          return problem.groups >= 4 && problem.x[1] == problem.groups && problem.y[1] == problem.groups &&
                 !onednn::is_fast_at(problem);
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
    .may_overwrite_epilogue = true,
};

}  // namespace regraft::cpu
