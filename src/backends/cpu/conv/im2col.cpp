// A convolution of plain tensors as a matmul, with a column for each window. oneDNN does the same where it has
// no direct kernel, but its matmul sums the columns at the edge of a block in another order, and so breaks ties.
#include <algorithm>

#include "array/index_math.h"
#include "backends/cpu/conv/method.h"
#include "backends/cpu/conv/onednn.h"
#include "backends/cpu/conv/taps.h"
#include "backends/cpu/matmul/microkernel.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

// The matrix of windows is made a block at a time, which stays in the cache.
constexpr int64_t kColumns = 288;
constexpr int64_t kRows = 96;

/// The matrix of one group of one image. It has a row for each input channel and tap, and a column for each pixel of y.
class Windows {
 public:
  explicit Windows(const ConvolutionProblem& problem) : stride_(problem.window.strides.back()) {
    const Taps taps(problem);
    image = taps.image;
    width = taps.width;
    lines_.assign(image.y / width.y * (image.weight / width.weight), -1);
    for (const Tap& line : taps.rows) lines_[line_index(line.y / width.y, line.weight)] = line.x;
    reaches_.resize(width.weight);
    for (const Tap& tap : taps.columns) {
      Reach& reach = reaches_[tap.weight];
      if (reach.end == 0) reach = {tap.y, 0, tap.x};
      reach.end = tap.y + 1;
    }
  }

  /// Calls `body(column - first, offset in x, count)` for the runs of a row that are not in the padding, from the
  /// column `first` up to `end`. A run takes every `stride()`th element of one line of x.
  template <class Body>
  void for_each_run(int64_t row, int64_t first, int64_t end, const Body& body) const {
    const int64_t tap = row % image.weight;
    const Reach& reach = reaches_[tap % width.weight];
    const int64_t* source = &lines_[line_index(first / width.y, tap)];
    for (int64_t start = first / width.y * width.y; start < end; start += width.y, ++source) {
      const int64_t from = std::max(start + reach.begin, first);
      const int64_t count = std::min(start + reach.end, end) - from;
      if (*source >= 0 && count > 0)
        body(from - first, *source + reach.x + (from - start - reach.begin) * stride_, count);
    }
  }

  /// The first and last columns that read lines of x from the offset `begin` up to `end`, and one more.
  std::pair<int64_t, int64_t> readers_of(int64_t begin, int64_t end) const {
    std::pair<int64_t, int64_t> columns{image.y, 0};
    for (int64_t i = 0; i < std::ssize(lines_); ++i) {
      const int64_t start = i * width.y % image.y;
      if (lines_[i] >= begin && lines_[i] < end)
        columns = {std::min(columns.first, start), std::max(columns.second, start + width.y)};
    }
    return columns;
  }

  int64_t stride() const { return stride_; }

  Tap image;
  Tap width;

 private:
  /// The pixels in a line of y for which a tap lies in the image, and where it does for the first.
  struct Reach {
    int64_t begin = 0;
    int64_t end = 0;
    int64_t x = 0;
  };

  int64_t line_index(int64_t y_line, int64_t tap) const { return tap / width.weight * (image.y / width.y) + y_line; }

  int64_t stride_;
  /// For each line of the kernel and of y, where the line of x starts, or -1 in the padding.
  Shape lines_;
  std::vector<Reach> reaches_;
};

Kernel make_forward(const ConvolutionProblem& problem) {
  const Windows windows(problem);
  const Tap image = windows.image;
  const int64_t outputs = problem.y[1] / problem.groups;
  const int64_t depth = problem.weights[1] * image.weight;
  const int64_t blocks = divide_up(image.y, kColumns);
  const int64_t count = problem.x[0] * problem.groups * blocks;
  const int64_t cost = std::min(image.y, kColumns) * depth * (1 + outputs / 8);
  const auto run = [=](const Buffers& buffers) {
    const float* bias = problem.epilogue.on(buffers).bias;
    parallel_for(count, cost, [&](Range range) {
      float* const block = static_cast<float*>(buffers.scratch) + range.thread * kRows * kColumns;
      for (int64_t item = range.begin; item < range.end; ++item) {
        const int64_t group = item / blocks % problem.groups;
        const int64_t first = item % blocks * kColumns;
        const int64_t columns = std::min(kColumns, image.y - first);
        const int64_t pitch = round_up(columns, panel_width());
        const float* x = buffers.in<float>(0) + item / blocks * problem.weights[1] * image.x;
        const Matrix weights{buffers.in<float>(1) + group * outputs * depth, depth};
        float* const y = buffers.out<float>() + item / blocks * outputs * image.y + first;
        for (int64_t output = 0; output < outputs; ++output)
          std::fill_n(y + output * image.y, columns, bias ? bias[group * outputs + output] : 0);
        for (int64_t top = 0; top < depth; top += kRows) {
          const int64_t rows = std::min(kRows, depth - top);
          std::fill_n(block, rows * pitch, 0.0F);
          for (int64_t row = top; row < top + rows; ++row) {
            const float* channel = x + row / image.weight * image.x;
            windows.for_each_run(row, first, first + columns, [&](int64_t column, int64_t at, int64_t length) {
              float* const to = block + (row - top) * pitch + column;
              if (windows.stride() == 1) return static_cast<void>(std::copy_n(channel + at, length, to));
              for (int64_t i = 0; i < length; ++i) to[i] = channel[at + i * windows.stride()];
            });
          }
          macrokernel(
              {outputs, columns, rows, weights.from(0, top), {block, pitch, panel_width()}, y, image.y, {y, image.y}});
        }
      }
    });
  };
  return {run, sizeof(float) * threads_for(count, cost) * kRows * kColumns};
}

/// Threads take whole images and groups, and if those are few, bands of their lines.
Kernel make_input_gradient(const ConvolutionProblem& problem) {
  const Windows windows(problem);
  const Tap image = windows.image;
  const int64_t inputs = problem.weights[1];
  const int64_t outputs = problem.y[1] / problem.groups;
  const int64_t height = inputs * image.weight;
  const int64_t planes = problem.x[0] * problem.groups;
  const int64_t lines = image.x / windows.width.x;
  const int64_t bands = std::min(divide_up(thread_count(), planes), divide_up(lines, 8));
  const int64_t cost = image.y / bands * height * (1 + outputs / 8);
  const int64_t thread_floats = (kRows + outputs) * kColumns;
  const auto run = [=](const Buffers& buffers) {
    parallel_for(planes * bands, cost, [&](Range range) {
      float* const block = static_cast<float*>(buffers.scratch) + range.thread * thread_floats;
      for (int64_t item = range.begin; item < range.end; ++item) {
        const int64_t begin = lines * (item % bands) / bands * windows.width.x;
        const int64_t end = lines * (item % bands + 1) / bands * windows.width.x;
        const Matrix grad{buffers.in<float>(0) + item / bands * outputs * image.y, image.y};
        const Matrix weights{buffers.in<float>(1) + item / bands % problem.groups * outputs * height, 1, height};
        float* const x = buffers.out<float>() + item / bands * inputs * image.x;
        for (int64_t input = 0; input < inputs; ++input) std::fill_n(x + input * image.x + begin, end - begin, 0.0F);
        const auto [first_reader, end_reader] = windows.readers_of(begin, end);
        for (int64_t first = first_reader; first < end_reader; first += kColumns) {
          const int64_t columns = std::min(kColumns, end_reader - first);
          const Panels panels = pack_panels(grad.from(0, first), outputs, columns, block + kRows * kColumns);
          // Later windows meet a pixel with earlier taps. So its terms come in one order, wherever the blocks end.
          for (int64_t bottom = height; bottom > 0; bottom -= kRows) {
            const int64_t top = std::max<int64_t>(bottom - kRows, 0);
            macrokernel({bottom - top, columns, outputs, weights.from(top, 0), panels, block, kColumns});
            for (int64_t row = bottom - 1; row >= top; --row) {
              float* const channel = x + row / image.weight * image.x;
              windows.for_each_run(row, first, first + columns, [&](int64_t column, int64_t at, int64_t length) {
                const float* terms = block + (row - top) * kColumns + column;
                if (at < begin || at >= end) return;
                for (int64_t i = 0; i < length; ++i) channel[at + i * windows.stride()] += terms[i];
              });
            }
          }
        }
      }
    });
  };
  return {run, sizeof(float) * threads_for(planes * bands, cost) * thread_floats};
}

}  // namespace

constinit const ConvolutionMethod im2col_method{
    .name = "im2col",
    .suits =
        [](const ConvolutionProblem& problem) {
          return problem.direction != Direction::weights_grad && !onednn::has_direct_kernel(problem);
        },
    .choose_layouts =
        [](ConvolutionProblem& problem) {
          problem.x_layout = problem.y_layout = Layout::plain(static_cast<int>(problem.x.size()));
        },
    .make_convolution =
        [](const ConvolutionProblem& problem) {
          return problem.direction == Direction::forward ? make_forward(problem) : make_input_gradient(problem);
        },
};

}  // namespace regraft::cpu
