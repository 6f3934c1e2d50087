// Cross-entropy a row at a time, where its decomposition would need a second array as large as the logits.
#include "nn/cross_entropy.h"

#include <cmath>
#include <limits>

#include "array/dispatch.h"
#include "backends/cpu/elementwise/element_loops.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/reduction/reduction.h"
#include "ops/elementwise.h"

namespace regraft::cpu {
namespace {

constexpr int64_t kCostPerClass = 16;

/// The log-probabilities of one row.
template <class T>
class LogSoftmax {
 public:
  LogSoftmax(const T* logits, int64_t classes, ElementLoop exp) : logits_(logits) {
    T largest = -std::numeric_limits<T>::infinity();
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < classes; ++i) largest = largest < logits[i] ? logits[i] : largest;

    constexpr int64_t kBlock = 512;
    T block[kBlock];
    const void* const operands[] = {block};
    // Leaving one maximum's 1 out of the sum keeps the digits of a loss that is nearly zero.
    double ones = 0;
    double rest = 0;
    for (int64_t first = 0; first < classes; first += kBlock) {
      const int64_t count = std::min(kBlock, classes - first);
      for (int64_t i = 0; i < count; ++i) block[i] = logits[first + i] - largest;
      exp(block, operands, count);
      int tops = 0;
      T others = 0;
#pragma omp simd reduction(+ : tops, others)
      for (int64_t i = 0; i < count; ++i) {
        const bool is_top = block[i] == 1;
        tops += is_top ? 1 : 0;
        others += is_top ? 0 : block[i];
      }
      ones += tops;
      rest += others;
    }
    largest_ = largest;
    log_total_ = std::log1p((ones - 1) + rest);
  }

  double operator[](int64_t i) const { return (logits_[i] - largest_) - log_total_; }

 private:
  const T* logits_;
  double largest_;
  double log_total_;
};

template <class T>
double soft_cross_entropy(const LogSoftmax<T>& logs, const T* distribution, int64_t classes) {
  double total = 0;
  for (int64_t i = 0; i < classes; ++i) {
    if (distribution[i] != 0 || !std::isinf(logs[i])) total -= distribution[i] * logs[i];
  }
  return total;
}

void check_labels(std::span<const int64_t> labels, int64_t classes) {
  for (const int64_t label : labels) {
    if (label < -classes || label >= classes) fail("the label {} is out of range for {} classes", label, classes);
  }
}

Kernel make_cross_entropy(const KernelRequest& request) {
  const int64_t classes = request.shape().back();
  const int64_t rows = element_count(request.output_shape());
  const bool has_indices = !is_float(request.dtype(1));
  const ElementLoop exp =
      request.dtype() == DType::float32 ? vector_loop(ops::exp_op) : scalar_loop(ops::exp_op, request.dtype());
  return dispatch_float(request.dtype(), [&]<class T>(T) -> Kernel {
    return {[=](const Buffers& buffers) {
      const auto* indices = buffers.in<int64_t>(1);
      if (has_indices) check_labels({indices, indices + rows}, classes);
      parallel_for(rows, classes * kCostPerClass, [&](Range range) {
        for (int64_t row = range.begin; row < range.end; ++row) {
          const LogSoftmax<T> logs(buffers.in<T>() + row * classes, classes, exp);
          buffers.out<T>()[row] =
              static_cast<T>(has_indices ? -logs[(indices[row] + classes) % classes]
                                         : soft_cross_entropy(logs, buffers.in<T>(1) + row * classes, classes));
        }
      });
    }};
  });
}

constexpr KernelEntry kKernels[] = {{.op = &ops::cross_entropy_op, .make = make_cross_entropy}};

}  // namespace

KernelTable cross_entropy_kernels() { return kKernels; }

}  // namespace regraft::cpu
