// DeepLIFT. What depends on x is built three times: at x, at the reference, and as a linear function of a probe, whose
// coefficients are the slopes of the chords between the other two. The multipliers are the gradient of that function,
// so it is never computed, and loops and branches need no backward rules of their own.
#include "autodiff/multipliers.h"

#include <algorithm>

#include "autodiff/custom_gradient.h"
#include "autodiff/forward.h"
#include "nn/blend.h"
#include "nn/qdq.h"
#include "nn/sampling.h"
#include "ops/all.h"
#include "ops/families.h"
#include "ops/fft.h"
#include "ops/lowering.h"
#include "ops/surrogate.h"

namespace regraft {
namespace {

using namespace ops;

struct Versions {
  Tensor actual;
  /// Null unless the value moves with x.
  Tensor reference = {};
  /// Null for integers and booleans too.
  Tensor linear = {};
  /// The earliest value of which this is an elementwise function.
  Tensor root = {};
};

using Version = Tensor Versions::*;
using AllVersions = std::vector<Versions>;

Tensors pick(const AllVersions& values, Version version) {
  Tensors picked;
  for (const Versions& value : values) picked.push_back(value.*version ? value.*version : value.actual);
  return picked;
}

/// In all its floats together.
bool is_linear(const ir::Node& node) {
  if (is_among(node, {&put_op, &put_along_axis_op})) return node.params.as<Put>().combine <= Combine::add;
  return node.def->kind == OpKind::view ||
         is_among(node, {&add_op,         &subtract_op,  &negative_op,   &cast_op,        &where_op,
                         &sum_op,         &mean_op,      &cumsum_op,     &transpose_op,   &broadcast_to_op,
                         &sum_to_op,      &slice_op,     &slice_add_op,  &concatenate_op, &take_along_axis_op,
                         &take_op,        &pad_op,       &avg_pool_op,   &complex_op,     &rfft_transpose_op,
                         &real_op,        &imag_op,      &fft_op,        &list_get_op,    &list_set_op,
                         &list_splice_op, &list_grow_op, &list_stack_op, &list_unstack_op});
}

/// In each of its first two operands, while the other stands still.
bool is_product(const ir::Node& node) {
  return is_among(node, {&multiply_op, &matmul_op, &conv_op, &conv_input_grad_op});
}

bool is_linear_in_first(const ir::Node& node) { return is_among(node, {&divide_op, &blend_op, &interpolate_op}); }

/// Where a chord is too short for its slope to be more than rounding errors, the tangent's is taken.
Tensor is_tiny(Tensor difference) { return abs(difference) < (difference.dtype() == DType::float64 ? 1e-10 : 1e-6); }

/// The rescale rule, for `y` that is an elementwise function of `x`.
Tensor rescale(const Versions& y, const Versions& x) {
  Tangents slopes;
  slopes.add(x.actual, ones_like(x.actual));
  push_forward(slopes, {y.actual}, {x.actual});
  const Tensor run = x.actual - x.reference;
  const Tensor rise = y.actual - y.reference;
  const Tensor slope = slopes.get_or_zeros(y.actual);
  // Where the tangent gives the rise to within rounding, the chord would add nothing but noise.
  const Tensor is_straight = abs(rise - slope * run) <= abs(y.actual) * (rise.dtype() == DType::float64 ? 1e-15 : 5e-7);
  const Tensor multiplier = where(is_tiny(run) | is_straight, slope, rise / where(is_tiny(run), 1, run));
  return cast(multiplier * x.linear, y.actual.dtype());
}

/// Captum's rule for maxima: a rise goes to the element that wins, and a fall to the one that won at the reference.
/// `at_winners(x, values)` reduces the values by taking them where x has its maxima.
Tensor credit_winners(const Versions& y, const Versions& x, const std::function<Tensor(Tensor, Tensor)>& at_winners) {
  const Tensor run = x.actual - x.reference;
  const Tensor share = where(is_tiny(run), 0, x.linear / where(is_tiny(run), 1, run));
  const Tensor change = y.actual - y.reference;
  return maximum(change, 0) * at_winners(x.actual, share) + minimum(change, 0) * at_winners(x.reference, share) +
         at_winners(x.actual, where(is_tiny(run), x.linear, 0));
}

[[noreturn]] void refuse(const ir::Node& node, std::string_view what) {
  unsupported("DeepLIFT has no rule for {} in {}; explain a score from before it, or use integrated gradients", what,
              node.origin ? *node.origin : node.describe());
}

bool moves(const Versions& value) { return static_cast<bool>(value.reference); }

/// Differences are those of the values, whatever derivative has been put in their place. But a quantiser keeps only its
/// range, since the chords of a staircase are noise.
Tensors values_passed_on(const ir::Node& node) {
  if (const Tensor exact = without_rounding(node)) return {exact};
  if (node.is(custom_gradient_op)) return values_of_override(node);
  if (node.is(identity_op) || node.is(stop_gradient_op)) return node.inputs();
  return has_surrogate(node) ? Tensors{node.input(0)} : Tensors{};
}

/// Which outputs of a loop or a branch move.
Mask moving_outputs(const ir::Node& node, const AllVersions& inputs) {
  const auto any_moves = [&](const Mask& outputs) {
    const Mask needed = needed_inputs(node, outputs, Edges::elements);
    for (size_t i = 0; i < needed.size(); ++i) {
      if (needed[i] && moves(inputs[i])) return true;
    }
    return false;
  };
  const Mask none(node.output_count());
  if (any_moves(none)) refuse(node, "a condition that depends on x");
  Mask moving = none;
  for (size_t i = 0; i < moving.size(); ++i) {
    Mask one = none;
    one[i] = true;
    moving[i] = any_moves(one);
    if (moving[i] && !is_inexact(node.output(i).dtype())) refuse(node, "integers that depend on x");
  }
  return moving;
}

/// As a loop carries them: all the actual values, then the other two versions of each that moves.
Tensors flatten(const AllVersions& values, const Mask& moving) {
  Tensors flat = pick(values, &Versions::actual);
  const Tensors references = pick(values, &Versions::reference);
  const Tensors linears = pick(values, &Versions::linear);
  for (size_t i = 0; i < moving.size(); ++i) {
    if (moving[i]) flat.insert(flat.end(), {references[i], linears[i]});
  }
  return flat;
}

AllVersions unflatten(const Tensors& flat, const Mask& moving) {
  AllVersions values;
  size_t next = moving.size();
  for (size_t i = 0; i < moving.size(); ++i) {
    values.push_back(moving[i] ? Versions{flat[i], flat[next], flat[next + 1]} : Versions{flat[i]});
    if (moving[i]) next += 2;
  }
  return values;
}

/// Builds the versions of values of one region, at the cursor.
class Linearization {
 public:
  Linearization(const Tensors& parameters, AllVersions arguments) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      // A slope is taken within one region, and must not gather the other uses of an argument.
      if (moves(arguments[i]))
        arguments[i] = {identity(arguments[i].actual), arguments[i].reference, arguments[i].linear};
      if (moves(arguments[i])) sources_.push_back(parameters[i]);
      bind(parameters[i], arguments[i]);
    }
  }

  AllVersions compute(const Tensors& results) {
    ir::Graph& graph = graph_of(results[0]);
    const ir::Graph* here = graph.cursor.region ? graph.cursor.region : &graph;
    for (ir::Node* node : needed_for(results)) {
      const AllVersions inputs = at(node->inputs());
      if (&node->graph() == here && std::ranges::none_of(inputs, moves)) continue;
      const CursorScope scope(graph, {graph.cursor.region, node->origin});
      const AllVersions outputs = linearize(*node, inputs);
      for (size_t i = 0; i < outputs.size(); ++i) bind(node->output(i), outputs[i]);
    }
    return at(results);
  }

 private:
  void bind(Tensor value, Versions versions) {
    if (!versions.root) versions.root = value;
    values_[value] = versions;
  }

  /// A value that lies at the cursor and does not move stands for itself.
  AllVersions at(const Tensors& values) const {
    AllVersions all;
    for (const Tensor value : values) all.push_back(values_.contains(value) ? values_.at(value) : Versions{value});
    return all;
  }

  ir::Nodes needed_for(const Tensors& results) const {
    ir::Nodes nodes = find_path(results, sources_).nodes;
    TensorSet needed(results.begin(), results.end());
    const auto is_idle = [&](const ir::Node* node) {
      return std::ranges::none_of(node->outputs(),
                                  [&](Tensor y) { return needed.contains(y) && !values_.contains(y); });
    };
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      if (is_idle(*node)) continue;
      const Tensors passed = values_passed_on(**node);
      for (const Tensor input : passed.empty() ? (*node)->inputs() : passed) needed.insert(input);
    }
    std::erase_if(nodes, is_idle);
    return nodes;
  }

  AllVersions linearize(ir::Node& node, const AllVersions& in) const {
    if (const Tensors passed = values_passed_on(node); !passed.empty()) return at(passed);
    if (std::ranges::none_of(in, moves) || is_among(node, {&shape_of_op, &list_size_op})) return copy(node, in);
    if (node.is(quantize_dequantize_op) && !moves(in[1])) return {linearize_range(in)};
    if (node.is(while_op)) return linearize_while(node, in);
    if (node.is(if_op)) return linearize_if(node, in);
    if (node.output_count() != 1 || (node.def->expand && node.def->kind != OpKind::elementwise)) refuse(node, node.op);
    return {linearize_op(node, in)};
  }

  static AllVersions copy(ir::Node& node, const AllVersions& in) {
    ir::TensorMap mapping;
    for (size_t i = 0; i < in.size(); ++i) mapping[node.input(i)] = in[i].actual;
    replay_nodes(node.graph().root(), {&node}, mapping);
    AllVersions copies;
    for (const Tensor output : node.outputs()) copies.push_back({mapping.at(output)});
    return copies;
  }

  static Versions linearize_range(const AllVersions& in) {
    const Tensor low = -cast(in[2].actual, DType::float32) * in[1].actual;
    const Tensor high = low + UINT8_MAX * in[1].actual;
    Versions y{clip(in[0].actual, low, high), clip(in[0].reference, low, high)};
    y.linear = rescale(y, in[0]);
    return y;
  }

  static AllVersions linearize_while(const ir::Node& node, const AllVersions& in) {
    Mask moving = moving_outputs(node, in);
    moving.erase(moving.begin());
    const auto first_capture = in.end() - node.captures;
    const auto step = [&](Tensor iteration, const Tensors& carried) -> Iteration {
      AllVersions arguments = unflatten(carried, moving);
      arguments.insert(arguments.begin(), Versions{iteration});
      arguments.insert(arguments.end(), first_capture, in.end());
      const AllVersions next = Linearization(node.region().parameters(), arguments).compute(node.region().results());
      return {next[0].actual, flatten({next.begin() + 1, next.end()}, moving)};
    };
    const Looped looped = loop(in[0].actual, flatten({in.begin() + 1, first_capture}, moving), step);
    AllVersions outputs = unflatten(looped.variables, moving);
    outputs.insert(outputs.begin(), Versions{looped.iterations});
    return outputs;
  }

  static AllVersions linearize_if(const ir::Node& node, const AllVersions& in) {
    const Mask moving = moving_outputs(node, in);
    const auto branch = [&](const ir::Graph& region) {
      return flatten(Linearization(region.parameters(), {in.begin() + 1, in.end()}).compute(region.results()), moving);
    };
    const Tensors outputs = cond(
        in[0].actual, [&] { return branch(node.region(0)); }, [&] { return branch(node.region(1)); });
    return unflatten(outputs, moving);
  }

  Versions linearize_op(const ir::Node& node, const AllVersions& in) const {
    const auto apply = [&](const Tensors& operands) { return emit(*node.def, operands, node.params); };
    Versions y{apply(pick(in, &Versions::actual)), apply(pick(in, &Versions::reference))};
    AllVersions moving;
    std::ranges::copy_if(in, std::back_inserter(moving), moves);
    const bool is_elementwise = node.def->kind == OpKind::elementwise || node.is(softplus_op);
    if (is_elementwise && std::ranges::count(moving, moving[0].root, &Versions::root) == std::ssize(moving))
      y.root = moving[0].root;
    if (y.root && !is_inexact(y.actual.dtype())) return y;

    const bool on_floats = std::ranges::count(moving, Tensor(), &Versions::linear) == 0;
    const bool is_unary = moving.size() == 1;
    if (on_floats &&
        (is_linear(node) || (is_unary && (is_product(node) || (is_linear_in_first(node) && moves(in[0])))))) {
      y.linear = apply(pick(in, &Versions::linear));
    } else if (on_floats && is_product(node)) {
      // The Shapley values of the two factors: each changes while the other is halfway.
      for (const size_t changing : {0, 1}) {
        Tensors operands = pick(in, &Versions::linear);
        operands[1 - changing] = (in[1 - changing].actual + in[1 - changing].reference) / 2;
        y.linear = y.linear ? y.linear + apply(operands) : apply(operands);
      }
    } else if (y.root) {
      y.linear = rescale(y, on_floats && is_unary ? moving[0] : values_.at(y.root));
    } else if (on_floats && node.is(max_pool_op)) {
      y.linear = credit_winners(
          y, in[0], [&](Tensor x, Tensor values) { return pool_at_maxima(x, values, node.params.as<Pooling>()); });
    } else if (on_floats && node.is(max_op)) {
      y.linear = credit_winners(y, in[0], [&](Tensor x, Tensor values) {
        const auto& [axes, keep] = node.params.as<Reduce>();
        const Tensor wins = cast(equal(x, max(x, axes, keep_dims)), x.dtype());
        return sum(wins * values, axes, keep) / sum(wins, axes, keep);
      });
    } else {
      refuse(node, node.op);
    }
    return y;
  }

  Tensors sources_;
  std::unordered_map<Tensor, Versions> values_;
};

}  // namespace

Tensor build_multipliers(Tensor y, Tensor x, Tensor reference, const Tensors& held) {
  const Tensor probe = identity(x);
  Tensors given{x};
  AllVersions versions{{x, reference, probe}};
  for (const Tensor choice : held) {
    given.push_back(choice);
    versions.push_back({choice});
  }
  const Tensor linear = pick(Linearization(given, versions).compute({y}), &Versions::linear)[0];
  Cotangents cotangents;
  cotangents.add(linear, ones_like(y));
  backpropagate(cotangents, {linear}, {probe});
  return cotangents.get_or_zeros(probe);
}

}  // namespace regraft
