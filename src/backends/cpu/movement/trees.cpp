// The descent of decision trees.
#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/kernels.h"
#include "backends/cpu/parallel.h"
#include "nn/forest.h"

namespace regraft::cpu {
namespace {

/// So many descents take their steps in turn. None waits for another's memory, and no branch depends on the data.
constexpr int kDescents = 256;

template <class T>
void find_leaves(const Buffers& buffers, int64_t rows, int64_t features, Range range) {
  const T* x = buffers.in<T>(0);
  const T* splits = buffers.in<T>(1);
  const auto* roots = buffers.in<int64_t>(2);
  struct Descent {
    const T* row;
    int64_t* place;
  };
  std::array<Descent, kDescents> running;
  int64_t tree = range.begin / rows;
  int64_t row = range.begin % rows;
  for (int64_t first = range.begin; first < range.end; first += kDescents) {
    int64_t* const begin = buffers.out<int64_t>() + first;
    int64_t* const end = begin + std::min<int64_t>(kDescents, range.end - first);
    int count = 0;
    for (int64_t* place = begin; place < end; ++place) {
      *place = roots[tree];
      running[count] = {x + row * features, place};
      count += *place >= 0 ? 1 : 0;
      if (++row < rows) continue;
      row = 0;
      ++tree;
    }
    while (count > 0) {
      const int stepping = std::exchange(count, 0);
      for (int i = 0; i < stepping; ++i) {
        const Descent descent = running[i];
        const T* split = splits + 4 * *descent.place;
        const bool is_low = descent.row[static_cast<int64_t>(split[1])] <= split[0];
        const auto next = static_cast<int64_t>(split[3 - int{is_low}]);
        *descent.place = next;
        running[count] = descent;
        count += next >= 0 ? 1 : 0;
      }
    }
    for (int64_t* place = begin; place < end; ++place) *place = ~*place;
  }
}

Kernel make_find_leaves(const KernelRequest& request) {
  const auto find = request.dtype() == DType::float32 ? find_leaves<float> : find_leaves<double>;
  const int64_t cost = 4 * kScalarCost * request.params<ops::TreeDepth>().depth;
  return {[=, shape = request.shape(), count = element_count(request.output_shape())](const Buffers& buffers) {
    if (count > 0) parallel_for(count, cost, [&](Range range) { find(buffers, shape[0], shape[1], range); });
  }};
}

constexpr KernelEntry kTreeKernels[] = {{.op = &ops::find_leaves_op, .make = make_find_leaves}};

}  // namespace

KernelTable tree_kernels() { return kTreeKernels; }

}  // namespace regraft::cpu
