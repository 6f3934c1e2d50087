#include "transform/gradient.h"

#include <algorithm>
#include <iterator>
#include <unordered_set>
#include <utility>
#include <vector>

#include "core/control_flow.h"
#include "core/list.h"
#include "core/shape.h"
#include "graph/rounding.h"
#include "transform/dependence.h"
#include "transform/jacobian.h"
#include "transform/tangents.h"

namespace regraft {
namespace {

enum class Derivative : uint8_t { gradient, jvp, jacobian };

struct Gradient {
  Derivative kind;
  size_t y_count;
  size_t x_count;
  std::vector<bool> has_seed;
  JacobianMode mode;
  bool operator==(const Gradient&) const = default;
  Attributes describe() const { return {{"ys", static_cast<int64_t>(y_count)}, {"xs", static_cast<int64_t>(x_count)}}; }
};

/// Sorts the inputs of a Gradient node, or their lowered forms, by their part.
GradientOperands operands_of(const Gradient& params, const Tensors& inputs) {
  const auto first_x = inputs.begin() + static_cast<ptrdiff_t>(params.y_count);
  auto next_seed = first_x + static_cast<ptrdiff_t>(params.x_count);
  GradientOperands operands{{inputs.begin(), first_x}, {first_x, next_seed}};
  for (const bool given : params.has_seed) operands.seeds.push_back(given ? *next_seed++ : Tensor());
  return operands;
}

Types types_of(Derivative kind, const GradientOperands& operands) {
  Types types;
  for (const Tensor primal : kind == Derivative::jvp ? operands.ys : operands.xs) types.push_back(primal->type());
  if (kind != Derivative::jacobian) return types;
  PartialShape& shape = types[0].shape;
  const PartialShape& rows = operands.ys[0]->type().shape;
  if (shape && rows) shape->insert(shape->begin(), rows->begin(), rows->end());
  if (!rows) shape.reset();
  return types;
}

bool may_be_float(Tensor tensor) { return tensor && (is_float(tensor.dtype()) || tensor.dtype() == DType::unknown); }

bool passes_gradient(const ir::Node& node, size_t input) {
  if (!may_be_float(node.input(input))) {
    const auto* rounding = dynamic_cast<const RoundingDialect*>(node.dialect.get());
    return rounding && rounding->passes_straight_through(node, input);
  }
  return node.dialect ? node.dialect->differentiable(node, input) : node.def->differentiable.contains(input);
}

/// The tensors that a gradient can reach from the ys.
TensorSet reached_from(Tensors ys) {
  std::erase_if(ys, [](Tensor y) { return !may_be_float(y); });
  TensorSet reached(ys.begin(), ys.end());
  std::unordered_set<const ir::Node*> visited;
  TensorSet handles;
  for (Tensors pending = std::move(ys); !pending.empty();) {
    const Tensor tensor = pending.back();
    const ir::Node& node = tensor->producer();
    pending.pop_back();
    // A file's list may be the handle of a stack, which its other users write to.
    if (node.dialect && tensor->type().is_list() && handles.insert(tensor).second) {
      for (const ir::Node* user : tensor->users()) {
        if (user->dialect && user->output_count() > 0) pending.push_back(user->output());
      }
    }
    if (!visited.insert(&node).second) continue;
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      if (passes_gradient(node, i) && reached.insert(node.input(i)).second) pending.push_back(node.input(i));
    }
  }
  return reached;
}

/// Refuses a node between the xs and the ys that has no lowering, and so no derivative.
void check_path(const Tensors& xs, TensorSet unvisited) {
  for (Tensors pending = xs; !pending.empty();) {
    const Tensor tensor = pending.back();
    pending.pop_back();
    for (const ir::Node* user : tensor->users()) {
      bool passes = false;
      for (size_t i = 0; i < user->inputs().size(); ++i)
        passes |= user->input(i) == tensor && passes_gradient(*user, i);
      for (size_t i = 0; passes && i < user->output_count(); ++i) {
        if (unvisited.erase(user->output(i)) == 0) continue;
        pending.push_back(user->output(i));
        if (const auto reason = user->dialect ? user->dialect->obstacle(*user) : std::nullopt) {
          unsupported("{}: the gradient passes through this node, but {}", user->describe(), *reason);
        }
      }
    }
  }
}

void check_region(const GradientOperands& operands) {
  const auto& [ys, xs, seeds] = operands;
  // A path that left the region would be missed, since what a region captures is computed outside it.
  const ir::Graph& root = graph_of(ys.front());
  const ir::Graph* region = root.cursor.region ? root.cursor.region : &root;
  for (const Tensors* tensors : {&ys, &xs}) {
    for (const Tensor tensor : *tensors) {
      if (&tensor->graph() == region) continue;
      fail(
          "{} is on the other side of a loop's or a branch's border; inside a body, take the gradient against "
          "identity(x), and compute y from that",
          tensor);
    }
  }
}

/// The gradient of a list has holes for its zeros, which mean nothing to whoever fetches or saves it.
Tensor without_holes(Tensor gradient, Tensor list) {
  return ops::repeat(ops::list_size(list), {gradient}, [&](Tensor i, const Tensors& filled) -> Tensors {
    return {ops::list_set(filled[0], i, ops::list_get(filled[0], i, ops::shape_of(ops::list_get(list, i))))};
  })[0];
}

Tensors expand_reverse(const GradientOperands& operands) {
  const auto& [ys, xs, seeds] = operands;
  check_seeds(seeds, ys, "grad_ys");
  Cotangents cotangents;
  for (size_t i = 0; i < ys.size(); ++i) {
    if (is_float(ys[i].dtype())) cotangents.add(ys[i], ops::full_like(ys[i], seeds[i] ? ops::Operand(seeds[i]) : 1));
  }
  backpropagate(cotangents, ys, xs);
  Tensors gradients;
  for (const Tensor x : xs) {
    const Tensor gradient = cotangents.get_or_zeros(x);
    gradients.push_back(x->type().is_list() ? without_holes(gradient, x) : gradient);
  }
  return gradients;
}

Tensors expand_forward(const GradientOperands& operands) {
  const auto& [ys, xs, seeds] = operands;
  check_seeds(seeds, xs, "tangents");
  Tangents tangents;
  for (size_t i = 0; i < xs.size(); ++i) {
    if (is_float(xs[i].dtype())) tangents.add(xs[i], ops::full_like(xs[i], seeds[i]));
  }
  push_forward(tangents, ys, xs);
  Tensors results;
  for (const Tensor y : ys) results.push_back(tangents.get_or_zeros(y));
  return results;
}

Tensors expand_gradient(const ir::Node& node, const Tensors& inputs, Lowerer&) {
  const auto& params = node.params.as<Gradient>();
  const GradientOperands operands = operands_of(params, inputs);
  if (params.kind == Derivative::gradient) return expand_reverse(operands);
  for (const Tensor input : inputs) {
    if (input->type().is_list()) unsupported("it cannot start or end at a {}; take the elements out", input->type());
  }
  if (params.kind == Derivative::jvp) return expand_forward(operands);
  return {build_jacobian(operands.ys[0], operands.xs[0], params.mode)};
}

Tensors emit_gradient(Derivative kind, const GradientOperands& operands, JacobianMode mode = {}) {
  Gradient params{kind, operands.ys.size(), operands.xs.size(), {}, mode};
  Tensors inputs = operands.ys;
  inputs.insert(inputs.end(), operands.xs.begin(), operands.xs.end());
  for (const Tensor seed : operands.seeds) {
    params.has_seed.push_back(static_cast<bool>(seed));
    if (seed) inputs.push_back(seed);
  }
  std::vector<Facts> outputs;
  for (const Type& type : types_of(kind, operands)) outputs.push_back({type});
  constexpr const char* kNames[] = {"gradient", "jvp", "jacobian"};
  ir::Operation operation{.op = kNames[static_cast<int>(kind)], .def = &gradient_op, .params = std::move(params)};
  return emit_typed(graph_of(inputs[0]), std::move(operation), inputs, std::move(outputs)).outputs();
}

/// Puts `values` in the flagged places, and null in the others.
Tensors scatter(const Tensors& values, const Mask& places) {
  Tensors all;
  auto next = values.begin();
  for (const bool is_filled : places) all.push_back(is_filled ? *next++ : Tensor());
  return all;
}

}  // namespace

constinit const OpDef gradient_op{.name = "gradient", .kind = OpKind::structural, .expand = expand_gradient};

Types gradient_types(const ir::Node& node, const Tensors& inputs) {
  const auto& params = node.params.as<Gradient>();
  return types_of(params.kind, operands_of(params, inputs));
}

Tensor primal_of(Tensor derivative) {
  const ir::Node* node = derivative->produced_by(gradient_op);
  if (!node) return {};
  const auto& params = node->params.as<Gradient>();
  if (params.kind == Derivative::jacobian) return {};
  return node->input((params.kind == Derivative::jvp ? 0 : params.y_count) + derivative->index());
}

bool is_gradient_target(const ir::Node& node, size_t input) {
  if (!node.is(gradient_op)) return false;
  const auto& params = node.params.as<Gradient>();
  return input >= params.y_count && input < params.y_count + params.x_count;
}

bool is_differentiated_against(Tensor tensor) {
  return std::ranges::any_of(tensor->users(), [&](const ir::Node* user) {
    for (size_t i = 0; user->is(gradient_op) && i < user->inputs().size(); ++i) {
      if (user->input(i) == tensor && is_gradient_target(*user, i)) return true;
    }
    return false;
  });
}

void check_seeds(const Tensors& seeds, const Tensors& values, std::string_view name) {
  for (size_t i = 0; i < seeds.size(); ++i) {
    if (!seeds[i]) continue;
    const Type& value = values[i]->type();
    const Type& seed = seeds[i]->type();
    if (seed.shape && !seed.shape->empty() && !compatible({value.dtype, seed.shape}, value)) {
      fail("{}[{}] is {}, but must have the shape of {}, or be a scalar", name, i, seed, values[i]);
    }
  }
}

Tensors add_gradient(const GradientOperands& operands) {
  if (operands.ys.empty()) return Tensors(operands.xs.size());
  check_seeds(operands.seeds, operands.ys, "grad_ys");
  check_region(operands);
  const TensorSet reached = reached_from(operands.ys);
  GradientOperands connected{operands.ys, {}, operands.seeds};
  std::ranges::copy_if(operands.xs, std::back_inserter(connected.xs), [&](Tensor x) { return reached.contains(x); });
  if (connected.xs.empty()) return Tensors(operands.xs.size());
  check_path(connected.xs, reached);
  return scatter(emit_gradient(Derivative::gradient, connected), mask_of(operands.xs, reached));
}

Tensors add_jvp(const GradientOperands& operands) {
  check_seeds(operands.seeds, operands.xs, "tangents");
  GradientOperands moving;
  for (size_t i = 0; i < operands.xs.size(); ++i) {
    if (!operands.seeds[i]) continue;
    moving.xs.push_back(operands.xs[i]);
    moving.seeds.push_back(operands.seeds[i]);
  }
  std::ranges::copy_if(operands.ys, std::back_inserter(moving.ys), [](Tensor y) { return static_cast<bool>(y); });
  if (moving.ys.empty()) return operands.ys;
  check_region(moving);
  std::erase_if(moving.ys, [&](Tensor y) { return !any(mask_of(moving.xs, reached_from({y}))); });
  if (moving.ys.empty()) return Tensors(operands.ys.size());
  check_path(moving.xs, reached_from(moving.ys));
  return scatter(emit_gradient(Derivative::jvp, moving), mask_of(operands.ys, {moving.ys.begin(), moving.ys.end()}));
}

Tensor add_jacobian(Tensor y, Tensor x, JacobianMode mode) {
  check_region({{y}, {x}});
  const TensorSet reached = reached_from({y});
  if (!reached.contains(x)) return {};
  check_path({x}, reached);
  return emit_gradient(Derivative::jacobian, {{y}, {x}}, mode)[0];
}

}  // namespace regraft
