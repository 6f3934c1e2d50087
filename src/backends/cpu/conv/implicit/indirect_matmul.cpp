#include "backends/cpu/conv/implicit/indirect_matmul.h"

#include <algorithm>
#include <array>

#include "array/index_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/conv/implicit/indirect_matmul.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/conv/sliding-inl.h"
#include "backends/cpu/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::implicit::HWY_NAMESPACE {
namespace {

using namespace cpu::HWY_NAMESPACE;

constexpr bool kHas32Registers = HWY_ARCH_ARM_A64 || hn::MaxLanes(hn::ScalableTag<float>()) == 16;
/// So many terms of a tile's columns stay in the first-level cache, or nearly. More do if it is one vector wide.
constexpr int64_t kDepth = 192;
constexpr int64_t kDepthOfOneVector = 450;
/// So many rows take turns with those terms, and their sums wait on the stack meanwhile.
constexpr int64_t kMostRows = 144;
// Among the shapes of a tile.
constexpr int64_t kTallest = 12;
constexpr int64_t kWidest = 8;

template <class T>
constexpr int64_t kLanes = hn::MaxLanes(hn::ScalableTag<T>());

/// Keeps g++ from taking an address apart, and adding it up again for each term.
template <class T>
HWY_INLINE const T* as_one_pointer(const void* base, int64_t offset) {
  const T* pointer = static_cast<const T*>(base) + offset;
  asm("" : "+r"(pointer));
  return pointer;
}

/// Stores the columns of one vector from `lane` on, for all rows of a tile, in ever narrower vectors.
template <class T, size_t kCap = kLanes<T>>
HWY_INLINE void store_columns(const IndirectMatmul& tile, const T* totals, Columns columns, const float* bias,
                              int64_t lane = 0) {
  const hn::CappedTag<T, kCap> d;
  const EpilogueArgs epilogue = tile.epilogue;
  const bool adds = tile.adds_to_c;
  const bool by_row = tile.has_bias_by_row;
  const std::span<const Offsets> rows = tile.rows;
  T* const c = static_cast<T*>(tile.c);
  for (; lane + int64_t{kCap} <= columns.count && (kCap == 1 || tile.column_stride == 1); lane += kCap) {
    const int64_t column = columns.c + lane * tile.column_stride;
    for (size_t i = 0; i < rows.size(); ++i) {
      const int64_t at = rows[i].second + column;
      auto sum = hn::LoadU(d, totals + i * kLanes<T> + lane);
      if (adds) sum = hn::Add(sum, hn::LoadU(d, c + at));
      if constexpr (std::is_same_v<T, float>) {
        if (bias) sum = hn::Add(sum, by_row ? hn::Set(d, bias[i]) : hn::LoadU(d, bias + lane));
        sum = apply_epilogue(d, sum, epilogue, at);
      }
      hn::StoreU(sum, d, c + at);
    }
  }
  if constexpr (kCap > 1) {
    if (lane < columns.count) store_columns<T, (kCap > 4 ? kCap / 2 : 1)>(tile, totals, columns, bias, lane);
  }
}

/// For a tile that is not full, or whose vectors are not whole. `totals` has `pitch` rows for each vector.
template <class T>
HWY_NOINLINE void store_ragged(const IndirectMatmul& tile, const T* totals, int64_t pitch) {
  const float* bias = tile.epilogue.bias;
  const bool only_moves = tile.column_stride != 1 && !tile.adds_to_c && !bias && !tile.epilogue.is_needed();
  for (int64_t j = 0; only_moves && j < std::ssize(tile.vectors); ++j) {
    for (int64_t i = 0, count = tile.vectors[j].count, stride = tile.column_stride; i < std::ssize(tile.rows); ++i) {
      T* const c = static_cast<T*>(tile.c) + tile.rows[i].second + tile.vectors[j].c;
      for (int64_t lane = 0; lane < count; ++lane) c[lane * stride] = totals[(j * pitch + i) * kLanes<T> + lane];
    }
  }
  for (int64_t j = 0; !only_moves && j < std::ssize(tile.vectors); ++j) {
    store_columns(tile, totals + j * pitch * kLanes<T>, tile.vectors[j],
                  bias && !tile.has_bias_by_row ? bias + j * kLanes<T> : bias);
  }
}

IndirectMatmul with_rows(IndirectMatmul matmul, int64_t first, int64_t most) {
  matmul.rows = matmul.rows.subspan(first, std::min(most, std::ssize(matmul.rows) - first));
  if (matmul.epilogue.bias && matmul.has_bias_by_row) matmul.epilogue.bias += first;
  return matmul;
}

/// The sums of one tile, in registers. If it is not full, it repeats its last row and its last vector.
template <class T, int Rows, int Vectors>
struct Tile {
  static constexpr hn::ScalableTag<T> kTag{};
  using V = hn::Vec<decltype(kTag)>;

  /// Calls `body(sum, row, vector)`. The fewer of the two kinds of factor are the ones to wait in registers.
  template <class Body>
  HWY_INLINE void for_each(const Body& body) {
#pragma GCC unroll 24
    for (int n = 0; n < Rows * Vectors; ++n)
      Rows < Vectors ? body(sums[n], n % Rows, n / Rows) : body(sums[n], n / Vectors, n % Vectors);
  }

  HWY_INLINE void add_term(const T* const (&a)[Rows], const T* const (&b)[Vectors], Offsets term) {
    V left[Rows];
    V right[Vectors];
    for_each([&](V& sum, int i, int j) HWY_ATTR {
      if (j == 0) left[i] = in_register(hn::Set(kTag, a[i][term.first]));
      if (i == 0) right[j] = in_register(hn::LoadU(kTag, b[j] + term.second));
      add_product(sum, left[i], right[j]);
    });
  }

  HWY_INLINE void add_three_terms(const T* const (&a)[Rows], const T* b, const Offsets* terms) {
    const auto row = [&](int i) HWY_ATTR {
      const int own = std::min(i, Rows - 1);
      return hn::Set(kTag, a[own][terms[i - own].first]);
    };
    add_sliding<Rows>(sums, row, [&](int k) HWY_ATTR { return hn::LoadU(kTag, b + terms[k].second); });
  }

  HWY_INLINE void add_terms(const T* const (&a)[Rows], const T* const (&b)[Vectors], std::span<const Offsets> terms) {
    const Offsets* term = terms.data();
    const Offsets* const end = term + terms.size();
    // With one vector, loading the factors takes longer than multiplying them, unless neighbouring windows share them.
    if constexpr (Vectors == 1) {
      const int64_t step = a[1] - a[0];
      bool is_even = true;
      for (int i = 2; i < Rows; ++i) is_even &= a[i] - a[i - 1] == step;
      while (is_even && end - term >= 3) {
        const bool slides = term[1].first - term[0].first == step && term[2].first - term[1].first == step;
        if (!slides && term == terms.data()) break;
        slides ? add_three_terms(a, b[0], term) : add_term(a, b, *term);
        term += slides ? 3 : 1;
      }
    }
    for (; term != end; ++term) add_term(a, b, *term);
  }

  HWY_INLINE void store(const IndirectMatmul& strip, int64_t row) {
    const Offsets* const rows = &strip.rows[row];
    int64_t columns[Vectors];
    for (int j = 0; j < Vectors; ++j) columns[j] = strip.vectors[j].c;
    T* const c = static_cast<T*>(strip.c);
    if (strip.adds_to_c)
      for_each([&](V& sum, int i, int j)
                   HWY_ATTR { sum = hn::Add(sum, hn::LoadU(kTag, c + rows[i].second + columns[j])); });
    if constexpr (std::is_same_v<T, float>) {
      const EpilogueArgs& epilogue = strip.epilogue;
      if (epilogue.bias && strip.has_bias_by_row)
        for_each([&](V& sum, int i, int) HWY_ATTR { sum = hn::Add(sum, hn::Set(kTag, epilogue.bias[row + i])); });
      if (epilogue.bias && !strip.has_bias_by_row)
        for_each([&](V& sum, int, int j)
                     HWY_ATTR { sum = hn::Add(sum, hn::LoadU(kTag, epilogue.bias + j * kLanes<T>)); });
      apply_epilogue_to_all(kTag, epilogue, [&](const auto& step) HWY_ATTR {
        for_each([&](V& sum, int i, int j) HWY_ATTR { step(sum, rows[i].second + columns[j]); });
      });
    }
    int64_t starts[Rows];
    for (int i = 0; i < Rows; ++i) starts[i] = rows[i].second;
    for_each([&](V& sum, int i, int j) HWY_ATTR { hn::StoreU(sum, kTag, c + starts[i] + columns[j]); });
  }

  V sums[Rows * Vectors];
};

/// Asks for the memory that storing a tile will touch, which then arrives during its sums.
template <class T>
HWY_INLINE void prefetch_destination(const IndirectMatmul& strip, std::span<const Offsets> rows) {
  const float* const operand = strip.epilogue.addend ? strip.epilogue.addend : strip.epilogue.relu_mask;
  for (size_t j = 0; j < strip.vectors.size(); j += 64 / sizeof(T) / kLanes<T>) {
    for (const Offsets& row : rows) {
      __builtin_prefetch(static_cast<T*>(strip.c) + row.second + strip.vectors[j].c, 1);
      if (operand) __builtin_prefetch(operand + row.second + strip.vectors[j].c);
    }
  }
}

/// A strip is one tile wide. Between the blocks of its terms, the sums of its tiles wait in `totals`.
template <class T, int Rows, int Vectors>
HWY_NOINLINE HWY_FLATTEN void sum_strip(const IndirectMatmul& strip, bool is_first, bool is_last, T* totals) {
  using Sums = Tile<T, Rows, Vectors>;
  using V = typename Sums::V;
  const T* b[Vectors];
  bool is_whole = strip.column_stride == 1 && strip.vectors.size() == Vectors;
  for (size_t j = 0; j < Vectors; ++j) {
    const Columns& columns = strip.vectors[std::min(j, strip.vectors.size() - 1)];
    b[j] = as_one_pointer<T>(strip.b, columns.b);
    is_whole &= columns.count == kLanes<T>;
  }
  const int64_t rows = std::ssize(strip.rows);
  for (int64_t row = 0; row < rows; row += Rows, totals += is_first && is_last ? 0 : Rows * Vectors * kLanes<T>) {
    const T* a[Rows];
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i) a[i] = as_one_pointer<T>(strip.a, strip.rows[std::min(row + i, rows - 1)].first);
    if (is_last && strip.terms.size() > 32)
      prefetch_destination<T>(strip, strip.rows.subspan(row, std::min<int64_t>(Rows, rows - row)));
    const auto total = [&](int i, int j) { return totals + (j * Rows + i) * kLanes<T>; };
    Sums tile;
    tile.for_each([&](V& sum, int i, int j)
                      HWY_ATTR { sum = is_first ? hn::Zero(Sums::kTag) : hn::Load(Sums::kTag, total(i, j)); });
    tile.add_terms(a, b, strip.terms);
    if (is_last && is_whole && row + Rows <= rows) {
      tile.store(strip, row);
    } else {
      tile.for_each([&](V& sum, int i, int j) HWY_ATTR { hn::Store(sum, Sums::kTag, total(i, j)); });
      if (is_last) store_ragged(with_rows(strip, row, Rows), totals, Rows);
    }
  }
}

template <class T>
struct TileShape {
  int64_t rows;
  int64_t vectors;
  void (*sum)(const IndirectMatmul&, bool, bool, T*);
};

template <class T, int Rows, int Vectors>
constexpr TileShape<T> kTile{Rows, Vectors, sum_strip<T, Rows, Vectors>};

template <class T>
constexpr auto tile_shapes() {
  if constexpr (std::is_integral_v<T>) {
    return std::array{kTile<T, 4, 2>, kTile<T, 1, 4>};
  } else if constexpr (kHas32Registers) {
    return std::array{kTile<T, 6, 4>, kTile<T, 7, 3>, kTile<T, 8, 2>, kTile<T, 8, 1>,
                      kTile<T, 4, 4>, kTile<T, 3, 6>, kTile<T, 2, 6>, kTile<T, 1, 8>};
  } else {
    return std::array{kTile<T, 6, 2>, kTile<T, 4, 3>, kTile<T, 8, 1>, kTile<T, 4, 2>,
                      kTile<T, 3, 4>, kTile<T, 2, 5>, kTile<T, 1, 8>};
  }
}

template <class T>
TileShape<T> best_tile(int64_t rows, int64_t vectors) {
  static constexpr auto kShapes = tile_shapes<T>();
  // Eight sums hide their latency. Loads mostly run beside the arithmetic.
  return std::ranges::min(kShapes, {}, [&](const TileShape<T>& tile) {
    const int64_t loads = tile.rows + tile.vectors;
    const int64_t time = 2 * std::max({tile.rows * tile.vectors, loads, int64_t{8}}) + loads;
    return static_cast<float>(divide_up(rows, tile.rows) * time) / static_cast<float>(std::min(tile.vectors, vectors));
  });
}

/// In as few runs as the results lie in.
void activate(const IndirectMatmul& matmul) {
  float* const c = static_cast<float*>(matmul.c);
  int64_t begin = 0;
  int64_t end = 0;
  for (const Offsets& row : matmul.rows) {
    for (const Columns& columns : matmul.vectors) {
      const int64_t adjacent = matmul.column_stride == 1 ? columns.count : 1;
      for (int64_t lane = 0; lane < columns.count; lane += adjacent, end += adjacent) {
        const int64_t at = row.second + columns.c + lane * matmul.column_stride;
        if (at == end) continue;
        matmul.epilogue.activate(c + begin, end - begin);
        begin = end = at;
      }
    }
  }
  matmul.epilogue.activate(c + begin, end - begin);
}

/// A few rows, and all columns.
template <class T>
void multiply_rows(const IndirectMatmul& matmul, TileShape<T> shape) {
  HWY_ALIGN T totals[(kMostRows + 2 * kTallest) * kWidest * kLanes<T>];
  const int64_t terms = std::ssize(matmul.terms);
  const int64_t deepest = matmul.vectors.size() == 1 ? kDepthOfOneVector : kDepth;
  // Whole lines of a 3x3 kernel.
  const int64_t depth = 3 * std::max<int64_t>(divide_up(terms, 3 * std::max<int64_t>(divide_up(terms, deepest), 1)), 1);
  const int64_t blocks = std::max<int64_t>(divide_up(terms, depth), 1);
  IndirectMatmul strip = matmul;
  for (std::span<const Columns> left = matmul.vectors; !left.empty(); left = left.subspan(strip.vectors.size())) {
    if (std::ssize(left) < shape.vectors) shape = best_tile<T>(std::ssize(matmul.rows), std::ssize(left));
    strip.vectors = left.first(std::min(shape.vectors, std::ssize(left)));
    for (int64_t block = 0; block < blocks; ++block) {
      strip.terms = matmul.terms.subspan(block * depth, std::min(depth, terms - block * depth));
      shape.sum(strip, block == 0, block + 1 == blocks, totals);
    }
    if (strip.epilogue.bias && !strip.has_bias_by_row) strip.epilogue.bias += std::ssize(strip.vectors) * kLanes<T>;
  }
  if (matmul.epilogue.activation) activate(matmul);
}

/// How many of the first rows are evenly spaced in a.
[[maybe_unused]] int64_t line_length(std::span<const Offsets> rows) {
  int64_t length = 1;
  while (length < std::ssize(rows) && rows[length].first - rows[length - 1].first == rows[1].first - rows[0].first)
    ++length;
  return length;
}

template <class T>
void multiply(const IndirectMatmul& matmul) {
  const int64_t rows = std::ssize(matmul.rows);
  if (rows == 0 || matmul.vectors.empty()) return;
  TileShape<T> shape = best_tile<T>(rows, std::ssize(matmul.vectors));
  // Eight sums only just hide their latency. More pay if a tile does not straddle lines, and so shares its loads.
  if constexpr (std::is_same_v<T, float> && kHas32Registers) {
    if (matmul.vectors.size() == 1 && line_length(matmul.rows) % kTallest == 0) shape = kTile<T, kTallest, 1>;
  }
  // With few terms, what counts is to write the result nearly in order.
  const bool is_shallow = matmul.terms.size() <= 32 && std::ssize(matmul.vectors) > shape.vectors;
  const int64_t most = is_shallow ? 2 * shape.rows : kMostRows;
  const int64_t step = round_up(divide_up(rows, divide_up(rows, most)), shape.rows);
  for (int64_t row = 0; row < rows; row += step) multiply_rows(with_rows(matmul, row, step), shape);
}

template <class T>
constexpr IndirectKernel kKernel{multiply<T>, kLanes<T>, kLanes<T>*(kHas32Registers ? 4 : 2)};

IndirectKernel kernel_for(DType dtype) {
  if (dtype == DType::float32) return kKernel<float>;
  if (dtype == DType::float64) return kKernel<double>;
  return size_of(dtype) == 4 ? kKernel<uint32_t> : kKernel<uint64_t>;
}

}  // namespace
}  // namespace regraft::cpu::implicit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu::implicit {

HWY_EXPORT(kernel_for);

IndirectKernel indirect_kernel(DType dtype) {
  if (size_of(dtype) < 4) unsupported("cannot convolve {}, whose sums would overflow: cast it to a wider type", dtype);
  return HWY_DYNAMIC_DISPATCH(kernel_for)(dtype);
}

}  // namespace regraft::cpu::implicit
#endif
