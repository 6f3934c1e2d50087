#include "backends/cpu/conv/winograd/geometry.h"

#include <numeric>

namespace regraft::cpu::winograd {

float sum_directly(const Geometry& geometry, const Operands& operands, int64_t image, int64_t row, int64_t column,
                   int64_t output) {
  const int64_t kernel_stride = geometry.weight(output, 1, 0) - geometry.weight(output, 0, 0);
  float sums[kBlock] = {};
  for (int64_t first = 0; first < geometry.in.channels; first += kBlock) {
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      const int64_t source = geometry.source(row, column, tap);
      if (source < 0) continue;
      const float* x = operands.x + geometry.in.offset(image, source, first);
      const float* weights = operands.weights + geometry.weight(output, first, tap);
      for (int64_t lane = 0; lane < kBlock; ++lane) sums[lane] += x[lane] * weights[lane * kernel_stride];
    }
  }
  return std::accumulate(sums, sums + kBlock, 0.0F);
}

}  // namespace regraft::cpu::winograd
