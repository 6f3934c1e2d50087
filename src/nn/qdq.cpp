#include "nn/qdq.h"

#include <algorithm>

#include "nn/quantization.h"
#include "ops/batching.h"
#include "ops/elementwise.h"
#include "ops/surrogate.h"

namespace regraft::ops {
namespace {

/// Without `emit`, which would spell out the decomposition for constants.
Tensor emit_whole(const OpDef& op, const Tensors& inputs, const Params& params = {}) {
  std::vector<const Facts*> facts;
  for (const Tensor input : inputs) facts.push_back(&input->facts());
  const Type type = op.infer(InferArgs(facts, params))[0];
  return emit_typed(graph_of(inputs[0]), {.def = &op, .params = params}, inputs, {facts_for(type)}).output();
}

Tensors expand_whole(const ir::Node& node, const Tensors& inputs, Lowerer& /*lowerer*/) {
  return {emit_whole(*node.def, inputs, node.params)};
}

Tensors batch_on_shared_grid(const BatchArgs& op) {
  if (op.is_batched(1) || op.is_batched(2)) return {};
  return {emit_whole(*op.row().def, op.inputs(), op.row().params)};
}

Tensors decompose_quantize_dequantize(const OpArgs& op) {
  const Tensor scale = op.input(1);
  const Tensor zero_point = op.input(2);
  return {dequantize({quantize(op.input(0) / scale, zero_point, DType::uint8), scale, zero_point})};
}

/// A range, nudged so that zero is one of the levels.
struct NudgedRange {
  NudgedRange(Tensor low, Tensor high, LevelRange levels)
      : step((high - low) / (levels.last - levels.first)),
        zero_level(floor(clip(levels.first - low / step, levels.first, levels.last) + 0.5)),
        bottom((levels.first - zero_level) * step),
        top((levels.last - zero_level) * step) {}

  Tensor step;
  Tensor zero_level;
  Tensor bottom;
  Tensor top;
};

/// Such a range gives zeros, and passes the whole gradient on.
Tensor is_unmeasured(Tensor low, Tensor high) { return equal(low, 0) & equal(high, 0); }

Tensors decompose_fake_quantize(const OpArgs& op) {
  const auto& levels = op.params<LevelRange>();
  const Tensor low = op.input(1);
  const Tensor high = op.input(2);
  const auto [step, zero_level, bottom, top] = NudgedRange(low, high, levels);
  const Tensor level =
      floor((clip(op.input(0), bottom, top) - bottom) * ((levels.last - levels.first) / (high - low)) + 0.5);
  return {where(is_unmeasured(low, high), 0, level * step + bottom)};
}

Tensors decompose_dequantize_blocks(const OpArgs& op) {
  const QuantizedLayout layout{kBlockRows, 1, op.input(0)->type().dim(1).size() * 2, 4};
  return {dequantize_matrix({op.input(0), op.input(1), op.input(2)}, layout, DType::float32)};
}

}  // namespace

constinit const OpDef quantize_dequantize_op{
    .name = "quantize_dequantize",
    .infer = same_float_type,
    .batch = batch_on_shared_grid,
    .decompose = decompose_quantize_dequantize,
    .expand = expand_whole,
};

constinit const OpDef quantizable_op{
    .name = "quantizable",
    .infer = same_float_type,
    .batch = batch_on_shared_grid,
    .decompose = [](const OpArgs& op) -> Tensors { return {op.input(0)}; },
    .expand = expand_whole,
};

constinit const OpDef fake_quantize_op{
    .name = "fake_quantize",
    .infer = same_float_type,
    .batch = batch_on_shared_grid,
    .decompose = decompose_fake_quantize,
    .expand = expand_whole,
};

constinit const OpDef dequantize_channels_op{
    .name = "dequantize_channels",
    .infer = [](const InferArgs& op) -> Types {
      return {{DType::float32, op.input(0).shape}};
    },
    .decompose = [](const OpArgs& op) -> Tensors {
      return {dequantize({op.input(0), op.input(1)}, {op.params<OnAxis>().axis})};
    },
    .expand = expand_whole,
};

constinit const OpDef dequantize_blocks_op{
    .name = "dequantize_blocks",
    .infer = [](const InferArgs& op) -> Types {
      return {{DType::float32, Dims{op.input(0).dim(0), op.input(0).dim(1) * 2}}};
    },
    .decompose = decompose_dequantize_blocks,
    .expand = expand_whole,
};

Tensor quantize_dequantize(Tensor x, Tensor scale, Tensor zero_point) {
  return emit_whole(quantize_dequantize_op, {x, scale, zero_point});
}

Tensor quantizable(Tensor x, Tensor scale, Tensor zero_point) {
  return emit_whole(quantizable_op, {x, scale, zero_point});
}

Tensor dequantize_channels(Tensor levels, Tensor scale, int axis) {
  return emit_whole(dequantize_channels_op, {levels, scale}, OnAxis{axis});
}

Tensor dequantize_blocks(Tensor levels, Tensor scale, Tensor zero_point) {
  return emit_whole(dequantize_blocks_op, {levels, scale, zero_point});
}

Tensor fake_quantize(Tensor x, Tensor low, Tensor high, int first, int last) {
  const NudgedRange range(low, high, {first, last});
  const Tensor surrogate = where(x < range.bottom, low, where(x > range.top, high, x));
  const Tensors inputs{x, low, high};
  const Params levels = LevelRange{first, last};
  const bool is_usual =
      low.has_rank() && low.rank() <= 1 && high.shape() == low.shape() && x.has_rank() && surrogate.rank() == x.rank();
  return straight_through(
      is_usual ? emit_whole(fake_quantize_op, inputs, levels) : decompose_fake_quantize({inputs, levels})[0],
      surrogate);
}

Tensor fake_as_quantize_dequantize(const ir::Node& node) {
  const auto& levels = node.params.as<LevelRange>();
  if (levels.last > UINT8_MAX || node.output().dtype() != DType::float32) return {};
  const NudgedRange range(node.input(1), node.input(2), levels);
  const Tensor is_empty = is_unmeasured(node.input(1), node.input(2));
  Tensor x = node.input(0);
  if (levels != LevelRange{0, UINT8_MAX}) x = clip(x, where(is_empty, 0, range.bottom), where(is_empty, 0, range.top));
  // No level of so small a scale can be told from zero.
  constexpr float kLeastScale = 1e-30f;
  return quantize_dequantize(x, where(is_empty, kLeastScale, range.step),
                             cast(where(is_empty, 0, range.zero_level), DType::uint8));
}

bool is_dequantization(const ir::Node& node) {
  // A cast and an integer product let the gradient through too, but have other operands than the quantiser.
  return node.dialect && !node.inputs().empty() && node.dialect->passes_straight_through(node, 0) &&
         node.inputs().size() == node.input(0)->producer().inputs().size() && is_float(node.output().dtype());
}

Tensor dequantized(Tensor x) {
  const auto reader = std::ranges::find_if(x->users(), [](const ir::Node* user) { return is_dequantization(*user); });
  return reader != x->users().end() && (*reader)->input(0) == x ? (*reader)->output() : x;
}

Tensor without_rounding(const ir::Node& node) {
  if (node.is(quantizable_op)) return node.input(0);
  if (!has_surrogate(node) || !is_float(node.output().dtype())) return {};
  const ir::Node& value = node.input(0)->producer();
  const bool is_from_levels = value.is(cast_op) && !is_float(value.input(0).dtype());
  return value.is(round_op) || value.is(fake_quantize_op) || is_from_levels ? node.input(1) : Tensor();
}

Tensor rectified_by(const ir::Node& node) {
  if (!node.is(clip_op) || !node.input(1)->known()) return {};
  Tensor rounded = node.input(0);
  std::vector<double> zero_points{0};
  if (const ir::Node* shift = rounded->produced_by(add_op); shift && shift->input(1)->known()) {
    rounded = shift->input(0);
    zero_points = shift->input(1)->known().to_doubles();
  }
  const std::vector<double> lowest = node.input(1)->known().to_doubles();
  if (lowest.size() != 1 || std::ranges::count(zero_points, lowest[0]) != std::ssize(zero_points)) return {};
  const ir::Node& rounding = rounded->producer();
  return has_surrogate(rounding) && rounding.input(0)->produced_by(round_op) ? rounding.input(1) : Tensor();
}

}  // namespace regraft::ops
