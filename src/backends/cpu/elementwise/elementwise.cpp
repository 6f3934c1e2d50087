// Runs a chain of elementwise ops tile by tile, so that its intermediate values never leave the first-level cache.
#include <algorithm>
#include <utility>

#include "array/convert.h"
#include "array/dispatch.h"
#include "array/index_math.h"
#include "backends/cpu/elementwise/element_loops.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/movement/strided.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/reduction/reduction.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "passes/fuse.h"

namespace regraft::cpu {
namespace {

constexpr int64_t kTile = 512;
/// For a loop that goes row by row.
constexpr int64_t kShortestRow = 16;
/// It is worth a call of each loop.
constexpr int64_t kLongRow = 128;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kMargin = kCacheLine;
constexpr size_t kMostOperands = 4;
constexpr size_t kMostValues = 2 * kLargestFusion * (kMostOperands + 1);

/// Writes `rows` rows of `columns` elements, from an operand whose strides are given in elements.
using Expand = void (*)(void* tile, const void* source, int64_t rows, int64_t row_stride, int64_t columns,
                        int64_t column_stride);

template <class T>
void expand(void* tile, const void* source, int64_t rows, int64_t row_stride, int64_t columns, int64_t column_stride) {
  auto* to = static_cast<T*>(tile);
  const auto* from = static_cast<const T*>(source);
  if (row_stride != 0 && column_stride != 0) {
    for (int64_t row = 0; row < rows; ++row) std::copy_n(from + row * row_stride, columns, to + row * columns);
  } else if (row_stride != 0) {
    // In whole pieces, which may run into the next row, or into the margin of the buffer.
    constexpr int64_t kPiece = kMargin / sizeof(T);
    for (int64_t row = 0; row < rows; ++row, to += columns) {
      const T value = from[row];
      for (int64_t column = 0; column < columns; column += kPiece) std::fill_n(to + column, kPiece, value);
    }
  } else if (column_stride == 0) {
    std::fill_n(to, rows * columns, T{*from});
  } else {
    std::copy_n(from, columns, to);
    const int64_t total = rows * columns;
    for (int64_t done = columns; done < total; done *= 2) std::copy_n(to, std::min(done, total - done), to + done);
  }
}

Expand expander(DType dtype) {
  return dispatch_width(dtype, []<class T>(T) -> Expand { return expand<T>; });
}

/// Roughly, in the units of `parallel_for`.
int64_t cost_per_element(const Fused::Instruction& instruction) {
  const OpDef& op = *instruction.op;
  if (instruction.is_per_row || is_cheap(op) || &op == &ops::cast_op) return 1;
  return vector_loop(op, instruction.dtype) ? 10 : 4 * kScalarCost;
}

/// Whether a cast gives the same in two steps. An integer that float32 rounds is infinite as a float16.
bool passes_through_float32(DType from, DType to) {
  const bool is_exact = from == DType::float16 || from == DType::bfloat16 || (to == DType::float16 && !is_float(from));
  return is_exact && from != to && cast_loop(from, DType::float32) != nullptr;
}

class Elementwise {
 public:
  Elementwise(const Fused& fused, const KernelRequest& request) {
    const bool has_rows = std::ranges::any_of(fused.instructions, &Fused::Instruction::is_per_row);
    collapse_axes(fused, request, has_rows);
    const int64_t columns = shape_.end()[-1];
    const int64_t rows = shape_.end()[-2];
    // Equal tiles, of whole vectors.
    column_tiles_ = has_rows ? 1 : divide_up(columns, kTile);
    tile_columns_ = column_tiles_ == 1 ? columns : round_up(divide_up(columns, column_tiles_), 16);
    if (std::ranges::count(fused.instructions, &sum_chunks_op, &Fused::Instruction::op) > 0)
      tile_columns_ = kChunkOfRow;
    column_tiles_ = divide_up(columns, tile_columns_);
    tile_rows_ = std::clamp<int64_t>((has_rows ? kChunkOfRow : kTile) / tile_columns_, 1, rows);
    // Long rows of a slice are read where they lie, one at a time.
    const auto is_sliced = [&](const Input& input) {
      return input.strides.back() != 0 && input.strides.end()[-2] > columns;
    };
    if (columns >= kLongRow && std::ranges::any_of(inputs_, is_sliced)) tile_rows_ = 1;
    row_tiles_ = divide_up(rows, tile_rows_);
    tiles_ = element_count({shape_.begin(), shape_.end() - 2}) * row_tiles_ * column_tiles_;
    plan_steps(fused, request);
    plan_inputs(request);
    plan_buffers();
    plan_prefetches(fused, request);
    for (const Fused::Instruction& instruction : fused.instructions)
      cost_ += tile_rows_ * tile_columns_ * cost_per_element(instruction);
  }

  size_t scratch_bytes() const {
    return thread_bytes_ * (bands_ == 0 ? threads_for(tiles_, cost_) : threads_for(bands_, cost_of_band()));
  }

  void operator()(const Buffers& buffers) const {
    if (bands_ == 0) return parallel_for(tiles_, cost_, [&](Range range) { run(buffers, range, 0); });
    parallel_for(bands_, cost_of_band(), [&](Range range) {
      for (int64_t band = range.begin; band < range.end; ++band) {
        for (const Step& step : steps_) {
          if (step.add) std::fill_n(sums_of(buffers, step, band), shape_.back() * step.width, std::byte{});
        }
        run(buffers, {tiles_ * band / bands_, tiles_ * (band + 1) / bands_, range.thread}, band);
      }
    });
  }

 private:
  struct Input {
    /// In elements, and 0 along an axis that is broadcast.
    Shape strides = {};
    int64_t offset = 0;
    int64_t width = 0;
    /// Null if the tiles can be read where they are.
    Expand expand = nullptr;
    size_t buffer = 0;
  };

  /// It has one of the loops, a reduction or an expansion, or else is a cast with no loop of its own.
  struct Step {
    DType from;
    DType to;
    std::vector<int> operands;
    bool is_per_row = false;
    ElementLoop loop = nullptr;
    RowLoop by_row = nullptr;
    FoldFunction reduce = nullptr;
    /// If it is there, `reduce` sums the rows of a tile in the buffer, and this adds them to those of its band.
    ElementLoop add = nullptr;
    /// Spreads one element for each row over the tile.
    Expand expand = nullptr;
    int64_t width = static_cast<int64_t>(size_of(to));
    /// The output that it writes, or -1 if it writes to its buffer.
    int output = -1;
    size_t buffer = 0;
  };

  /// An input or output that is gone through in order.
  struct Stream {
    bool is_output;
    size_t index;
    int64_t width;
  };

  /// Each input is two values: its tile, and its element for each row. The results of the steps follow.
  int first_result() const { return 2 * static_cast<int>(inputs_.size()); }

  int64_t cost_of_band() const { return divide_up(tiles_ * cost_, bands_); }
  std::byte* sums_of(const Buffers& buffers, const Step& step, int64_t band) const {
    return buffers.out<std::byte>(step.output) + band * shape_.back() * step.width;
  }

  /// Joins neighbouring axes that every input walks as one, and leaves at least two.
  void collapse_axes(const Fused& fused, const KernelRequest& request, bool keeps_last) {
    const size_t rank = fused.shape.size();
    std::vector<Shape> strides;
    for (const auto& [window, offset] : fused.windows) {
      const size_t i = inputs_.size();
      Shape& own = strides.emplace_back(Placement::dense(request.shape(i)).strides);
      for (size_t axis = 0; axis < window.size(); ++axis) own[axis] *= window[axis] != 1 ? 1 : 0;
      own.insert(own.begin(), rank - own.size(), 0);
      inputs_.push_back({{}, offset, static_cast<int64_t>(size_of(request.dtype(i)))});
    }
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t size = fused.shape[axis];
      if (size == 1) continue;
      bool joins = !shape_.empty() && !(keeps_last && axis + 1 == rank);
      for (size_t i = 0; joins && i < inputs_.size(); ++i) joins = inputs_[i].strides.back() == strides[i][axis] * size;
      if (!joins) shape_.push_back(1);
      shape_.back() *= size;
      for (size_t i = 0; i < inputs_.size(); ++i) {
        inputs_[i].strides.resize(shape_.size());
        inputs_[i].strides.back() = strides[i][axis];
      }
    }
    while (shape_.size() < 2) {
      for (Input& input : inputs_) input.strides.insert(input.strides.begin(), 1);
      shape_.insert(shape_.begin(), 1);
    }
  }

  size_t add_buffer(int64_t width) {
    return std::exchange(thread_bytes_,
                         thread_bytes_ + round_up(tile_rows_ * tile_columns_ * width + kMargin, kCacheLine));
  }

  void plan_inputs(const KernelRequest& request) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      Input& input = inputs_[i];
      if (input.strides.end()[-1] != 0 && (tile_rows_ == 1 || input.strides.end()[-2] == shape_.back())) continue;
      const auto reads_tile = [&](const Step& step) {
        return std::ranges::count(step.operands, 2 * static_cast<int>(i)) > 0;
      };
      if (std::ranges::none_of(steps_, reads_tile)) continue;
      input.expand = expander(request.dtype(i));
      input.buffer = add_buffer(input.width);
    }
  }

  static ElementLoop find_loop(const OpDef& op, DType from, DType to) {
    if (&op == &ops::cast_op) return cast_loop(from, to);
    const ElementLoop vectorized = vector_loop(op, from);
    return vectorized ? vectorized : scalar_loop(op, from);
  }

  void plan_steps(const Fused& fused, const KernelRequest& request) {
    // For each of the node's values, the values here that hold it as a tile and by row, or -1.
    struct Forms {
      DType dtype;
      int tile;
      int by_row;
      /// Whether it changes from row to row, and not along them.
      bool is_single;
    };
    std::vector<Forms> forms;
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      // The tile of an input that is the same in all rows serves as both.
      const bool varies = inputs_[i].strides.end()[-2] != 0;
      forms.push_back({request.dtype(i), 2 * i, 2 * i + (varies ? 1 : 0), varies && inputs_[i].strides.back() == 0});
    }
    const auto add = [&](Step step) {
      steps_.push_back(std::move(step));
      return first_result() + static_cast<int>(steps_.size()) - 1;
    };
    for (const auto& [op, dtype, operands, is_per_row] : fused.instructions) {
      Step step{.from = forms[operands.back()].dtype, .to = dtype, .is_per_row = is_per_row};
      if (op->kind == OpKind::elementwise) {
        step.loop = find_loop(*op, step.from, dtype);
      } else {
        step.reduce = op == &ops::max_op ? float_folds(dtype).maximum : float_folds(dtype).sum;
      }
      if (!is_per_row && operands.size() == 2 && tile_columns_ >= kShortestRow &&
          forms[operands[0]].is_single != forms[operands[1]].is_single)
        step.by_row = row_loop(*op, dtype, forms[operands[0]].is_single ? 0 : 1);
      for (const int operand : operands) {
        auto& [type, tile, by_row, is_single] = forms[operand];
        const bool needs_tile = step.reduce || !(is_per_row || (step.by_row && is_single));
        if (needs_tile && tile < 0)
          tile = add({.from = type, .to = type, .operands = {by_row}, .expand = expander(type)});
        step.operands.push_back(needs_tile ? tile : by_row);
      }
      if (op == &ops::cast_op && !step.loop && passes_through_float32(step.from, dtype)) {
        step.operands = {
            add({step.from, DType::float32, step.operands, is_per_row, cast_loop(step.from, DType::float32)})};
        step.from = DType::float32;
        step.loop = cast_loop(DType::float32, dtype);
      }
      const auto output = std::ranges::find(fused.outputs, std::ssize(forms));
      if (output != fused.outputs.end()) step.output = static_cast<int>(output - fused.outputs.begin());
      if (op == &sum_bands_op) {
        step.add = vector_loop(ops::add_op, dtype);
        step.buffer = add_buffer(step.width);
        bands_ = request.output_shape(step.output)[0];
      }
      const int value = add(std::move(step));
      forms.push_back({dtype, is_per_row ? -1 : value, is_per_row ? value : -1, is_per_row});
    }
  }

  /// A step takes over the buffer of a value that is no longer read, often its own operand's.
  void plan_buffers() {
    std::vector<const Step*> last_reader(first_result() + steps_.size());
    for (const Step& step : steps_) {
      for (const int operand : step.operands) last_reader[operand] = &step;
    }
    std::vector<const Step*> dead;
    for (Step& step : steps_) {
      for (const int operand : step.operands) {
        if (operand < first_result() || last_reader[operand] != &step) continue;
        const Step* source = &steps_[operand - first_result()];
        if (source->output < 0 && std::ranges::count(dead, source) == 0) dead.push_back(source);
      }
      if (step.output >= 0) continue;
      const auto spare = std::ranges::find_if(
          dead, [&](const Step* other) { return other->to == step.to && other->is_per_row == step.is_per_row; });
      step.buffer = spare == dead.end() ? add_buffer(step.width) : (*spare)->buffer;
      if (spare != dead.end()) dead.erase(spare);
    }
  }

  /// One step at a time reads or writes memory, which would lie idle during the others. So each step fetches a part
  /// of the next tile.
  void plan_prefetches(const Fused& fused, const KernelRequest& request) {
    constexpr int64_t kLargestCached = 1 << 18;
    elements_ = element_count(shape_);
    if (steps_.size() < 2 || elements_ <= kLargestCached) return;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (request.shape(i) == fused.shape) streams_.push_back({false, i, inputs_[i].width});
    }
    for (const Step& step : steps_) {
      if (step.output >= 0 && !step.is_per_row)
        streams_.push_back({true, static_cast<size_t>(step.output), step.width});
    }
    prefetched_per_step_ = round_up(divide_up(tile_rows_ * tile_columns_, std::ssize(steps_)), 16);
  }

  /// Where a matrix of the last two axes starts in an input.
  const std::byte* matrix_start(const Buffers& buffers, size_t input, int64_t matrix) const {
    int64_t offset = inputs_[input].offset;
    for (int64_t axis = std::ssize(shape_) - 3; axis >= 0; matrix /= shape_[axis--]) {
      offset += matrix % shape_[axis] * inputs_[input].strides[axis];
    }
    return buffers.in<std::byte>(input) + offset * inputs_[input].width;
  }

  void run(const Buffers& buffers, Range range, int64_t band) const {
    std::byte* const scratch = static_cast<std::byte*>(buffers.scratch) + range.thread * thread_bytes_;
    const int64_t all_rows = shape_.end()[-2];
    const int64_t all_columns = shape_.end()[-1];
    const void* values[kMostValues];
    const std::byte* starts[kMostValues];
    // What each input's buffer holds. A scalar or a bias is expanded once, and then serves many tiles.
    const std::byte* expanded[kMostValues];
    int64_t expanded_count[kMostValues];
    std::fill_n(expanded, inputs_.size(), nullptr);

    int64_t matrix = range.begin / column_tiles_ / row_tiles_;
    int64_t row = range.begin / column_tiles_ % row_tiles_ * tile_rows_;
    int64_t column = range.begin % column_tiles_ * tile_columns_;
    for (int64_t tile = range.begin; tile < range.end; ++tile) {
      const int64_t rows = std::min(tile_rows_, all_rows - row);
      const int64_t columns = std::min(tile_columns_, all_columns - column);
      for (size_t i = 0; i < inputs_.size(); ++i) {
        const Input& input = inputs_[i];
        const int64_t row_stride = input.strides.end()[-2];
        const int64_t column_stride = input.strides.end()[-1];
        if (tile == range.begin || (row == 0 && column == 0)) starts[i] = matrix_start(buffers, i, matrix);
        const std::byte* source = starts[i] + (row * row_stride + column * column_stride) * input.width;
        values[2 * i] = input.expand ? scratch + input.buffer : source;
        values[2 * i + 1] = source;
        if (!input.expand || (expanded[i] == source && expanded_count[i] >= rows * columns)) continue;
        input.expand(scratch + input.buffer, source, rows, row_stride, columns, column_stride);
        expanded[i] = source;
        expanded_count[i] = rows * columns;
      }
      run_steps(buffers, scratch, values, {matrix * all_rows + row, rows, column, columns, band});

      if ((column += columns) < all_columns) continue;
      column = 0;
      if ((row += rows) < all_rows) continue;
      row = 0;
      ++matrix;
    }
  }

  struct Tile {
    int64_t row;
    int64_t rows;
    int64_t column;
    int64_t columns;
    int64_t band;
  };

  static void add_to_band(const Step& step, const void* terms, const Tile& tile, void* buffer, void* sums) {
    if (tile.rows > 1) step.reduce(terms, buffer, {1, tile.rows, tile.columns, tile.columns});
    const void* const operands[] = {sums, tile.rows > 1 ? buffer : terms};
    step.add(sums, operands, tile.columns);
  }

  void run_steps(const Buffers& buffers, std::byte* scratch, const void** values, const Tile& tile) const {
    int next = first_result();
    const int64_t size = tile.rows * tile.columns;
    int64_t ahead = tile.row * shape_.back() + tile.column + size;
    const int64_t horizon = std::min(ahead + size, elements_);
    for (const Step& step : steps_) {
      const int64_t first = std::exchange(ahead, std::min(ahead + prefetched_per_step_, horizon));
      for (const auto& [is_output, index, width] : streams_) {
        const std::byte* start = is_output ? buffers.out<std::byte>(index) : buffers.in<std::byte>(index);
        for (int64_t byte = first * width; byte < ahead * width; byte += kCacheLine)
          __builtin_prefetch(start + byte, 0, 2);
      }
      const void* operands[kMostOperands] = {};
      for (size_t k = 0; k < step.operands.size(); ++k) operands[k] = values[step.operands[k]];
      if (step.add) {
        add_to_band(step, operands[0], tile, scratch + step.buffer, sums_of(buffers, step, tile.band));
        ++next;
        continue;
      }
      const int64_t offset = step.is_per_row ? tile.row * column_tiles_ + tile.column / kChunkOfRow
                                             : tile.row * shape_.back() + tile.column;
      const int64_t count = step.is_per_row ? tile.rows : size;
      void* result =
          step.output < 0 ? scratch + step.buffer : buffers.out<std::byte>(step.output) + offset * step.width;
      if (step.by_row) {
        step.by_row(result, operands, tile.rows, tile.columns);
      } else if (step.loop) {
        step.loop(result, operands, count);
      } else if (step.reduce) {
        step.reduce(operands[0], result, {tile.rows, tile.columns, 1, 1});
      } else if (step.expand) {
        step.expand(result, operands[0], tile.rows, 1, tile.columns, 0);
      } else {
        convert(operands[0], step.from, result, step.to, count);
      }
      values[next++] = result;
    }
  }

  Shape shape_;
  std::vector<Input> inputs_;
  std::vector<Step> steps_;
  std::vector<Stream> streams_;
  int64_t elements_ = 0;
  int64_t prefetched_per_step_ = 0;
  int64_t tile_rows_;
  int64_t tile_columns_;
  int64_t row_tiles_;
  int64_t column_tiles_;
  int64_t tiles_;
  /// Of the tiles, if rows are summed.
  int64_t bands_ = 0;
  int64_t cost_ = 0;
  size_t thread_bytes_ = 0;
};

Fused as_fused(const KernelRequest& request) {
  Fused::Instruction instruction{&request.op, request.outputs[0].dtype, {}};
  std::vector<Fused::Window> windows;
  for (int i = 0; i < std::ssize(request.inputs); ++i) {
    instruction.operands.push_back(i);
    windows.push_back({request.shape(i)});
  }
  return {request.output_shape(), windows, {instruction}, {static_cast<int>(request.inputs.size())}};
}

}  // namespace

Kernel make_elementwise(const KernelRequest& request) {
  Elementwise kernel(&request.op == &fused_op ? request.params<Fused>() : as_fused(request), request);
  const size_t scratch_bytes = kernel.scratch_bytes();
  return {std::move(kernel), scratch_bytes};
}

}  // namespace regraft::cpu
