// Which ops can compute in float16.
#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "array/narrow_dtypes.h"
#include "ir/order.h"
#include "ops/all.h"
#include "ops/families.h"
#include "ops/surrogate.h"
#include "quantize/schemes.h"

namespace regraft::quantization {
namespace {

using namespace ops;

/// A quarter of the largest float16, since other inputs may go further than those that were seen.
constexpr double kLargestSafeHalf = 16376;
constexpr double kLeastNormalHalf = 6.1e-5;
/// A smaller operand of a float32 op is not worth rounding.
constexpr int64_t kLeastHalvedSize = 1024;

bool moves_floats(const ir::Node& node) {
  return node.def->kind == OpKind::view ||
         is_among(node, {&transpose_op, &broadcast_to_op, &slice_op, &concatenate_op, &pad_op, &take_op});
}

/// Whether runtimes have the op in float16.
bool has_half_kernels(const ir::Node& node) {
  if (node.output_count() != 1 || !is_single_precision(node.output()) || node.is(cast_op)) return false;
  return node.def->kind == OpKind::elementwise || moves_floats(node) ||
         is_among(node, {&matmul_op, &conv_op, &conv_input_grad_op, &max_pool_op, &avg_pool_op, &mean_op, &max_op,
                         &min_op, &softmax_op, &log_softmax_op, &softplus_op, &gelu_op, &standardize_op});
}

/// Whether the result can be far larger than the operands, or counts positions, which float16 does only up to 2048.
bool outgrows_halves(const ir::Node& node) {
  if (node.is(multiply_op)) return node.input(0) == node.input(1);
  if (node.is(cast_op)) return size_of(node.input(0).dtype()) >= 4;
  return is_among(node, {&exp_op, &expm1_op, &sinh_op, &cosh_op, &power_op, &sum_op, &prod_op, &cumsum_op});
}

/// Whether the result needs float32 if an operand does, as a mask does on its way to a softmax.
bool passes_range_on(const ir::Node& node) {
  if (node.is(matmul_op)) return node.input(0)->type().dim(node.params.as<Matmul>().transpose_a ? -2 : -1) == 1;
  return moves_floats(node) || is_among(node, {&add_op, &subtract_op, &multiply_op, &negative_op, &where_op, &mean_op,
                                               &maximum_op, &minimum_op, &clip_op, &floor_op});
}

/// Not if it is too large, or is all too small, as an epsilon is.
bool fits_halves(const Array& stored) {
  float largest = 0;
  for (const float value : stored.values<float>()) largest = std::max(largest, std::abs(value));
  return largest == 0 || (largest >= kLeastNormalHalf && largest <= kLargestSafeHalf);
}

bool is_product(const ir::Node& node) { return is_among(node, {&matmul_op, &conv_op, &conv_input_grad_op}); }

bool holds_levels(Tensor x) {
  return (is_integer(x.dtype()) && size_of(x.dtype()) <= 2) || is_storage_integer(x.dtype());
}

bool rounds_to_levels(const ir::Node& node) {
  return node.is(cast_op) && holds_levels(node.output()) && is_float(node.input(0).dtype());
}

/// The tensors of the layers that are quantised already. In float16 they would round to other levels.
std::unordered_set<Tensor> find_quantized(const ir::Nodes& nodes) {
  // Levels, and what follows from them before the next product.
  std::unordered_set<Tensor> found;
  const auto is_found = [&](Tensor x) { return found.contains(x); };
  const auto adds_no_floats = [&](Tensor x) { return is_found(x) || !is_float(x.dtype()) || stored_value(x); };
  for (const ir::Node* node : nodes) {
    if (node->output_count() != 1 || is_product(*node) || node->is(shape_of_op)) continue;
    const Tensors inputs = has_surrogate(*node) ? Tensors{node->input(0)} : node->inputs();
    const bool follows = std::ranges::any_of(inputs, is_found) && std::ranges::all_of(inputs, adds_no_floats);
    if (follows || rounds_to_levels(*node) || (node->cell && holds_levels(node->output())))
      found.insert(node->output());
  }
  // What leads to a rounding, through one product at most.
  std::unordered_set<Tensor> after_product;
  std::unordered_set<Tensor> before_product;
  for (auto each = nodes.rbegin(); each != nodes.rend(); ++each) {
    const ir::Node& node = **each;
    if (node.output_count() != 1 || node.is(shape_of_op)) continue;
    const Tensors& inputs = node.inputs();
    if (rounds_to_levels(node) || after_product.contains(node.output())) {
      (is_product(node) ? before_product : after_product).insert(inputs.begin(), inputs.end());
    } else if (before_product.contains(node.output()) && !is_product(node)) {
      before_product.insert(inputs.begin(), inputs.end());
    }
  }
  found.merge(after_product);
  found.merge(before_product);
  return found;
}

class Halves final : public Scheme {
 public:
  Halves(const Network& network, const std::vector<Batch>& batches) : network_(network) {
    const ir::Nodes nodes = ir::live_nodes(network.graph());
    const std::unordered_set<Tensor> large = find_large(nodes, batches);
    wide_ = find_quantized(nodes);
    std::unordered_set<Tensor> at_risk;
    const auto is_at_risk = [&](Tensor x) { return at_risk.contains(x); };
    for (const ir::Node* node : nodes) {
      for (const Tensor output : node->outputs()) {
        if (!is_single_precision(output)) continue;
        const Array stored = stored_value(output);
        const bool inherits = passes_range_on(*node) && std::ranges::any_of(node->inputs(), is_at_risk);
        if (stored ? !fits_halves(stored) : outgrows_halves(*node) || inherits) at_risk.insert(output);
        if (is_at_risk(output) || large.contains(output)) wide_.insert(output);
      }
    }
  }

  LayerNames layers() const override {
    LayerNames names;
    for (const ir::Node* node : ir::live_nodes(network_.graph())) {
      if (is_narrow(*node) || std::ranges::any_of(node->inputs(), [&](Tensor x) { return is_worth_halving(x); }))
        names.insert(network_.layer_of(*node));
    }
    return names;
  }

  void apply(Rebuild& copy, const LayerNames& kept) const override {
    ir::TensorMap narrowed;
    ir::TensorMap widened;
    const auto narrow = [&](const ir::Node& reader, Tensor x) {
      Tensor& result = narrowed[x];
      return result = result ? result : to_halves(copy, reader, x);
    };
    const auto widen = [&](Tensor x) {
      Tensor& result = widened[x];
      return result = result ? result : x.dtype() == DType::float16 ? cast(x, DType::float32) : x;
    };
    copy.for_each_node([&](const ir::Node& node) {
      const bool is_kept = kept.contains(network_.layer_of(node));
      const bool computes_halves = !is_kept && is_narrow(node);
      Tensors inputs = copy.inputs_of(node);
      for (size_t i = 0; i < inputs.size() && !node.is(shape_of_op); ++i) {
        const Tensor x = node.input(i);
        if (!is_single_precision(x)) continue;
        if (computes_halves || (!is_kept && is_worth_halving(x))) inputs[i] = narrow(node, x);
        if (!computes_halves) inputs[i] = widen(inputs[i]);
      }
      copy.copy(node, inputs);
      if (computes_halves) copy.set(node.output(), narrow(node, node.output()));
    });
  }

 private:
  std::unordered_set<Tensor> find_large(const ir::Nodes& nodes, const std::vector<Batch>& batches) const {
    Tensors computed;
    for (const ir::Node* node : nodes) {
      std::ranges::copy_if(node->outputs(), std::back_inserter(computed),
                           [](Tensor x) { return is_single_precision(x) && !stored_value(x) && !x->users().empty(); });
    }
    std::unordered_set<Tensor> large;
    const auto note = [&](Tensor x, const Array& is_large) {
      if (is_large.to_integers()[0] != 0) large.insert(x);
    };
    observe(network_, computed, batches, note, [](Tensor x) { return any(abs(x) > kLargestSafeHalf); });
    return large;
  }

  bool is_narrow(const ir::Node& node) const {
    const auto is_wide = [&](Tensor x) { return wide_.contains(x); };
    return has_half_kernels(node) && !is_wide(node.output()) && std::ranges::none_of(node.inputs(), is_wide);
  }

  /// Even for an op that computes in float32.
  bool is_worth_halving(Tensor x) const {
    return is_single_precision(x) && stored_value(x).size() >= kLeastHalvedSize && !wide_.contains(x);
  }

  /// A probe stays in float32, with the same roundings.
  static Tensor to_halves(Rebuild& copy, const ir::Node& reader, Tensor x) {
    const Tensor value = copy[x];
    if (copy.is_probe()) return copy.gated(reader, value, cast(cast(value, DType::float16), DType::float32));
    if (value.dtype() == DType::float16) return value;
    if (!x->producer().cell) return cast(value, DType::float16);
    const Tensor leaf =
        emit_stored(copy.graph(), std::make_shared<Cell>(stored_value(x).cast(DType::float16)), x->producer().role);
    leaf->label = x->label;
    return leaf;
  }

  const Network& network_;
  /// The tensors that must stay float32.
  std::unordered_set<Tensor> wide_;
};

}  // namespace

std::unique_ptr<Scheme> float16_scheme(const Network& network, const std::vector<Batch>& batches) {
  return std::make_unique<Halves>(network, batches);
}

}  // namespace regraft::quantization
