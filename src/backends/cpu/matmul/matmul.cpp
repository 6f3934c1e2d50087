
#include <algorithm>

#include "array/dispatch.h"
#include "array/index_math.h"
#include "backends/cpu/conv/onednn.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/matmul/blocked.h"
#include "backends/cpu/parallel.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"

namespace regraft::cpu {
namespace {

using ops::Matmul;

/// (start, a, b), where `start` is a scalar that stands for zeros, one row, or as large as the result.
constinit const OpDef tuned_matmul_op{.name = "tuned_matmul"};
constinit const OpDef pack_panels_op{.name = "pack_panels"};

struct TunedMatmul {
  Matmul how;
  /// The shape of b, even if it comes packed.
  Shape b;
  bool is_packed = false;
  bool operator==(const TunedMatmul&) const = default;
  Attributes describe() const { return how.describe(); }
};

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

/// The matrix pairs of a batched matmul.
struct Batch {
  Batch(const Matmul& how, const Shape& a, const Shape& b, const Shape& result)
      : shape{result.end()[-2], result.end()[-1], a.end()[how.transpose_a ? -2 : -1], how.transpose_a, how.transpose_b},
        from_a(broadcast_indices(a, result)),
        from_b(broadcast_indices(b, result)) {
    // With one matrix on the right, the whole batch is one tall matmul.
    if (how.transpose_a || from_b.back() != 0) return;
    shape.m *= std::ssize(from_a);
    from_a = from_b = {0};
  }

  int64_t count() const { return std::ssize(from_a); }

  /// Whether threads take whole matmuls. Otherwise they share each.
  bool is_spread() const {
    const int64_t threads = thread_count();
    return (count() % threads == 0 || count() > 4 * threads) && items_per_round(shape.cost()) >= threads;
  }

  /// Calls `multiply(a, b, the result's offset, thread)` for each matmul.
  template <class T, class Multiply>
  void for_each(const T* a, const T* b, const Multiply& multiply) const {
    const int64_t round = round_up(items_per_round(shape.cost()), is_spread() ? thread_count() : 1);
    for (int64_t first = 0; first < count(); first += round) {
      if (first > 0) allow_interrupt();
      parallel_for(std::min(round, count() - first), is_spread() ? shape.cost() : 0, [&](Range range) {
        for (int64_t i = first + range.begin; i < first + range.end; ++i) {
          multiply(a + from_a[i] * shape.m * shape.k, b + from_b[i] * shape.k * shape.n, i * shape.m * shape.n,
                   range.thread);
        }
      });
    }
  }

  MatmulShape shape;
  Shape from_a;
  Shape from_b;
};

/// For the dtypes that have no tuned kernel.
template <class T>
Kernel make_plain_matmuls(const Batch& batch) {
  // Wide and unsigned, so that integers wrap around.
  using Sum = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  return {[batch](const Buffers& buffers) {
    batch.for_each(buffers.in<T>(0), buffers.in<T>(1), [&](const T* a, const T* b, int64_t offset, int /*thread*/) {
      const auto [m, n, k, transpose_a, transpose_b] = batch.shape;
      const int64_t b_step = transpose_b ? k : 1;
      T* c = buffers.out<T>() + offset;
      std::fill_n(c, m * n, T{});
      for (int64_t i = 0; i < m; ++i, c += n) {
        if (n * k >= kGrainSize) allow_interrupt();
        for (int64_t p = 0; p < k; ++p) {
          const auto factor = static_cast<Sum>(transpose_a ? a[p * m + i] : a[i * k + p]);
          const T* row = b + (transpose_b ? p : p * n);
          for (int64_t j = 0; j < n; ++j) c[j] = static_cast<T>(c[j] + factor * row[j * b_step]);
        }
      }
    });
  }};
}

/// oneDNN has kernels for vectors, and wider tiles for AVX-512. Elsewhere ours is faster, as it packs less, starts
/// from what is to be added, and costs nothing to call.
bool suits_onednn(const MatmulShape& shape) {
  const bool is_thin = shape.m == 1 || shape.n == 1;
  const bool is_large = panel_width() > 16 && std::min({shape.m, shape.n, shape.k}) > 128;
  return is_large || (is_thin && shape.m * shape.n * shape.k > 4096);
}

enum class Start : uint8_t { zeros, row, whole };

Kernel make_float_matmuls(const Batch& batch, size_t first_operand, Start start, bool is_packed) {
  const int64_t n = batch.shape.n;
  const auto start_at = [start, n](const Buffers& buffers, int64_t offset) {
    if (start == Start::zeros) return Matrix{};
    return start == Start::row ? Matrix{buffers.in<float>(0), 0} : Matrix{buffers.in<float>(0) + offset, n};
  };
  if (!is_packed && suits_onednn(batch.shape)) {
    return {[=](const Buffers& buffers) {
      batch.for_each(buffers.in<float>(first_operand), buffers.in<float>(first_operand + 1),
                     [&](const float* a, const float* b, int64_t offset, int /*thread*/) {
                       onednn::multiply(batch.shape, a, b, start_at(buffers, offset), buffers.out<float>() + offset);
                     });
    }};
  }
  const int outer_threads = batch.is_spread() ? threads_for(batch.count(), batch.shape.cost()) : 1;
  const BlockedMatmul matmul(batch.shape, is_packed, outer_threads > 1 ? 1 : threads_for(batch.shape.cost(), 1));
  const auto run = [=](const Buffers& buffers) {
    batch.for_each(buffers.in<float>(first_operand), buffers.in<float>(first_operand + 1),
                   [&](const float* a, const float* b, int64_t offset, int thread) {
                     matmul({a, b, buffers.out<float>() + offset, start_at(buffers, offset)},
                            static_cast<std::byte*>(buffers.scratch) + thread * matmul.scratch_bytes());
                   });
  };
  return {run, outer_threads * matmul.scratch_bytes()};
}

Kernel make_matmul(const KernelRequest& request) {
  const Batch batch(request.params<Matmul>(), request.shape(0), request.shape(1), request.output_shape());
  if (request.dtype() == DType::float32 && batch.shape.k > 0) return make_float_matmuls(batch, 0, Start::zeros, false);
  return dispatch_arithmetic(request.dtype(), [&]<class T>(T) { return make_plain_matmuls<T>(batch); });
}

Kernel make_tuned_matmul(const KernelRequest& request) {
  const auto& [how, b, is_packed] = request.params<TunedMatmul>();
  const Shape start = request.shape(0);
  const Start kind = start.empty() ? Start::zeros : start == request.output_shape() ? Start::whole : Start::row;
  return make_float_matmuls({how, request.shape(1), b, request.output_shape()}, 1, kind, is_packed);
}

Kernel make_packer(const KernelRequest& request) {
  const Shape b = request.shape();
  const bool transposed = request.params<TunedMatmul>().how.transpose_b;
  return {[k = b[transposed ? 1 : 0], n = b[transposed ? 0 : 1], transposed](const Buffers& buffers) {
    pack_panels(transposed ? Matrix{buffers.in<float>(), 1, k} : Matrix{buffers.in<float>(), n}, k, n,
                buffers.out<float>());
  }};
}

bool is_tunable(const ir::Node& node) {
  const auto has_elements = [](Tensor operand) {
    return operand->type().is_static() && operand->type().element_count() != 0;
  };
  return node.is(ops::matmul_op) && node.output().dtype() == DType::float32 &&
         std::ranges::all_of(node.inputs(), has_elements);
}

TunedMatmul params_of(const ir::Node& matmul) {
  return {matmul.params.as<Matmul>(), matmul.input(1)->type().static_shape()};
}

Tensors pack_invariant_operand(const ir::Node& node) {
  const Tensor b = node.input(1);
  if (&node.graph() == &node.graph().root() || b->producer().role == ir::Role::computed || b.rank() != 2) return {};
  TunedMatmul params = params_of(node);
  params.is_packed = true;
  const int64_t panels = divide_up(node.output()->type().dim(-1).size(), panel_width());
  const Shape packed{panels, params.b[params.how.transpose_b ? 1 : 0], panel_width()};
  const Tensor zero = constant(graph_of(b), Array::scalar(0.0F));
  return {emit_static(tuned_matmul_op, params, {zero, node.input(0), emit_static(pack_panels_op, params, {b}, packed)},
                      node.output()->type().static_shape())};
}

Tensors start_from_addend(const ir::Node& sum) {
  for (int side = 0; side < 2; ++side) {
    const ir::Node& matmul = sum.input(side)->producer();
    const Tensor addend = sum.input(1 - side);
    const bool starts_from_zeros = is_tunable(matmul) || (matmul.is(tuned_matmul_op) && matmul.input(0).rank() == 0);
    if (!starts_from_zeros || matmul.output()->users().size() > 1 || !addend->type().is_static() || addend.rank() == 0)
      continue;
    const Type& result = matmul.output()->type();
    const bool is_row = addend->type().dim(-1) == result.dim(-1) && addend->type().element_count() == result.dim(-1);
    if (sum.output()->type().shape != result.shape || (!is_row && addend.shape() != result.shape)) continue;
    const TunedMatmul params = matmul.is(tuned_matmul_op) ? matmul.params.as<TunedMatmul>() : params_of(matmul);
    return {emit_static(tuned_matmul_op, params, {addend, matmul.inputs().end()[-2], matmul.inputs().back()},
                        result.static_shape())};
  }
  return {};
}

constexpr KernelEntry kKernels[] = {
    {&ops::matmul_op, make_matmul},
    {.op = &tuned_matmul_op, .make = make_tuned_matmul, .in_place = true},
    {&pack_panels_op, make_packer},
};

}  // namespace

Tensors tune_matmul(const ir::Node& node) {
  if (node.is(ops::add_op)) return start_from_addend(node);
  return is_tunable(node) ? pack_invariant_operand(node) : Tensors{};
}

double matmul_flops(const ir::Node& node) {
  if (!node.is(ops::matmul_op) && !node.is(tuned_matmul_op)) return 0;
  const Matmul& how = node.is(ops::matmul_op) ? node.params.as<Matmul>() : node.params.as<TunedMatmul>().how;
  const Dim& depth = node.inputs().end()[-2]->type().dim(how.transpose_a ? -2 : -1);
  return 2 * static_cast<double>(node.output()->type().element_count().size()) * static_cast<double>(depth.size());
}

KernelTable matmul_kernels() { return kKernels; }

}  // namespace regraft::cpu
