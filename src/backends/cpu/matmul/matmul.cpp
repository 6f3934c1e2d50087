// The kernels of matmuls. tuned.cpp has the rewrites that lead to them.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "array/convert.h"
#include "array/index_math.h"
#include "backends/cpu/conv/onednn.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/matmul/batch.h"
#include "backends/cpu/matmul/fixed_point.h"
#include "backends/cpu/matmul/thin.h"
#include "backends/cpu/matmul/tuned.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

using ops::Matmul;

/// Which of a kernel's inputs hold an operand.
struct OperandInputs {
  size_t levels;
  /// What each matrix of its batch takes.
  int64_t bytes;
  std::optional<size_t> scale = {};
  std::optional<size_t> zero_point = {};

  MatrixData at(const Buffers& buffers, int64_t matrix) const {
    MatrixData data(buffers.in<std::byte>(levels) + matrix * bytes);
    if (scale) data.scale = buffers.inputs[*scale];
    if (zero_point) data.zero_point = buffers.inputs[*zero_point];
    return data;
  }
};

/// Unless it is zeros, it is input 0.
enum class Start : uint8_t { zeros, row, whole };

struct Problem {
  MatmulBatch batch;
  OperandInputs a;
  OperandInputs b;
  MatmulFormats formats = {};
  Start start = Start::zeros;
  bool is_packed = false;
  Epilogue epilogue = {};
  size_t first_of_epilogue = 0;

  bool is_plain() const { return formats.arithmetic == Arithmetic::plain && !formats.a && !formats.b && !is_packed; }

  template <class T>
  MatmulOperandsOf<T> operands(const Buffers& buffers, int64_t i) const {
    const int64_t n = batch.shape.n;
    const int64_t offset = i * batch.shape.m * n;
    MatmulOperandsOf<T> found{a.at(buffers, batch.from_a[i]), b.at(buffers, batch.from_b[i]),
                              buffers.out<T>() + offset};
    if (start == Start::row) found.start = {buffers.in<T>(0), 0};
    if (start == Start::whole) found.start = {buffers.in<T>(0) + offset, n};
    found.epilogue = epilogue.on(buffers, first_of_epilogue).from(offset);
    return found;
  }
};

/// With a and b as inputs `first` and the next.
Problem problem_of(const MatmulBatch& batch, size_t first, DType a, DType b) {
  const auto [m, n, k, transpose_a, transpose_b] = batch.shape;
  return {
      batch, {first, m * k * static_cast<int64_t>(size_of(a))}, {first + 1, k * n * static_cast<int64_t>(size_of(b))}};
}

// Two more methods with the interface of a BlockedMatmul.

/// For sums that take less time than packing would.
template <class T>
struct PlainMatmul {
  static bool suits(const Problem& problem) {
    const auto [m, n, k, transpose_a, transpose_b] = problem.batch.shape;
    return k == 0 || (m * n * k <= 128 && problem.is_plain());
  }

  static int64_t parts() { return 1; }
  static size_t scratch_bytes() { return 0; }
  void run_part(int64_t /*part*/, const MatmulOperandsOf<T>& operands, void* scratch) const {
    (*this)(operands, scratch);
  }
  void operator()(const MatmulOperandsOf<T>& operands, void* /*scratch*/) const {
    const auto element = [](MatrixOf<T> x, int64_t row, int64_t column) {
      return x.data[row * x.row_stride + column * x.column_stride];
    };
    const MatrixOf<T> a = shape.a(static_cast<const T*>(operands.a.levels));
    const MatrixOf<T> b = shape.b(static_cast<const T*>(operands.b.levels));
    for (int64_t row = 0; row < shape.m; ++row) {
      for (int64_t column = 0; column < shape.n; ++column) {
        T sum = 0;
        for (int64_t i = 0; i < shape.k; ++i) sum += element(a, row, i) * element(b, i, column);
        operands.c[row * shape.n + column] = operands.start.data ? sum + element(operands.start, row, column) : sum;
      }
    }
  }

  MatmulShape shape;
};

/// It shares its work among the team by itself, if it is not in one.
struct OneDnnMatmul {
  /// It has wider tiles for AVX-512. Elsewhere ours is faster, as it packs less, starts from what is to be added, and
  /// costs nothing to call.
  static bool suits(const Problem& problem) {
    const MatmulShape& shape = problem.batch.shape;
    // It is slow to pack a transposed b, and reads what is to be added in a pass that only long sums make up for.
    if (shape.transpose_b || (problem.start != Start::zeros && shape.k <= 384)) return false;
    return problem.is_plain() && panel_width() > 16 && std::min({shape.m, shape.n, shape.k}) > 128;
  }

  static int64_t parts() { return 1; }
  static size_t scratch_bytes() { return 0; }
  void run_part(int64_t /*part*/, const MatmulOperands& operands, void* scratch) const { (*this)(operands, scratch); }
  void operator()(const MatmulOperands& operands, void* /*scratch*/) const {
    onednn::multiply(shape, static_cast<const float*>(operands.a.levels), static_cast<const float*>(operands.b.levels),
                     operands.start, operands.c);
  }

  MatmulShape shape;
};

/// With the call itself, which is most of a tiny one.
int64_t cost_in_batch(const MatmulShape& shape) { return shape.cost() + 512; }

template <class T, class Method>
Kernel make_batch(const Problem& problem, const Method& method, bool is_spread) {
  const int64_t count = problem.batch.count();
  const int64_t cost = cost_in_batch(problem.batch.shape);
  if (!is_spread) {
    const auto run = [=, round = items_per_round(cost)](const Buffers& buffers) {
      for (int64_t i = 0; i < count; ++i) {
        if (i > 0 && i % round == 0) allow_interrupt();
        method(problem.operands<T>(buffers, i), buffers.scratch);
      }
    };
    return {run, method.scratch_bytes()};
  }
  const int64_t parts = method.parts();
  const size_t share = method.scratch_bytes() / parts;
  const int64_t round = round_up(items_per_round(cost / parts), thread_count());
  const auto run = [=](const Buffers& buffers) {
    for (int64_t first = 0; first < count * parts; first += round) {
      if (first > 0) allow_interrupt();
      parallel_for(std::min(round, count * parts - first), cost / parts, [&](Range range) {
        for (int64_t i = first + range.begin; i < first + range.end; ++i) {
          method.run_part(i % parts, problem.operands<T>(buffers, i / parts),
                          static_cast<std::byte*>(buffers.scratch) + range.thread * share);
        }
      });
    }
  };
  return {run, share * threads_for(count * parts, cost / parts)};
}

/// T is the type of the sums.
template <class T>
Kernel make_products(const Problem& problem) {
  const MatmulShape& shape = problem.batch.shape;
  const auto [parts, is_spread] = split_batch(problem.batch.count(), cost_in_batch(shape));
  const auto blocked = [&, parts = parts, is_spread = is_spread](bool may_cut_depth) {
    const BlockedMatmulOf<T> method(shape, problem.is_packed, parts, problem.formats, may_cut_depth);
    return make_batch<T>(problem, method, is_spread);
  };
  if (problem.epilogue.has_nonlinearity()) return blocked(false);
  if (PlainMatmul<T>::suits(problem)) return make_batch<T>(problem, PlainMatmul<T>{shape}, is_spread);
  if (!problem.is_packed && ThinMatmul<T>::suits(shape, problem.formats))
    return make_batch<T>(problem, ThinMatmul<T>(shape, problem.formats, parts, !is_spread), is_spread);
  if constexpr (std::is_same_v<T, float>) {
    const bool is_its_own_split = parts == (is_spread ? 1 : thread_count());
    if (is_its_own_split && OneDnnMatmul::suits(problem)) return make_batch<T>(problem, OneDnnMatmul{shape}, is_spread);
  }
  return blocked(!is_spread);
}

/// Integers of 8 and 16 bits wrap around, so they are the low bits of a product in 32.
Kernel make_narrow_matmul(const KernelRequest& request, const MatmulBatch& batch) {
  const Kernel wide = make_products<uint32_t>(problem_of(batch, 0, DType::uint32, DType::uint32));
  const std::array counts{element_count(request.shape(0)), element_count(request.shape(1)),
                          element_count(request.output_shape())};
  const auto run = [wide, counts, dtype = request.dtype()](const Buffers& buffers) {
    auto* const a = reinterpret_cast<uint32_t*>(static_cast<std::byte*>(buffers.scratch) + wide.scratch_bytes);
    uint32_t* const b = a + counts[0];
    void* const c = b + counts[1];
    convert(buffers.inputs[0], dtype, a, DType::uint32, counts[0]);
    convert(buffers.inputs[1], dtype, b, DType::uint32, counts[1]);
    const void* const inputs[] = {a, b};
    wide.run({inputs, &c, buffers.scratch});
    convert(c, DType::uint32, buffers.outputs[0], dtype, counts[2]);
  };
  return {run, wide.scratch_bytes + sizeof(uint32_t) * (counts[0] + counts[1] + counts[2])};
}

Kernel make_matmul(const KernelRequest& request) {
  const MatmulBatch batch(request.params<Matmul>(), request.shape(0), request.shape(1), request.output_shape());
  const DType dtype = request.dtype();
  const Problem problem = problem_of(batch, 0, dtype, dtype);
  if (dtype == DType::float32) return make_products<float>(problem);
  if (dtype == DType::float64) return make_products<double>(problem);
  // The bits of a sum of products do not depend on whether the integers are signed.
  if (size_of(dtype) == 8) return make_products<uint64_t>(problem);
  return size_of(dtype) == 4 ? make_products<uint32_t>(problem) : make_narrow_matmul(request, batch);
}

Kernel make_tuned_matmul(const KernelRequest& request) {
  const auto& [how, a, b, is_packed, may_use_bfloat16, allows_fixed_point, epilogue] = request.params<TunedMatmul>();
  const MatmulBatch batch(how, a.shape.empty() ? request.shape(1) : a.shape,
                          b.shape.empty() ? request.shape(2) : b.shape, request.output_shape());
  Problem problem = problem_of(batch, 1, request.dtype(1), request.dtype(2));
  problem.is_packed = is_packed;
  const Shape start = request.shape(0);
  problem.start = start.empty() ? Start::zeros : start == request.output_shape() ? Start::whole : Start::row;

  size_t next = 3;
  const auto encode = [&](const Encoding& given, const StoredMatrix& plain, OperandInputs& inputs) {
    if (given.scale) inputs.scale = next++;
    if (given.zero_point) inputs.zero_point = next++;
    return given || plain.dtype == DType::float32 ? given : Encoding{plain};
  };
  problem.formats.a = encode(a.encoding, batch.shape.stored_a(request.dtype(1)), problem.a);
  problem.formats.b = encode(b.encoding, batch.shape.stored_b(request.dtype(2)), problem.b);
  problem.epilogue = epilogue;
  problem.first_of_epilogue = next;
  if (allows_fixed_point && batch.count() == 1 && FixedPointMatmul::suits(batch.shape, problem.formats)) {
    const FixedPointMatmul method(batch.shape, problem.formats);
    return {[=](const Buffers& buffers) { method(problem.operands<float>(buffers, 0), buffers.scratch); },
            method.scratch_bytes()};
  }
  const bool is_bfloat16 = request.dtype(1) == DType::bfloat16 && request.dtype(2) == DType::bfloat16;
  if ((may_use_bfloat16 || is_bfloat16) && !is_packed) problem.formats.arithmetic = bfloat16_arithmetic();
  return make_products<float>(problem);
}

Kernel make_integer_matmul(const KernelRequest& request) {
  const int64_t of_a = element_count(request.shape(2));
  const int64_t of_b = element_count(request.shape(3));
  const MatmulBatch batch(request.params<Matmul>(), request.shape(0), request.shape(1), request.output_shape(),
                          of_a == 1);
  Problem problem = problem_of(batch, 0, request.dtype(0), request.dtype(1));
  problem.a.zero_point = 2;
  problem.b.zero_point = 3;
  problem.formats = {int8_arithmetic(),
                     {batch.shape.stored_a(request.dtype(0)), {}, StoredMatrix::of(request.dtype(2), 1, of_a)},
                     {batch.shape.stored_b(request.dtype(1)), {}, StoredMatrix::of(request.dtype(3), 1, of_b)}};
  return make_products<uint32_t>(problem);
}

Kernel make_packer(const KernelRequest& request) {
  const Shape b = request.shape();
  const bool transposed = request.params<Matmul>().transpose_b;
  return {[k = b[transposed ? 1 : 0], n = b[transposed ? 0 : 1], transposed](const Buffers& buffers) {
    pack_panels(transposed ? Matrix{buffers.in<float>(), 1, k} : Matrix{buffers.in<float>(), n}, k, n,
                buffers.out<float>());
  }};
}

/// For what reads quantised weights and is not a matmul.
Kernel make_dequantize(const KernelRequest& request) {
  const auto& layout = request.params<ops::QuantizedLayout>();
  const Encoding encoding =
      encoding_of(layout, request.inputs[0]->type, &request.inputs[1]->type, &request.inputs[2]->type);
  return {[encoding, columns = layout.columns](const Buffers& buffers) {
    const MatrixData data = OperandInputs{0, 0, 1, 2}.at(buffers, 0);
    parallel_for(encoding.levels.rows, columns, [&](Range range) {
      constexpr int64_t kRows = 16;
      constexpr int64_t kColumns = 256;
      float floats[kRows * kColumns];
      for (int64_t row = range.begin; row < range.end; row += kRows) {
        for (int64_t column = 0; column < columns; column += kColumns) {
          const MatrixBlock block{row, column, std::min(kRows, range.end - row), std::min(kColumns, columns - column)};
          decode({encoding, data}, block, {floats, kColumns, panel_width()});
          for (int64_t i = 0; i < block.rows; ++i)
            std::copy_n(floats + i * kColumns, block.columns, buffers.out<float>() + (row + i) * columns + column);
        }
      }
    });
  }};
}

constexpr KernelEntry kKernels[] = {
    {&ops::matmul_op, make_matmul},
    {.op = &tuned_matmul_op, .make = make_tuned_matmul, .only_moves = true, .in_place = true},
    {&pack_panels_op, make_packer},
    {&ops::integer_matmul_op, make_integer_matmul},
    {&ops::dequantize_op, make_dequantize},
};

}  // namespace

KernelTable matmul_kernels() { return kKernels; }

}  // namespace regraft::cpu
