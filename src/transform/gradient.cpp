#include "transform/gradient.h"

#include <algorithm>
#include <unordered_set>

#include "core/shape.h"
#include "graph/rounding.h"
#include "transform/dependence.h"
#include "transform/differentiate.h"

namespace regraft {
namespace {

struct Gradient {
  std::vector<bool> has_grad_y;
  size_t x_count;
  bool operator==(const Gradient&) const = default;
  Attributes describe() const {
    return {{"ys", static_cast<int64_t>(has_grad_y.size())}, {"xs", static_cast<int64_t>(x_count)}};
  }
};

bool may_be_float(Tensor tensor) { return tensor && (is_float(tensor.dtype()) || tensor.dtype() == DType::unknown); }

bool passes_gradient(const ir::Node& node, size_t input) {
  if (!may_be_float(node.input(input))) {
    const auto* rounding = dynamic_cast<const RoundingDialect*>(node.dialect.get());
    return rounding && rounding->passes_straight_through(node, input);
  }
  return node.dialect ? node.dialect->differentiable(node, input) : node.def->differentiable.contains(input);
}

/// The tensors that a gradient can reach from the ys.
TensorSet reached_from(const Tensors& ys) {
  TensorSet reached(ys.begin(), ys.end());
  std::unordered_set<const ir::Node*> visited;
  TensorSet handles;
  for (Tensors pending = ys; !pending.empty();) {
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

void check_operands(const GradientOperands& operands) {
  const auto& [ys, xs, grad_ys] = operands;
  for (size_t i = 0; i < ys.size(); ++i) {
    if (!grad_ys[i]) continue;
    const Type& y = ys[i]->type();
    const Type& seed = grad_ys[i]->type();
    if (seed.shape && !seed.shape->empty() && !compatible({y.dtype, seed.shape}, y)) {
      fail("grad_ys[{}] is {}, but must have the shape of {}, or be a scalar", i, seed, ys[i]);
    }
  }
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

Tensors expand_gradient(const ir::Node& node, const Tensors& inputs, Lowerer&) {
  const auto [ys, xs, grad_ys] = gradient_operands(node, inputs);
  Cotangents cotangents;
  for (size_t i = 0; i < ys.size(); ++i) {
    if (!is_float(ys[i].dtype())) continue;
    if (grad_ys[i] && grad_ys[i].rank() > 0 && !compatible({ys[i].dtype(), grad_ys[i].shape()}, ys[i]->type())) {
      fail("grad_ys[{}] is {}, but must have the shape of its y, {}", i, grad_ys[i]->type(), ys[i]->type());
    }
    cotangents.add(ys[i], ops::full_like(ys[i], grad_ys[i] ? ops::Operand(grad_ys[i]) : 1));
  }
  backpropagate(cotangents, ys, xs);
  Tensors gradients;
  for (const Tensor x : xs) gradients.push_back(cotangents.get_or_zeros(x));
  return gradients;
}

}  // namespace

constinit const OpDef gradient_op{.name = "gradient", .kind = OpKind::structural, .expand = expand_gradient};

GradientOperands gradient_operands(const ir::Node& node, const Tensors& inputs) {
  const auto& params = node.params.as<Gradient>();
  const auto first_x = inputs.begin() + std::ssize(params.has_grad_y);
  auto next_grad = first_x + static_cast<ptrdiff_t>(params.x_count);
  GradientOperands operands{{inputs.begin(), first_x}, {first_x, next_grad}, {}};
  for (const bool given : params.has_grad_y) operands.grad_ys.push_back(given ? *next_grad++ : Tensor());
  return operands;
}

bool is_gradient_target(const ir::Node& node, size_t input) {
  if (!node.is(gradient_op)) return false;
  const auto& params = node.params.as<Gradient>();
  return input >= params.has_grad_y.size() && input < params.has_grad_y.size() + params.x_count;
}

bool is_differentiated_against(Tensor tensor) {
  return std::ranges::any_of(tensor->users(), [&](const ir::Node* user) {
    for (size_t i = 0; user->is(gradient_op) && i < user->inputs().size(); ++i) {
      if (user->input(i) == tensor && is_gradient_target(*user, i)) return true;
    }
    return false;
  });
}

Tensors add_gradient(const GradientOperands& operands) {
  Tensors gradients(operands.xs.size());
  if (operands.ys.empty()) return gradients;
  check_operands(operands);
  Tensors float_ys;
  std::ranges::copy_if(operands.ys, std::back_inserter(float_ys), may_be_float);
  const TensorSet reached = reached_from(float_ys);
  Tensors xs;
  std::ranges::copy_if(operands.xs, std::back_inserter(xs), [&](Tensor x) { return reached.contains(x); });
  if (xs.empty()) return gradients;
  check_path(xs, reached);

  Gradient params{{}, xs.size()};
  Tensors inputs = operands.ys;
  inputs.insert(inputs.end(), xs.begin(), xs.end());
  for (const Tensor grad_y : operands.grad_ys) {
    params.has_grad_y.push_back(static_cast<bool>(grad_y));
    if (grad_y) inputs.push_back(grad_y);
  }
  std::vector<Facts> outputs;
  for (const Tensor x : xs) outputs.push_back({x->type()});
  const ir::Node& node =
      emit_typed(graph_of(xs[0]), {.def = &gradient_op, .params = params}, inputs, std::move(outputs));
  for (size_t i = 0, next = 0; i < gradients.size(); ++i) {
    if (reached.contains(operands.xs[i])) gradients[i] = node.output(next++);
  }
  return gradients;
}

}  // namespace regraft
