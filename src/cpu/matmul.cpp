#include "core/matmul.h"

#include <algorithm>

#include "array/dispatch.h"
#include "cpu/kernels.h"
#include "cpu/onednn.h"
#include "cpu/parallel.h"

namespace regraft::cpu {
namespace {

/// For the dtypes that oneDNN lacks.
template <class T>
void multiply_plainly(const Product& product, const T* a, const T* b, T* c) {
  const auto [m, n, k, transpose_a, transpose_b] = product;
  // Wide and unsigned, so that integers wrap around.
  using Sum = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const int64_t b_step = transpose_b ? k : 1;
  std::fill_n(c, m * n, T{});
  for (int64_t i = 0; i < m; ++i, c += n) {
    for (int64_t p = 0; p < k; ++p) {
      const auto factor = static_cast<Sum>(transpose_a ? a[p * m + i] : a[i * k + p]);
      const T* row = b + (transpose_b ? p : p * n);
      for (int64_t j = 0; j < n; ++j) c[j] = static_cast<T>(c[j] + factor * row[j * b_step]);
    }
  }
}

/// For each matrix of the result, the index of the operand's matrix that goes into it.
Shape broadcast_indices(const Shape& operand, const Shape& result) {
  Shape indices{0};
  for (int64_t from_end = std::ssize(result); from_end > 2; --from_end) {
    const int64_t own = from_end <= std::ssize(operand) ? operand.end()[-from_end] : 1;
    Shape longer;
    for (const int64_t index : indices) {
      for (int64_t i = 0; i < result.end()[-from_end]; ++i) longer.push_back(index * own + i % own);
    }
    indices = std::move(longer);
  }
  return indices;
}

template <class T>
Kernel make_products(const KernelRequest& request) {
  const auto [transpose_a, transpose_b] = request.params<ops::Matmul>();
  const Shape result = request.output_shape();
  Product product{result.end()[-2], result.end()[-1], request.shape(0).end()[transpose_a ? -2 : -1], transpose_a,
                  transpose_b};
  Shape from_a = broadcast_indices(request.shape(0), result);
  Shape from_b = broadcast_indices(request.shape(1), result);
  // With one matrix on the right, the whole batch is one tall product.
  if (!transpose_a && from_b.back() == 0) {
    product.m *= std::ssize(from_a);
    from_a = from_b = {0};
  }
  return {[product, from_a, from_b](const Buffers& buffers) {
    const auto multiply = [&](Share share) {
      for (int64_t i = share.begin; i < share.end; ++i) {
        const T* a = buffers.in<T>(0) + from_a[i] * product.m * product.k;
        const T* b = buffers.in<T>(1) + from_b[i] * product.k * product.n;
        T* c = buffers.out<T>() + i * product.m * product.n;
        if constexpr (std::is_same_v<T, float>) {
          if (product.k > 0) {
            onednn::multiply(product, a, b, c);
            continue;
          }
        }
        multiply_plainly(product, a, b, c);
      }
    };
    // oneDNN spreads each of a few products over the threads itself.
    const int64_t count = std::ssize(from_a);
    const bool shares_evenly = count % thread_count() == 0 || count > 4 * int64_t{thread_count()};
    parallel_for(count, shares_evenly ? product.m * product.n * product.k / 4 : 0, multiply);
  }};
}

Kernel make_matmul(const KernelRequest& request) {
  if (is_float(request.dtype()))
    return dispatch_float(request.dtype(), [&]<class T>(T) { return make_products<T>(request); });
  return dispatch_width(request.dtype(), [&]<class T>(T) { return make_products<T>(request); });
}

constexpr KernelEntry kKernels[] = {{&ops::matmul_op, make_matmul}};

}  // namespace

KernelTable matmul_kernels() { return kKernels; }

}  // namespace regraft::cpu
