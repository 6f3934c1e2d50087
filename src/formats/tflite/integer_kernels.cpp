// An op that moves to integers is followed by a DEQUANTIZE that gives its old result. Most of those end up unread.
#include "formats/tflite/integer_kernels.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "array/narrow_dtypes.h"
#include "formats/tflite/grids.h"
#include "formats/tflite/storage.h"

namespace regraft::tflite {
namespace {

/// How an integer kernel's result relates to its operands.
enum class Scaling : uint8_t {
  /// A product with a stored filter.
  layer,
  /// Any grids will do.
  free,
  /// The result has the grid of the first operand, and holds only its elements or zeros.
  moved,
  /// It has that grid too, but is rounded to it.
  averaged,
  /// It holds elements of several operands, which must all have its grid.
  picked,
  /// Steps of 1/256 from 0.
  probability,
  /// Steps of 1/128 from -1.
  signed_unit,
};

struct IntegerKernel {
  std::string_view op;
  Scaling scaling;
  /// The first that takes int8.
  int version;
  bool takes_uint8 = true;
};

constexpr IntegerKernel kIntegerKernels[] = {
    {"CONV_2D", Scaling::layer, 3},
    {"DEPTHWISE_CONV_2D", Scaling::layer, 3},
    {"FULLY_CONNECTED", Scaling::layer, 4},
    {"TRANSPOSE_CONV", Scaling::layer, 3},
    {"ADD", Scaling::free, 2},
    {"SUB", Scaling::free, 2},
    {"MUL", Scaling::free, 2},
    {"MEAN", Scaling::free, 2},
    {"SUM", Scaling::free, 2},
    {"BATCH_MATMUL", Scaling::free, 2, false},
    {"RELU", Scaling::free, 2},
    {"RELU6", Scaling::free, 2},
    {"LEAKY_RELU", Scaling::free, 2},
    {"PRELU", Scaling::free, 1},
    {"HARD_SWISH", Scaling::free, 1},
    {"GELU", Scaling::free, 2},
    {"RESHAPE", Scaling::moved, 1},
    {"TRANSPOSE", Scaling::moved, 2},
    {"SLICE", Scaling::moved, 2},
    {"STRIDED_SLICE", Scaling::moved, 2},
    {"GATHER", Scaling::moved, 2},
    {"PAD", Scaling::moved, 2},
    {"MAX_POOL_2D", Scaling::moved, 2},
    {"REDUCE_MAX", Scaling::moved, 2},
    {"REDUCE_MIN", Scaling::moved, 2},
    {"RESIZE_NEAREST_NEIGHBOR", Scaling::moved, 2},
    {"AVERAGE_POOL_2D", Scaling::averaged, 2},
    {"RESIZE_BILINEAR", Scaling::averaged, 2},
    {"CONCATENATION", Scaling::picked, 2},
    {"MAXIMUM", Scaling::picked, 2},
    {"MINIMUM", Scaling::picked, 2},
    {"PADV2", Scaling::picked, 2},
    {"SOFTMAX", Scaling::probability, 2},
    {"LOGISTIC", Scaling::probability, 2},
    {"TANH", Scaling::signed_unit, 2},
};

const IntegerKernel* integer_kernel_of(const Operator& op) {
  const IntegerKernel* found = std::ranges::find(kIntegerKernels, op.op, &IntegerKernel::op);
  return found == std::end(kIntegerKernels) ? nullptr : found;
}

/// Whether rounding the operands gives the same as rounding the result.
bool commutes_with_rounding(const Operator& op) {
  const IntegerKernel* kernel = integer_kernel_of(op);
  return kernel && (kernel->scaling == Scaling::moved || kernel->scaling == Scaling::picked || op.op == "RELU" ||
                    op.op == "RELU6");
}

/// Kernels refuse to multiply by more than this on the way to their result's grid.
constexpr double kLargestMultiplier = 255;
/// Leaves an int32 room for the sum that is added to a bias.
constexpr double kLargestBias = 1.5 * (1 << 30);
/// A DEQUANTIZE costs more bytes than it would save on a smaller tensor.
constexpr int64_t kLeastCompactSize = 128;

Array stored_floats(const ModelBuilder& file, const TensorInfo& tensor) {
  const bool is_stored = tensor.buffer != 0 && tensor.dtype == DType::float32;
  return is_stored ? decode_value(tensor, file.model.buffers[tensor.buffer]) : Array();
}

/// The kernels of int8 take a scale for each output channel, and those of uint8 a zero point.
Quantization find_filter_grid(const Operator& layer, const Array& filter, DType dtype) {
  if (!filter) return {};
  return dtype == DType::uint8 ? find_shifted_grid(filter, dtype)
                               : find_symmetric_grid(filter, dtype, layer.op == "DEPTHWISE_CONV_2D" ? 3 : 0);
}

/// int8, unless more layers can have the older kernels of uint8.
DType choose_level_dtype(const ModelBuilder& file, const Subgraph& subgraph) {
  int lead = 0;
  for (const Operator& op : subgraph.operators) {
    const IntegerKernel* kernel = integer_kernel_of(op);
    if (!kernel || kernel->scaling != Scaling::layer) continue;
    const Array filter = stored_floats(file, subgraph.tensors[op.inputs[1]]);
    lead += static_cast<bool>(find_filter_grid(op, filter, DType::uint8));
    lead -= static_cast<bool>(find_filter_grid(op, filter, DType::int8));
  }
  return lead > 0 ? DType::uint8 : DType::int8;
}

class IntegerRewriter {
 public:
  IntegerRewriter(ModelBuilder& file, Subgraph& subgraph)
      : file_(file), subgraph_(subgraph), dtype_(choose_level_dtype(file, subgraph)) {}

  void run() {
    find_targets();
    for (Operator& op : std::exchange(subgraph_.operators, {})) {
      if (op.op == "QUANTIZE") {
        add_quantize(op.inputs[0], op.outputs[0]);
      } else if (op.op == "DEQUANTIZE") {
        const int64_t given = op.inputs[0];
        give_floats(levels_.contains(given) ? levels_.at(given) : on_grid(given, grid_of(given)), op.outputs[0]);
      } else if (!add_on_levels(op)) {
        if (op.op == "SHAPE" && levels_.contains(op.inputs[0])) op.inputs[0] = levels_.at(op.inputs[0]);
        if (op.op == "FULLY_CONNECTED" && levels_.contains(op.inputs[0])) make_hybrid(op);
        subgraph_.operators.push_back(std::move(op));
      }
    }
  }

 private:
  TensorInfo tensor(int64_t index) const { return subgraph_.tensors[index]; }
  Array stored(int64_t index) const { return stored_floats(file_, subgraph_.tensors[index]); }
  int64_t lowest_level() const { return static_cast<int64_t>(limits_of(dtype_).lowest); }

  /// The same values, in the dtype that the kernels take.
  Quantization grid_of(int64_t levels) const {
    Quantization grid = tensor(levels).quantization;
    grid.zero_points[0] += lowest_level() - static_cast<int64_t>(limits_of(tensor(levels).dtype).lowest);
    return grid;
  }

  /// A tensor may be rounded as soon as it is computed if all its readers lead to the same rounding.
  void find_targets() {
    const auto demand = [&](int64_t index, const Quantization& grid) {
      if (const auto [entry, is_new] = targets_.emplace(index, grid); entry->second != grid) entry->second = {};
    };
    for (const int64_t output : subgraph_.outputs) demand(output, {});
    unpooled_.insert(subgraph_.outputs.begin(), subgraph_.outputs.end());
    std::for_each(subgraph_.operators.rbegin(), subgraph_.operators.rend(), [&](const Operator& op) {
      if (op.op == "SHAPE") return;
      Quantization grid;
      if (op.op == "QUANTIZE") grid = grid_of(op.outputs[0]);
      if (commutes_with_rounding(op)) grid = targets_[op.outputs[0]];
      for (const int64_t input : op.inputs) demand(input, grid);
      if (op.op != "MAX_POOL_2D") unpooled_.insert(op.inputs.begin(), op.inputs.end());
    });
  }

  int64_t add_levels(int64_t like, Quantization grid, DType dtype, const Array& values = {}) {
    TensorInfo levels{tensor(like).name + "/levels", dtype, tensor(like).shape, 0, std::move(grid)};
    if (values) levels.buffer = file_.add_buffer(encode_value(levels, values, Range::whole));
    return file_.add_tensor(subgraph_, std::move(levels));
  }

  /// From floats or from levels.
  int64_t on_grid(int64_t index, const Quantization& grid) {
    if (tensor(index).dtype == dtype_ && tensor(index).quantization == grid) return index;
    if (const Array values = stored(index)) return add_levels(index, grid, dtype_, values);
    const int64_t levels = add_levels(index, grid, dtype_);
    subgraph_.operators.push_back({"QUANTIZE", {index}, {levels}, {}, dtype_ == DType::int8 ? 2 : 1});
    return levels;
  }

  void give_floats(int64_t levels, int64_t floats) {
    levels_[floats] = levels;
    subgraph_.operators.push_back({"DEQUANTIZE", {levels}, {floats}, {}, dtype_ == DType::int8 ? 2 : 1});
  }

  void add_quantize(int64_t floats, int64_t result) {
    const int64_t levels = on_grid(levels_.contains(floats) ? levels_.at(floats) : floats, grid_of(result));
    levels_[result] = levels;
    subgraph_.operators.push_back({"QUANTIZE", {levels}, {result}, {}, 2});
    const bool is_taken =
        std::ranges::count(subgraph_.inputs, levels) + std::ranges::count(subgraph_.outputs, levels) > 0;
    if (tensor(result).dtype == dtype_ && !is_taken) std::ranges::replace(subgraph_.outputs, result, levels);
  }

  /// A change of grid is far quicker than the runtime's activations on integers.
  bool is_done_by_range(const Operator& op, const Quantization& target) const {
    if (!target || target.zero_points[0] != lowest_level()) return false;
    return op.op == "RELU" || (op.op == "RELU6" && target.scales[0] * 254.5 < 6);
  }

  /// Returns whether the op has such a kernel, and operands for it.
  bool add_on_levels(Operator op) {
    const IntegerKernel* kernel = integer_kernel_of(op);
    if (!kernel || (dtype_ == DType::uint8 && !kernel->takes_uint8) || tensor(op.outputs[0]).dtype != DType::float32)
      return false;
    const int64_t result = op.outputs[0];
    if (levels_.contains(op.inputs[0]) && is_done_by_range(op, targets_[result])) {
      give_floats(on_grid(levels_.at(op.inputs[0]), targets_[result]), result);
      return true;
    }
    const Quantization grid = switch_operands(op, kernel->scaling, targets_[result]);
    if (!grid) return false;
    op.outputs = {add_levels(result, grid, dtype_)};
    if (dtype_ == DType::int8) op.version = std::max(op.version, integer_kernel_of(op)->version);
    subgraph_.operators.push_back(op);
    give_floats(op.outputs[0], result);
    return true;
  }

  /// These return the grid of the result, or nothing to decline.
  Quantization switch_operands(Operator& op, Scaling scaling, const Quantization& target) {
    switch (scaling) {
      case Scaling::layer: return switch_layer(op, target);
      case Scaling::free: return switch_freely(op, target);
      case Scaling::moved: return switch_first(op);
      case Scaling::averaged: return target ? switch_average(op, target) : target;
      case Scaling::picked: return switch_all(op, target);
      default: break;
    }
    const Quantization fixed = scaling == Scaling::probability ? Quantization{{1.0F / 256}, {lowest_level()}}
                                                               : Quantization{{1.0F / 128}, {lowest_level() + 128}};
    return target == fixed && switch_first(op) ? target : Quantization();
  }

  Quantization switch_first(Operator& op) {
    if (!levels_.contains(op.inputs[0])) return {};
    op.inputs[0] = levels_.at(op.inputs[0]);
    return grid_of(op.inputs[0]);
  }

  Quantization switch_freely(Operator& op, const Quantization& target) {
    if (!target) return {};
    for (int64_t& input : op.inputs) {
      if (tensor(input).dtype != DType::float32) continue;
      if (const Array values = stored(input)) {
        Quantization grid = find_shifted_grid(values, dtype_);
        // A scalar has just one step, which may be far larger than the result's.
        if (grid && values.size() == 1)
          grid = {{grid.scales[0] / 255}, {lowest_level() + (values.to_doubles()[0] < 0 ? 255 : 0)}};
        if (!grid) return {};
        input = on_grid(input, grid);
      } else if (levels_.contains(input)) {
        input = levels_.at(input);
      } else {
        return {};
      }
      if (grid_of(input).scales[0] > kLargestMultiplier * target.scales[0]) return {};
    }
    return target;
  }

  Quantization switch_all(Operator& op, Quantization target) {
    // The padding of a max pool only has to lose, and the fast kernel pads with zeros.
    if (op.op == "PADV2" && !unpooled_.contains(op.outputs[0]) && levels_.contains(op.inputs[0]) &&
        stored(op.inputs[2]) && stored(op.inputs[2]).to_doubles()[0] == -std::numeric_limits<double>::infinity()) {
      target = grid_of(levels_.at(op.inputs[0]));
      if (target.zero_points[0] == lowest_level()) op = {"PAD", {op.inputs[0], op.inputs[1]}, op.outputs};
    }
    if (!target) return {};
    for (int64_t& input : op.inputs) {
      if (tensor(input).dtype != DType::float32) continue;
      if (!levels_.contains(input) && !stored(input)) return {};
      input = on_grid(levels_.contains(input) ? levels_.at(input) : input, target);
    }
    return target;
  }

  /// A mean is finer than its terms. Where the pool would lose that, a convolution takes it.
  Quantization switch_average(Operator& op, const Quantization& target) {
    const int64_t channels = tensor(op.outputs[0]).shape.back();
    if (op.op != "AVERAGE_POOL_2D" || std::get<std::string>(op.options.at("padding")) != "VALID" || channels < 0 ||
        !levels_.contains(op.inputs[0]) || grid_of(levels_.at(op.inputs[0])) == target)
      return switch_first(op);
    const auto add_filled = [&](const Shape& shape, float value) {
      const Array filled(std::vector<float>(element_count(shape), value), shape);
      op.inputs.push_back(file_.add_tensor(subgraph_, {"average", DType::float32, shape, file_.add_buffer(filled)}));
    };
    const Shape window{std::get<int64_t>(op.options.at("filter_height")),
                       std::get<int64_t>(op.options.at("filter_width"))};
    add_filled({1, window[0], window[1], channels}, 1 / static_cast<float>(element_count(window)));
    add_filled({channels}, 0);
    op.op = "DEPTHWISE_CONV_2D";
    op.options["depth_multiplier"] = int64_t{1};
    return switch_layer(op, target);
  }

  Quantization switch_layer(Operator& op, const Quantization& target) {
    int64_t& input = op.inputs[op.op == "TRANSPOSE_CONV" ? 2 : 0];
    const Array bias = stored(op.inputs.back());
    if (!target || !levels_.contains(input) || !bias) return {};
    const Array filter = stored(op.inputs[1]);
    Quantization grid = find_filter_grid(op, filter, dtype_);
    if (!grid) return {};
    input = levels_.at(input);
    const float input_scale = grid_of(input).scales[0];
    const std::vector<double> terms = bias.to_doubles();
    refine(grid, filter, terms, input_scale, target.scales[0]);
    Quantization of_bias{{}, Shape(grid.scales.size(), 0)};
    for (const float scale : grid.scales) of_bias.scales.push_back(scale * input_scale);
    for (size_t c = 0; c < terms.size(); ++c) {
      const double step = of_bias.scales[c % grid.scales.size()];
      if (!(std::abs(terms[c]) <= kLargestBias * step && step <= kLargestMultiplier * target.scales[0])) return {};
    }
    op.inputs[1] = add_levels(op.inputs[1], grid, dtype_, filter);
    op.inputs.back() = add_levels(op.inputs.back(), of_bias, DType::int32, bias);
    return target;
  }

  /// Where the result has no range, this kernel still multiplies integers. It rounds each row of its input anew.
  void make_hybrid(Operator& op) {
    const Array filter = stored(op.inputs[1]);
    const Quantization grid = find_filter_grid(op, filter, DType::int8);
    if (!grid) return;
    op.inputs[1] = add_levels(op.inputs[1], grid, DType::int8, filter);
    op.options["asymmetric_quantize_inputs"] = true;
    op.version = 12;
  }

  /// The bias is rounded to the product of two scales. So each step of the filter is divided as often as its levels and
  /// the bias's have room for, which gives a filter of zeros a scale too.
  void refine(Quantization& grid, const Array& filter, const std::vector<double>& bias, float input_scale,
              float output_scale) const {
    const std::vector<FiniteRange> spans = spans_of_channels({"", dtype_, filter.shape(), 0, grid}, filter);
    for (size_t c = 0; c < spans.size(); ++c) {
      double least = 0;
      for (size_t k = c; k < bias.size(); k += spans.size())
        least = std::max(least, 1.25 * std::abs(bias[k]) / input_scale / kLargestBias);
      const bool is_shifted = dtype_ == DType::uint8;
      const auto [low, high] = spans[c];
      const double extent = is_shifted ? high - low : std::max(-low, high);
      float& scale = grid.scales[c];
      if (extent == 0) {
        scale = static_cast<float>(std::max<double>(least, output_scale / input_scale / 1024));
        continue;
      }
      const double room = limits_of(dtype_).highest / std::rint(extent / scale);
      const auto parts = static_cast<int64_t>(std::max(1.0, least > 0 ? std::min(room, scale / least) : room));
      scale /= static_cast<float>(parts);
      grid.zero_points[c] *= parts;
    }
  }

  ModelBuilder& file_;
  Subgraph& subgraph_;
  /// Of all the levels inside.
  DType dtype_;
  /// For a tensor, the one that holds its values, or those values as all its readers would round them.
  std::unordered_map<int64_t, int64_t> levels_;
  /// The grid that all readers would round a tensor to. Empty if there is none.
  std::unordered_map<int64_t, Quantization> targets_;
  /// Those that anything but a max pool reads.
  std::unordered_set<int64_t> unpooled_;
};

void store_compactly(ModelBuilder& file, Subgraph& subgraph) {
  std::vector<Operator> widenings;
  for (int64_t index = 0, count = std::ssize(subgraph.tensors); index < count; ++index) {
    const Array values = stored_floats(file, subgraph.tensors[index]);
    // Some kernels need their bias as it is.
    if (!values || values.size() < kLeastCompactSize || values.rank() < 2) continue;
    std::optional<TensorInfo> compact = find_compact_storage(subgraph.tensors[index], values);
    if (!compact) continue;
    compact->name += "/stored";
    compact->buffer = file.add_buffer(encode_value(*compact, values, Range::whole));
    const int version = compact->dtype == DType::int4             ? 6
                        : compact->dtype == DType::float16        ? 3
                        : compact->quantization.scales.size() > 1 ? 5
                                                                  : 2;
    subgraph.tensors[index].buffer = 0;
    widenings.push_back({"DEQUANTIZE", {file.add_tensor(subgraph, *std::move(compact))}, {index}, {}, version});
  }
  subgraph.operators.insert(subgraph.operators.begin(), widenings.begin(), widenings.end());
}

}  // namespace

void use_integer_kernels(ModelBuilder& file) {
  for (Subgraph& subgraph : file.model.subgraphs) {
    if (std::ranges::count(subgraph.operators, "DEQUANTIZE", &Operator::op) > 0 ||
        std::ranges::count(subgraph.operators, "QUANTIZE", &Operator::op) > 0)
      IntegerRewriter(file, subgraph).run();
  }
  file.remove_unused();
  for (Subgraph& subgraph : file.model.subgraphs) store_compactly(file, subgraph);
  file.remove_unused();
}

}  // namespace regraft::tflite
