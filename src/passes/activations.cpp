#include "passes/activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "ops/elementwise.h"
#include "passes/patterns.h"

namespace regraft {
namespace {

using namespace ops;

/// The coefficients of 1, x, x² and x³.
using Cubic = std::array<double, 4>;

std::optional<Cubic> times(const Cubic& a, const Cubic& b) {
  Cubic product{};
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t k = 0; k < b.size(); ++k) {
      if (a[i] * b[k] == 0) continue;
      if (i + k >= product.size()) return std::nullopt;
      product[i + k] += a[i] * b[k];
    }
  }
  return product;
}

/// `y` as a polynomial in `x`, if a few ops make it one.
std::optional<Cubic> as_cubic(Tensor y, Tensor x, int depth = 6) {
  if (y == x) return Cubic{0, 1};
  if (const std::optional<double> number = number_in(y)) return Cubic{*number};
  const ir::Node& node = y->producer();
  if (depth == 0 || !(node.is(add_op) || node.is(multiply_op) || node.is(divide_op) || node.is(negative_op))) return {};
  std::optional<Cubic> a = as_cubic(node.input(0), x, depth - 1);
  if (!a || node.is(negative_op)) return a ? times(*a, {-1}) : a;
  if (node.is(divide_op)) return number_in(node.input(1)) ? times(*a, {1 / *number_in(node.input(1))}) : std::nullopt;
  const std::optional<Cubic> b = as_cubic(node.input(1), x, depth - 1);
  if (!b || node.is(multiply_op)) return b ? times(*a, *b) : b;
  std::ranges::transform(*a, *b, a->begin(), std::plus<>());
  return a;
}

/// Files round their constants to the dtype.
bool is_close(const std::optional<Cubic>& found, const Cubic& wanted, DType dtype) {
  const double tolerance = dtype == DType::float64 ? 1e-15 : (dtype == DType::float32 ? 3e-7 : 1e-3);
  const auto near = [&](double a, double b) { return std::abs(a - b) <= tolerance * std::abs(b); };
  return found && std::ranges::equal(*found, wanted, near);
}

/// Whether `root` is x / 2 * `gate`, where the gate is 1 + erf(x / √2), erfc(-x / √2) or 1 + tanh(a cubic).
GeluMatch as_gelu(Tensor root, Tensor gate) {
  const ir::Node* curve = gate->produced_by(erfc_op);
  if (const ir::Node* sum = gate->produced_by(add_op)) {
    curve = &sum->input(number_in(sum->input(0)) ? 1 : 0)->producer();
    if (!curve->is(erf_op) && !curve->is(tanh_op)) return {};
    if (as_cubic(gate, curve->output()) != Cubic{1, 1}) return {};
  }
  // A backward pass that reads the curve would keep it alive.
  if (!curve || curve->output()->users().size() > 1 || gate->users().size() > 1) return {};
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Cubic argument = curve->is(tanh_op) ? Cubic{0, kSlope, 0, kSlope * 0.044715}
                                            : Cubic{0, (curve->is(erf_op) ? 1 : -1) / std::numbers::sqrt2};
  Tensor x = curve->input(0);
  for (int steps = 0; steps < 6 && x->producer().def->kind == OpKind::elementwise; ++steps) {
    x = x->producer().input(number_in(x->producer().input(0)) ? x->producer().inputs().size() - 1 : 0);
    if (!is_close(as_cubic(curve->input(0), x), argument, root.dtype())) continue;
    const Product product = factorize(root, x);
    const bool has_both = product.factors == Tensors{x, gate} || product.factors == Tensors{gate, x};
    if (!has_both || product.coefficient != 0.5 || !product.divisors.empty() || x.rank() != root.rank()) return {};
    return {x, curve->is(tanh_op)};
  }
  return {};
}

/// The node that makes `gate`, if it is such an op and has no other reader.
const ir::Node* own_gate(Tensor gate, const OpDef& op) {
  return gate->users().size() == 1 ? gate->produced_by(op) : nullptr;
}

}  // namespace

GeluMatch match_gelu(const ir::Node& node) {
  if (!node.is(multiply_op) && !node.is(divide_op)) return {};
  for (const Tensor factor : factorize(node.output()).factors) {
    if (const GeluMatch found = as_gelu(node.output(), factor); found.x) return found;
  }
  return {};
}

Tensor match_silu(const ir::Node& node) {
  for (int side = 0; node.is(multiply_op) && side < 2; ++side) {
    const ir::Node* gate = own_gate(node.input(1 - side), sigmoid_op);
    if (gate && gate->input(0) == node.input(side)) return node.input(side);
  }
  return {};
}

Tensor match_hard_swish(const ir::Node& node) {
  if (!node.is(multiply_op) && !node.is(divide_op)) return {};
  const auto [coefficient, factors, divisors] = factorize(node.output());
  for (int side = 0; factors.size() == 2 && divisors.empty() && side < 2; ++side) {
    const Tensor x = factors[side];
    const ir::Node* gate = own_gate(factors[1 - side], clip_op);
    const double top = gate && number_in(gate->input(1)) == 0 ? number_in(gate->input(2)).value_or(0) : 0;
    if (top > 0 && is_close(Cubic{coefficient * top}, {1}, x.dtype()) && same_shape(x, node.output()) &&
        is_close(as_cubic(gate->input(0), x), {top / 2, top / 6}, x.dtype()))
      return x;
  }
  return {};
}

}  // namespace regraft
