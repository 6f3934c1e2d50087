#include "backends/cpu/conv/taps.h"

#include <utility>

#include "base/limits.h"

namespace regraft::cpu {
namespace {

Tap operator*(const Tap& a, const Tap& b) { return {a.x * b.x, a.weight * b.weight, a.y * b.y}; }

std::vector<Tap> along_axis(const ops::Window& window, size_t axis, const Tap& sizes) {
  check_memory(element_count({sizes.y, sizes.weight, sizeof(Tap)}));
  std::vector<Tap> taps;
  for (int64_t y = 0; y < sizes.y; ++y) {
    for (int64_t k = 0; k < sizes.weight; ++k) {
      const int64_t x = y * window.strides[axis] + k * window.dilations[axis] - window.before[axis];
      if (x >= 0 && x < sizes.x) taps.push_back({x, k, y});
    }
  }
  return taps;
}

}  // namespace

Taps::Taps(const ConvolutionProblem& problem) : columns(rows) {
  for (size_t axis = 2; axis < problem.x.size(); ++axis) {
    width = {problem.x[axis], problem.weights[axis], problem.y[axis]};
    image = image * width;
    check_memory(element_count({std::ssize(rows), std::ssize(columns), sizeof(Tap)}));
    for (const Tap& row : std::exchange(rows, {})) {
      for (const Tap& column : columns) rows.push_back((row + column) * width);
    }
    columns = along_axis(problem.window, axis - 2, width);
  }
}

}  // namespace regraft::cpu
