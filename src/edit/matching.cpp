#include "edit/matching.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "ir/order.h"
#include "ops/activation.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/reduction.h"
#include "ops/shape.h"
#include "ops/surrogate.h"
#include "passes/lower.h"
#include "passes/patterns.h"
#include "passes/simplify.h"

namespace regraft {
namespace {

using namespace ops;

/// Longer chains of views, and larger sums and products, are not taken apart any further.
constexpr int kMostSteps = 12;

bool is_one_of(const ir::Node& node, std::initializer_list<const OpDef*> ops) {
  return std::ranges::count(ops, node.def) > 0;
}

bool is_view(Tensor value) { return value->producer().def->kind == OpKind::view; }

/// How far the shapes of two values with the same elements must agree.
enum class Fit : uint8_t { exact, broadcast, any };

bool have_same_sizes(Tensor a, Tensor b, Fit fit = Fit::exact) {
  if (fit == Fit::any) return true;
  if (!a.has_rank() || !b.has_rank()) return false;
  const auto sizes_of = [&](Tensor x) {
    const Dims& all = x->type().dims();
    return Dims(std::ranges::find_if(all, [&](const Dim& size) { return fit == Fit::exact || size != 1; }), all.end());
  };
  return sizes_of(a) == sizes_of(b);
}

/// An exporter has rounded its constants, perhaps more than once.
bool is_about(double a, double b, DType dtype) {
  const double tolerance = !is_float(dtype) ? 0 : size_of(dtype) < 4 ? 1e-2 : size_of(dtype) == 4 ? 1e-6 : 1e-14;
  return a == b || (std::isfinite(a - b) && std::abs(a - b) <= tolerance * std::max(std::abs(a), std::abs(b)));
}

bool are_alike_constants(Tensor a, Tensor b, Fit fit) {
  if (a.dtype() != b.dtype() || !have_same_sizes(a, b, fit) || a->known().size() != b->known().size()) return false;
  if (!is_float(a.dtype())) return a->known() == b->known().reshaped(a->known().shape());
  return std::ranges::equal(a->known().to_doubles(), b->known().to_doubles(),
                            [&](double x, double y) { return is_about(x, y, a.dtype()); });
}

/// The operand that the value's op gives back as it is, or null.
Tensor copied_operand(Tensor value) {
  const ir::Node& node = value->producer();
  if (node.is(identity_op)) return node.input(value->index());
  if (node.is(cast_op)) return node.input(0).dtype() == value.dtype() ? node.input(0) : Tensor();
  if (node.is(broadcast_to_op)) return have_same_sizes(node.input(0), value) ? node.input(0) : Tensor();
  if (!is_one_of(node, {&add_op, &subtract_op, &multiply_op, &divide_op})) return {};
  const double neutral = is_one_of(node, {&add_op, &subtract_op}) ? 0 : 1;
  for (int side = is_one_of(node, {&add_op, &multiply_op}) ? 0 : 1; side < 2; ++side) {
    if (number_in(node.input(side)) == neutral && have_same_sizes(node.input(1 - side), value))
      return node.input(1 - side);
  }
  return {};
}

Tensor respell_power(Tensor x, std::optional<double> exponent) {
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5) return 1 / sqrt(x);
  return exponent == -1 ? 1 / x : Tensor();
}

/// It differs from the clip that is its operand only in its slope at the bounds.
bool is_relu6(const ir::Node& node) {
  return has_surrogate(node) && !is_straight_through(node) && node.input(0)->produced_by(clip_op);
}

Tensor respell(const ir::Node& node) {
  if (node.is(matmul_op) && node.params.as<Matmul>() != Matmul{}) {
    const auto [transpose_a, transpose_b] = node.params.as<Matmul>();
    const auto operand = [&](int i, bool swaps) { return swaps ? swapaxes(node.input(i), -1, -2) : node.input(i); };
    return matrix_product(operand(0, transpose_a), operand(1, transpose_b), {});
  }
  if (is_one_of(node, {&sum_op, &prod_op, &max_op, &min_op, &mean_op}) && !node.params.as<Reduce>().keep) {
    const Axes& axes = node.params.as<Reduce>().axes;
    return squeeze(emit(*node.def, node.inputs(), Reduce{axes, true}), axes);
  }
  if (node.is(power_op) && is_float(node.output().dtype()) && node.input(0).rank() == node.output().rank())
    return respell_power(node.input(0), number_in(node.input(1)));
  if (is_relu6(node)) return node.input(0);
  if (node.is(erfc_op)) return 1 + erf(-node.input(0));
  if (node.is(relu_op)) return maximum(node.input(0), 0);
  if (node.is(clip_op)) return minimum(maximum(node.input(0), node.input(1)), node.input(2));
  const bool is_formula = is_one_of(node, {&softplus_op, &gelu_op, &standardize_op, &mean_op});
  return is_formula ? decompose(node)[0] : Tensor();
}

/// The formula of the paper, where the op's own decomposition has taken x out of the sum.
Tensor respell_as_published(const ir::Node& node) {
  if (!node.is(gelu_op) || !node.params.as<Gelu>().approximate) return {};
  const Tensor x = node.input(0);
  return 0.5 * x * (1 + tanh(std::numbers::sqrt2 * std::numbers::inv_sqrtpi * (x + 0.044715 * x * x * x)));
}

/// A sum or a product of floats, taken apart.
struct Terms {
  struct Term {
    Tensor value;
    /// Subtracted, or divided by.
    bool is_inverse;
  };

  static bool is_sum(const ir::Node& node) { return is_one_of(node, {&add_op, &subtract_op}); }
  static bool is_product(const ir::Node& node) { return is_one_of(node, {&multiply_op, &divide_op, &negative_op}); }

  void absorb(double number, bool is_inverse) {
    if (adds) {
      constant += is_inverse ? -number : number;
    } else {
      constant *= is_inverse ? 1 / number : number;
    }
  }

  /// Puts the operands of the node among the pending terms, if it is of this kind.
  bool split(const ir::Node& node, bool is_inverse) {
    if (node.is(negative_op)) {
      if (!adds) constant = -constant;
      pending.push_back({node.input(0), is_inverse != adds});
      return true;
    }
    if (!(adds ? is_sum(node) : is_product(node))) return false;
    pending.push_back({node.input(1), is_inverse != is_one_of(node, {&subtract_op, &divide_op})});
    pending.push_back({node.input(0), is_inverse});
    return true;
  }

  bool adds;
  double constant = adds ? 0 : 1;
  std::vector<Term> operands = {};
  std::vector<Term> pending = {};
  int steps = 0;
};

}  // namespace

Pattern::Pattern(const TensorFunction& function, const Types& types) {
  Graph traced;
  Tensors arguments;
  std::vector<Facts> facts;
  for (const Type& type : types) {
    facts.push_back(facts_for(type));
    arguments.push_back(traced.input(text("argument_{}", arguments.size()), facts.back().type.shape, type.dtype));
  }
  const Tensor result = function.call(arguments);
  if (!result || &result->graph() != traced.operator->())
    fail("it must give a tensor that is computed from its arguments");
  graph = lower(*ir::snapshot(*traced.operator->(), arguments, {result}, {}), facts).graph;
}

Tensor plain(Tensor value, const std::unordered_set<Tensor>& walls) {
  Tensor found = value;
  // While `order` is not empty, `found` is that transpose of `value`.
  Axes order;
  bool is_reshaped = false;
  for (int steps = 0; steps < kMostSteps && !walls.contains(value); ++steps) {
    const ir::Node& node = value->producer();
    if (node.is(transpose_op) && !is_reshaped) {
      if (order.empty()) order = axis_range(0, value.rank());
      for (int64_t& axis : order) axis = node.params.as<OnAxes>().axes[axis];
      if (std::ranges::is_sorted(order)) order.clear();
    } else if (is_view(value) && order.empty()) {
      is_reshaped = !have_same_sizes(node.input(0), found);
    } else if (!copied_operand(value)) {
      break;
    }
    value = is_view(value) || node.is(transpose_op) ? node.input(0) : copied_operand(value);
    if (order.empty() && !is_reshaped) found = value;
  }
  return found;
}

/// Backtracks over the ways to match. Each step calls `next` once it holds, and is true if that is.
class Matcher::Search {
 public:
  using Next = std::function<bool()>;

  Search(Matcher& matcher, const Pattern& pattern, Tensors arguments, bool is_exact)
      : arguments(std::move(arguments)), matcher_(matcher), pattern_(*pattern.graph), is_exact_(is_exact) {}

  bool from(Tensor root, const Next& next) {
    const Tensor result = plain(pattern_.results()[0]);
    if (is_view(result)) return is_view(root) && match(result, root, Fit::exact, next);
    return match_op(result, root, Fit::exact, next);
  }

  /// Null for one that stands for nothing yet.
  Tensors arguments;

 private:
  bool is_wall(Tensor value) const { return matcher_.walls.contains(value); }
  Tensor skip(Tensor value) const { return plain(value, matcher_.walls); }
  static bool is_argument(Tensor part) { return part->producer().role == ir::Role::input; }

  /// Whether the elements of an argument go into this part of the pattern, and not only its sizes.
  static bool is_open(Tensor part) {
    const ir::Node& node = part->producer();
    return is_argument(part) ||
           (!node.is(shape_of_op) && !part->known() && std::ranges::any_of(node.inputs(), is_open));
  }

  /// Views keep the elements, so two values of one shape are equal if what lies behind their views is.
  bool match(Tensor part, Tensor value, Fit fit, const Next& next) {
    part = plain(part);
    if (!is_open(part)) {
      if (!is_exact_) return next();
      if (part->known()) return value->known() && are_alike_constants(part, value, fit) && next();
      const std::optional<Dims>& sizes = part->facts().elements;
      if (sizes && part.dtype() == value.dtype() && part.rank() == value.rank() && sizes == value->facts().elements)
        return next();
    }
    Tensor base = part;
    while (is_view(base)) base = plain(base->producer().input(0));
    const bool may_reshape = !is_exact_ || have_same_sizes(part, value, fit);
    if (base != part && !may_reshape) return false;
    for (int steps = 0; steps < kMostSteps; ++steps) {
      if (is_argument(base) ? bind(base, value, next)
                            : match_op(base, skip(value), may_reshape ? Fit::any : Fit::exact, next))
        return true;
      if (value = skip(value); !may_reshape || !is_view(value) || is_wall(value)) break;
      value = value->producer().input(0);
    }
    return false;
  }

  bool bind(Tensor parameter, Tensor value, const Next& next) {
    const auto position = std::ranges::find(pattern_.parameters(), parameter) - pattern_.parameters().begin();
    if (arguments[position]) return skip(arguments[position]) == skip(value) && next();
    arguments[position] = value;
    const bool holds = next();
    arguments[position] = {};
    return holds;
  }

  bool match_op(Tensor part, Tensor value, Fit fit, const Next& next) {
    if (is_wall(value) || value->producer().def->kind == OpKind::structural) return false;
    if (is_exact_ && (part.dtype() != value.dtype() || part->type().is_list())) return false;
    const ir::Node& wanted = part->producer();
    const bool has_terms = is_float(part.dtype()) && (Terms::is_sum(wanted) || Terms::is_product(wanted));
    if (has_terms ? match_terms(part, value, next) : match_operands(part, value, next)) return true;
    const auto matches_part = [&](Tensor other) { return match(other, value, fit, next); };
    const auto matches_value = [&](Tensor other) { return match(part, other, fit, next); };
    return std::ranges::any_of(matcher_.spellings_of(part), matches_part) ||
           (!(has_terms && value->produced_by(power_op)) &&
            std::ranges::any_of(matcher_.spellings_of(value), matches_value));
  }

  bool has_rank_of(Tensor part, Tensor value) const {
    return !is_exact_ || (part.has_rank() == value.has_rank() && (!part.has_rank() || part.rank() == value.rank()));
  }

  bool match_operands(Tensor part, Tensor value, const Next& next) {
    const ir::Node& wanted = part->producer();
    const ir::Node& node = value->producer();
    if (wanted.def != node.def || part->index() != value->index() || wanted.inputs().size() != node.inputs().size())
      return false;
    // The flags of a matmul say which operand is which.
    if ((is_exact_ || node.is(matmul_op)) && !(wanted.params == node.params)) return false;
    if (!has_rank_of(part, value)) return false;
    const Fit fit = node.def->kind == OpKind::elementwise ? Fit::broadcast : Fit::exact;
    if (match_each(wanted.inputs(), node.inputs(), fit, next)) return true;
    return is_one_of(node, {&add_op, &multiply_op, &maximum_op, &minimum_op, &equal_op, &and_op, &or_op, &xor_op}) &&
           match_each(wanted.inputs(), {node.input(1), node.input(0)}, fit, next);
  }

  bool match_each(const Tensors& parts, const Tensors& values, Fit fit, const Next& next, size_t first = 0) {
    if (first == parts.size()) return next();
    return match(parts[first], values[first], fit, [&] { return match_each(parts, values, fit, next, first + 1); });
  }

  /// The node whose operands a term can be split into.
  const ir::Node& splittable(Tensor value) {
    const bool is_product = value->produced_by(power_op) && !matcher_.spellings_of(value).empty();
    return (is_product ? matcher_.spellings_of(value)[0] : value)->producer();
  }

  bool match_terms(Tensor part, Tensor value, const Next& next) {
    Terms wanted{Terms::is_sum(part->producer())};
    Terms found = wanted;
    if (!has_rank_of(part, value) || !found.split(splittable(value), false)) return false;
    for (wanted.pending = {{part, false}}; !wanted.pending.empty();) {
      const auto [term, is_inverse] = wanted.pending.back();
      wanted.pending.pop_back();
      if (const std::optional<double> number = number_in(term)) {
        wanted.absorb(*number, is_inverse);
      } else if (!wanted.split(splittable(plain(term)), is_inverse)) {
        wanted.operands.push_back({term, is_inverse});
      }
    }
    return choose_terms(wanted, found, value.dtype(), next);
  }

  /// An argument may stand for a product itself, so each term is tried whole before it is split.
  bool choose_terms(const Terms& wanted, Terms found, DType dtype, const Next& next) {
    if (found.pending.empty()) {
      return found.operands.size() == wanted.operands.size() &&
             (!is_exact_ || is_about(wanted.constant, found.constant, dtype)) &&
             pair_terms(wanted.operands, found.operands, next);
    }
    const Terms::Term term = found.pending.back();
    found.pending.pop_back();
    if (const std::optional<double> number = number_in(term.value)) {
      Terms absorbed = found;
      absorbed.absorb(*number, term.is_inverse);
      if (!is_wall(term.value) && choose_terms(wanted, absorbed, dtype, next)) return true;
    }
    if (found.operands.size() == wanted.operands.size()) return false;
    Terms whole = found;
    whole.operands.push_back(term);
    if (choose_terms(wanted, whole, dtype, next)) return true;
    const Tensor inner = skip(term.value);
    return ++found.steps < kMostSteps && !is_wall(inner) && !inner->known() &&
           found.split(splittable(inner), term.is_inverse) && choose_terms(wanted, found, dtype, next);
  }

  bool pair_terms(std::span<const Terms::Term> parts, const std::vector<Terms::Term>& values, const Next& next) {
    if (parts.empty()) return next();
    for (size_t i = 0; i < values.size(); ++i) {
      const auto pair_the_rest = [&] {
        std::vector<Terms::Term> rest = values;
        rest.erase(rest.begin() + static_cast<ptrdiff_t>(i));
        return pair_terms(parts.subspan(1), rest, next);
      };
      if (parts[0].is_inverse == values[i].is_inverse &&
          match(parts[0].value, values[i].value, Fit::broadcast, pair_the_rest))
        return true;
    }
    return false;
  }

  Matcher& matcher_;
  const ir::Graph& pattern_;
  bool is_exact_;
};

bool Matcher::propose(const Pattern& pattern, Tensor root, const Found& found) {
  Search search(*this, pattern, Tensors(pattern.graph->parameters().size()), false);
  return search.from(root, [&] {
    const auto is_fit = [&](Tensor value) { return value && value != root; };
    return std::ranges::all_of(search.arguments, is_fit) && found(search.arguments);
  });
}

bool Matcher::confirm(const Pattern& pattern, Tensor root, const Tensors& arguments) {
  return compatible(pattern.graph->results()[0]->type(), root->type()) &&
         Search(*this, pattern, arguments, true).from(root, [] { return true; });
}

Transposed channels_first(Tensor value, const std::unordered_set<Tensor>& walls, int depth) {
  constexpr int kDeepest = 4;
  value = plain(value, walls);
  const ir::Node& node = value->producer();
  if (walls.contains(value) || depth == kDeepest) return {};
  if (node.is(transpose_op) && plain(node.input(0))->produced_by(conv_op))
    return {node.input(0), node.params.as<OnAxes>().axes};
  if (is_relu6(node)) return channels_first(node.input(0), walls, depth);
  if (node.def->kind != OpKind::elementwise || has_surrogate(node) || !value.has_rank()) return {};
  std::vector<Transposed> inner;
  for (const Tensor operand : node.inputs()) inner.push_back(channels_first(operand, walls, depth + 1));
  const auto found = std::ranges::find_if(inner, [](const Transposed& each) { return static_cast<bool>(each.value); });
  if (found == inner.end() || found->value.rank() != value.rank()) return {};
  Tensors operands;
  for (size_t i = 0; i < inner.size(); ++i) {
    const Tensor operand = node.input(i);
    if (inner[i].order == found->order || operand.rank() == 0) {
      operands.push_back(inner[i].value ? inner[i].value : operand);
      continue;
    }
    const Tensor moved = transpose(expand_dims(operand, axis_range(0, value.rank() - operand.rank())),
                                   inverse_permutation(found->order));
    operands.push_back(is_vector(operand) ? reshape(operand, moved->type().static_shape()) : moved);
  }
  return {emit(*node.def, operands, node.params), found->order};
}

const Tensors& Matcher::spellings_of(Tensor value) {
  const ir::Node& node = value->producer();
  const auto [entry, is_new] = spellings_.try_emplace(value);
  if (is_new && value.has_rank() && std::ranges::all_of(node.inputs(), &Tensor::has_rank)) {
    entry->second = {respell(node), respell_as_published(node)};
    std::erase(entry->second, Tensor());
  }
  return entry->second;
}

}  // namespace regraft
