#include "backends/cpu/matmul/tuned.h"

#include <algorithm>

#include "array/index_math.h"
#include "autodiff/widen.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/matmul/words.h"
#include "ir/order.h"
#include "ops/elementwise.h"
#include "passes/patterns.h"
#include "passes/precision.h"
#include "passes/quantized.h"

namespace regraft::cpu {
namespace {

using ops::Matmul;

Types infer_tuned_matmul(const InferArgs& op) {
  const auto& params = op.params<TunedMatmul>();
  const auto as_floats = [](const Type& given, const Shape& shape) -> Facts {
    return {shape.empty() ? Type{DType::float32, given.shape} : Type::of(DType::float32, shape)};
  };
  const Facts a = as_floats(op.input(1), params.a.shape);
  const Facts b = as_floats(op.input(2), params.b.shape);
  const Facts* const operands[] = {&a, &b};
  return ops::matmul_op.infer(InferArgs(operands, params.how));
}

/// A float32 matmul, tuned or not, in the terms of a tuned one.
struct Product {
  TunedMatmul params;
  Tensors inputs;

  static std::optional<Product> of(const ir::Node& node) {
    if (node.is(tuned_matmul_op)) return Product{node.params.as<TunedMatmul>(), node.inputs()};
    if (!node.is(ops::matmul_op) || node.output().dtype() != DType::float32) return {};
    const bool rounds = may_use_bfloat16(node) && bfloat16_arithmetic() != Arithmetic::plain;
    return Product{{.how = node.params.as<Matmul>(), .may_use_bfloat16 = rounds}, {{}, node.input(0), node.input(1)}};
  }

  bool can_take_addend() const { return (!inputs[0] || inputs[0].rank() == 0) && !params.epilogue.has_nonlinearity(); }

  /// In the place of `result`, whose type it has.
  Tensor emit_for(Tensor result) {
    if (!inputs[0]) inputs[0] = constant(graph_of(result), Array::scalar(0.0F));
    return emit_typed(graph_of(result), {.def = &tuned_matmul_op, .params = params}, inputs, {{result->type()}})
        .output();
  }
};

/// The 16-bit dtype that the result is rounded to at once, if any.
DType rounding_of(Tensor result) {
  const auto& users = result->users();
  const bool is_rounded = users.size() == 1 && users[0]->is(ops::cast_op) && is_half(users[0]->output().dtype());
  return is_rounded ? users[0]->output().dtype() : DType::unknown;
}

/// Lets a matmul read what its operands are widened from.
Tensor absorb_operands(const ir::Node& node) {
  std::optional<Product> product = Product::of(node);
  if (!product || !node.is(ops::matmul_op)) return {};
  TunedMatmul& params = product->params;
  Tensors& inputs = product->inputs;
  const auto absorb = [&](size_t i, TunedMatmul::Form& form, bool& is_transposed) {
    std::optional<QuantizedMatrix> matrix = match_quantized(inputs[i], rounding_of(node.output()));
    if (matrix) matrix = as_stored(*matrix);
    inputs[i] = matrix ? matrix->parts.levels : without_widening(inputs[i]);
    if (!matrix) return;
    const auto add = [&](Tensor parameter) { return parameter ? &inputs.emplace_back(parameter)->type() : nullptr; };
    const Type* scale = add(matrix->parts.scale);
    const Type* zero_point = add(matrix->parts.zero_point);
    form.shape = {inputs[i]->type().dim(0).size(), matrix->layout.columns};
    form.encoding = encoding_of(matrix->layout, inputs[i]->type(), scale, zero_point);
    is_transposed = is_transposed != matrix->is_transposed;
    if (&form == &params.b) params.allows_fixed_point = matrix->layout.allows_fixed_point;
  };
  absorb(1, params.a, params.how.transpose_a);
  absorb(2, params.b, params.how.transpose_b);
  const bool is_same = inputs[1] == node.input(0) && inputs[2] == node.input(1) && !params.may_use_bfloat16;
  return is_same ? Tensor() : product->emit_for(node.output());
}

/// How many rows share each matrix on the right.
int64_t rows_of(const Product& product, Tensor result) {
  const Shape shape = result->type().static_shape();
  const bool is_stacked =
      (product.inputs[2].rank() == 2 || product.params.is_packed) && !product.params.how.transpose_a;
  return is_stacked ? element_count({shape.begin(), shape.end() - 1}) : shape.end()[-2];
}

bool can_pack(const ir::Node& node) {
  if (!node.is(ops::matmul_op) || node.output().dtype() != DType::float32) return false;
  const Tensor b = node.input(1);
  return b->producer().role != ir::Role::computed && b.rank() == 2 && b->type().element_count() != 0 &&
         all_static(node.inputs());
}

Tensor with_packed_operand(const ir::Node& node) {
  const Tensor b = node.input(1);
  std::optional<Product> product = Product::of(node);
  TunedMatmul& params = product->params;
  params.is_packed = true;
  params.b.shape = b->type().static_shape();
  const int64_t panels = divide_up(node.output()->type().dim(-1).size(), panel_width());
  const Shape packed{panels, params.b.shape[params.how.transpose_b ? 1 : 0], panel_width()};
  product->inputs[2] = emit_static(pack_panels_op, Matmul{false, params.how.transpose_b}, {b}, packed);
  return product->emit_for(node.output());
}

Tensors start_from_addend(const ir::Node& sum) {
  for (int side = 0; side < 2; ++side) {
    std::optional<Product> product = Product::of(sum.input(side)->producer());
    const Type& result = sum.input(side)->type();
    const Tensor addend = sum.input(1 - side);
    if (!product || !product->can_take_addend() || sum.input(side)->users().size() > 1 || !result.is_static() ||
        !addend->type().is_static() || addend.rank() == 0)
      continue;
    const bool is_row = addend->type().dim(-1) == result.dim(-1) && addend->type().element_count() == result.dim(-1);
    if (sum.output()->type().shape != result.shape || (!is_row && addend.shape() != result.shape)) continue;
    product->inputs[0] = addend;
    return {product->emit_for(sum.output())};
  }
  return {};
}

Tensors end_with_nonlinearity(const ir::Node& node) {
  // Smaller products have other methods, and their results stay in the cache anyway.
  constexpr int64_t kLeastSide = 16;
  for (size_t side = 0; side < node.inputs().size(); ++side) {
    const Tensor result = node.input(side);
    std::optional<Product> product = Product::of(result->producer());
    if (!product || result->users().size() > 1 || !all_static(result->producer().inputs()) ||
        !same_shape(result, node.output()) || product->params.allows_fixed_point)
      continue;
    const bool is_large = result->type().dim(-1).size() >= kLeastSide && rows_of(*product, result) > 3 * kLeastSide &&
                          matmul_flops(result->producer()) > 0;
    if (is_large && product->params.epilogue.add_nonlinearity(node, side, product->inputs))
      return {product->emit_for(node.output())};
  }
  return {};
}

}  // namespace

constinit const OpDef tuned_matmul_op{.name = "tuned_matmul", .infer = infer_tuned_matmul};
constinit const OpDef pack_panels_op{.name = "pack_panels"};

Attributes TunedMatmul::describe() const {
  Attributes attributes = how.describe();
  if (may_use_bfloat16) attributes["precision"] = std::string("bfloat16");
  return attributes;
}

Encoding encoding_of(const ops::QuantizedLayout& layout, const Type& levels, const Type* scale,
                     const Type* zero_point) {
  const auto stored = [&](const Type& type, int64_t rows, bool is_packed) -> StoredMatrix {
    const int64_t count = type.element_count().size();
    if (is_packed) return {type.dtype, rows, count / rows * (8 / layout.bits), layout.bits};
    return StoredMatrix::of(type.dtype, count == 1 ? 1 : rows, count == 1 ? 1 : count / rows);
  };
  const int64_t rows = levels.dim(0).size();
  const int64_t blocks = divide_up(rows, layout.block_rows);
  Encoding encoding{stored(levels, rows, layout.bits < 8), {}, {}, layout.block_rows, layout.block_columns};
  if (scale) encoding.scale = stored(*scale, blocks, false);
  if (zero_point) encoding.zero_point = stored(*zero_point, blocks, layout.is_packed(*zero_point));
  return encoding;
}

void absorb_into_matmuls(ir::Graph& graph) {
  bool has_changed = false;
  for (ir::Node* node : ir::live_nodes(graph)) {
    const CursorScope beside(*node);
    sink_dequantizations(*node);
    for (const ir::Region& region : node->regions) absorb_into_matmuls(*region.graph);
    for (const auto rewrite : {keep_quantized, absorb_operands}) {
      const Tensor replacement = rewrite(*node);
      if (!replacement) continue;
      ir::replace_uses(node->output(), replacement);
      has_changed = true;
      break;
    }
  }
  if (has_changed) ir::remove_dead_nodes(graph);
}

void pack_small_weights(ir::Graph& graph) {
  // Fewer rows read the weights where they lie, and more make up for packing them.
  constexpr int64_t kLeastRows = 17;
  constexpr int64_t kMostRows = 256;
  constexpr int64_t kMostElements = 8 << 20;
  ir::Nodes products;
  int64_t elements = 0;
  for (ir::Node* node : ir::live_nodes(graph)) {
    // Such is the gradient of a weight, and training would pack them anew in each step.
    if (node->is(ops::matmul_op) && node->params.as<Matmul>().transpose_a) return;
    if (!can_pack(*node) || node->input(1)->producer().role == ir::Role::input) continue;
    const int64_t rows = rows_of(*Product::of(*node), node->output());
    if (rows < kLeastRows || rows > kMostRows || node->output()->type().dim(-1).size() < panel_width()) continue;
    products.push_back(node);
    elements += node->input(1)->type().element_count().size();
  }
  if (elements > kMostElements) return;
  for (const ir::Node* node : products) {
    const CursorScope beside(*node);
    ir::replace_uses(node->output(), with_packed_operand(*node));
  }
}

Tensors tune_matmul(const ir::Node& node) {
  if (const Tensor unpacked = unpack_constant(node)) return {unpacked};
  if (node.is(ops::add_op)) return start_from_addend(node);
  if (node.def->kind == OpKind::elementwise) return end_with_nonlinearity(node);
  return &node.graph() != &node.graph().root() && can_pack(node) ? Tensors{with_packed_operand(node)} : Tensors{};
}

double matmul_flops(const ir::Node& node) {
  const auto elements = [](Tensor x) { return static_cast<double>(x->type().element_count().size()); };
  // So that the floats are not kept.
  if (node.is(ops::dequantize_op)) return 2 * elements(node.output());
  Matmul how;
  Type a;
  if (node.is(tuned_matmul_op)) {
    const auto& params = node.params.as<TunedMatmul>();
    how = params.how;
    a = params.a.shape.empty() ? node.input(1)->type() : Type::of(DType::float32, params.a.shape);
  } else if (node.is(ops::matmul_op) || node.is(ops::integer_matmul_op)) {
    how = node.params.as<Matmul>();
    a = node.input(0)->type();
  } else {
    return 0;
  }
  return 2 * elements(node.output()) * static_cast<double>(a.dim(how.transpose_a ? -2 : -1).size());
}

}  // namespace regraft::cpu
