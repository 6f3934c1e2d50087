#include "formats/tflite/raise/precision.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>
#include <utility>

#include "formats/tflite/raise/table.h"
#include "ir/order.h"
#include "ir/queries.h"
#include "nn/qdq.h"
#include "nn/quantization.h"
#include "passes/patterns.h"

namespace regraft::tflite {
namespace {

using namespace ops;

/// Weights are folded from the formula, which rounds ties as TensorFlow does.
Tensor raise_fake_quantize(const CoreNode& n) {
  return n.input(0)->known() || n.input(1).rank() > 0 ? Tensor() : fake_as_quantize_dequantize(n.node());
}

/// The runtime has no blocks with zero points. So the levels are stored, and scaled in each run.
Tensor raise_blocks(const CoreNode& n) {
  const int64_t rows = n.type().dim(0).size();
  const int64_t blocks = n.input(1)->type().dim(0).size();
  const auto stored = [&](Tensor bytes, int64_t count) {
    const Tensor centred = cast(unpack_bytes(bytes, 4), DType::float32) - 8;
    const Tensor whole = reshape(pad(centred, {0, 0}, {blocks * count - dim_of(bytes, 0), 0}), {blocks, count, -1});
    return builtin(kAliasOp, {whole}, whole->type());
  };
  const Tensor weights = (stored(n.input(0), kBlockRows) - stored(n.input(2), 1)) * expand_dims(n.input(1), {1});
  return slice(merge_axes(weights, 0, 2), {0}, {rows}, {0});
}

constexpr Raising kPrecisionRaisings[] = {
    {&fake_quantize_op, raise_fake_quantize, Dtypes::all()},
    {&quantizable_op, [](const CoreNode& n) { return quantize_dequantize(n.input(0), n.input(1), n.input(2)); }},
    {&dequantize_blocks_op, raise_blocks, Dtypes::all()},
};

bool is_byte(Tensor x) { return !x->type().is_list() && (x.dtype() == DType::int8 || x.dtype() == DType::uint8); }

/// The number, if the node applies this op to a tensor and that number.
std::optional<double> number_applied(const ir::Node& node, const OpDef& op) {
  return node.is(op) && same_shape(node.input(0), node.output()) ? number_in(node.input(1)) : std::nullopt;
}

bool is_grid(double scale, double zero_point, DType dtype) {
  return scale > 0 && std::isnormal(static_cast<float>(scale)) && zero_point == std::rint(zero_point) &&
         zero_point >= limits_of(dtype).lowest && zero_point <= limits_of(dtype).highest;
}

/// Floats, and the grid that they are rounded to or come from. Null floats stand for no match.
struct Rounded {
  Tensor floats = {};
  Quantization grid = {};
};

/// `cast(clip(round(x / scale) + zero_point))`, from which a 1 or a 0 has been dropped.
Rounded match_quantize(Tensor levels) {
  const ir::Node* conversion = levels->produced_by(cast_op);
  const ir::Node* bounds = conversion ? conversion->input(0)->produced_by(clip_op) : nullptr;
  const auto [lowest, highest] = limits_of(levels.dtype());
  if (!bounds || number_in(bounds->input(1)) != lowest || number_in(bounds->input(2)) != highest) return {};
  Tensor x = bounds->input(0);
  const auto strip = [&](const OpDef& op, double neutral) {
    const std::optional<double> number = number_applied(x->producer(), op);
    if (number) x = x->producer().input(0);
    return number.value_or(neutral);
  };
  const double zero_point = strip(add_op, 0);
  if (!x->produced_by(round_op)) return {};
  x = x->producer().input(0);
  const double scale = strip(divide_op, 1);
  if (x.dtype() != DType::float32 || !same_shape(x, levels) || !is_grid(scale, zero_point, levels.dtype())) return {};
  return {x, {{static_cast<float>(scale)}, {static_cast<int64_t>(zero_point)}}};
}

ir::Nodes element_readers(Tensor x) {
  ir::Nodes readers = x->users();
  std::erase_if(readers, [](const ir::Node* reader) { return reader->is(shape_of_op); });
  return readers;
}

/// `(cast(levels) - zero_point) * scale`, on this grid if one is given.
Rounded match_dequantize(const ir::Node& reader, const Quantization& grid) {
  if (!reader.is(cast_op) || reader.output().dtype() != DType::float32) return {};
  Tensor x = reader.output();
  const auto follow = [&](const OpDef& op, double neutral, bool is_absent) {
    const ir::Nodes next = element_readers(x);
    const std::optional<double> number = is_absent || next.size() != 1 ? std::nullopt : number_applied(*next[0], op);
    if (number) x = next[0]->output();
    return number.value_or(neutral);
  };
  const double zero_point = follow(subtract_op, 0, grid && grid.zero_points[0] == 0);
  const double scale = follow(multiply_op, 1, grid && grid.scales[0] == 1);
  if (!is_grid(scale, zero_point, reader.input(0).dtype())) return {};
  const Quantization found{{static_cast<float>(scale)}, {static_cast<int64_t>(zero_point)}};
  return !grid || found == grid ? Rounded{x, found} : Rounded();
}

Tensor quantizer(const char* op, Tensor x, const Type& type, const Quantization& grid) {
  return builtin(op, {x}, type, {{kScale, double{grid.scales[0]}}, {kZeroPoint, grid.zero_points[0]}});
}

/// Declines if anything else computes on the levels, since the runtime would then take their scale into account.
bool recognize_levels(Tensor levels, const Rounded& source) {
  Rounded result;
  for (const ir::Node* reader : element_readers(levels)) {
    if (reader == &graph_of(levels).exit()) continue;
    if (result.floats) return false;
    result = match_dequantize(*reader, source.grid);
    if (!result.floats) return false;
  }
  if (source.floats) {
    const CursorScope beside(levels->producer());
    const Tensor whole = quantizer("QUANTIZE", source.floats, levels->type(), source.grid);
    ir::replace_uses(std::exchange(levels, whole), whole);
  }
  if (result.floats) {
    const CursorScope beside(result.floats->producer());
    ir::replace_uses(result.floats, quantizer("DEQUANTIZE", levels, result.floats->type(), result.grid));
  }
  return true;
}

/// Returns whether there were any.
bool recognize_roundings(ir::Graph& graph) {
  bool has_any = false;
  for (const ir::Node* node : ir::live_nodes(graph)) {
    for (const ir::Region& region : node->regions) has_any |= recognize_roundings(*region.graph);
    if (!node->is(cast_op) || !is_byte(node->output())) continue;
    if (const Rounded source = match_quantize(node->output()); source.floats)
      has_any |= recognize_levels(node->output(), source);
  }
  return has_any;
}

}  // namespace

Raisings precision_raisings() { return kPrecisionRaisings; }

Rewrite widening_halves() {
  return [unrounded = std::make_shared<std::unordered_set<Tensor>>()](const ir::Node& node) -> Tensors {
    const auto is_half = [](Tensor x) { return x.dtype() == DType::float16; };
    if (node.def->kind == OpKind::structural || std::ranges::none_of(node.inputs(), is_half)) return {};
    if (node.is(cast_op)) {
      const bool undoes = unrounded->contains(node.input(0)) && node.output().dtype() == DType::float32;
      return undoes ? node.input(0)->producer().inputs() : Tensors{};
    }
    // A broadcast moves past the casts by itself.
    if (node.output_count() != 1 || !is_half(node.output()) || node.def->expand || node.is(broadcast_to_op)) return {};
    Tensors inputs = node.inputs();
    for (Tensor& input : inputs) {
      const ir::Node* rounding = input->produced_by(cast_op);
      const bool was_wide = rounding && rounding->input(0).dtype() == DType::float32;
      if (is_half(input)) input = was_wide ? rounding->input(0) : cast(input, DType::float32);
    }
    return {*unrounded->insert(cast(emit(*node.def, inputs, node.params), DType::float16)).first};
  };
}

void recognize_quantizers(ir::Graph& graph, const std::vector<Quantization>& inputs) {
  // The runtime's op rounds ties in its own way, which only the kernels of layers are worth.
  const auto is_layer = [](const ir::Node& node) {
    return node.is(standard_op) && (node.op.find("CONV") != std::string::npos || node.op == "FULLY_CONNECTED");
  };
  const bool has_layers =
      std::ranges::any_of(graph.nodes(), [&](const ir::Node* node) { return ir::holds_within(*node, is_layer); });
  const bool has_grids = std::ranges::any_of(inputs, &Quantization::operator bool);
  const bool is_quantized = (has_layers || has_grids) && recognize_roundings(graph);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor input = graph.parameters()[i];
    if (is_byte(input) && (is_quantized || inputs[i])) recognize_levels(input, {{}, inputs[i]});
  }
  ir::remove_dead_nodes(graph);
}

}  // namespace regraft::tflite
