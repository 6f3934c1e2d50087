#include "formats/tf/raise/derivatives.h"

#include "autodiff/custom_gradient.h"
#include "autodiff/reverse.h"
#include "autodiff/user_kernel.h"
#include "formats/tf/raise/standard.h"
#include "passes/simplify.h"

namespace regraft::tf {
namespace {

/// Applies the derivative rule of a node in a graph of its own. Adds to `operands` the inputs that it gives a gradient,
/// and then those that it reads.
std::shared_ptr<ir::Graph> trace_rule(const ir::Node& node, Tensors& operands) {
  auto rule = std::make_shared<ir::Graph>(node.graph().evaluator(), ir::Graph::Stage::lowered);
  std::vector<Facts> facts;
  for (const Tensor output : node.outputs()) facts.push_back(rule->add_parameter({output->type()})->facts());
  Tensors inputs;
  Mask active;
  for (const Tensor input : node.inputs()) {
    inputs.push_back(rule->add_parameter(input->facts()));
    active.push_back(is_inexact(input.dtype()));
  }
  const ir::Node& copy = emit_typed(*rule, node, inputs, facts);
  Cotangents cotangents;
  for (size_t i = 0; i < facts.size(); ++i) cotangents.add(copy.output(i), rule->parameters()[i]);
  apply_rule(copy, active, cotangents);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!cotangents.get(inputs[i])) continue;
    rule->exit().add_input(cotangents.get(inputs[i]));
    operands.push_back(node.input(i));
  }

  simplify(*rule);
  refuse_user_kernels(*rule);
  put_channels_last(*rule);
  raise_all(*rule);
  for (size_t i = 0, position = facts.size(); i < inputs.size(); ++i) {
    if (inputs[i]->users().empty()) {
      rule->erase_parameter(position);
    } else {
      operands.push_back(node.input(i));
      ++position;
    }
  }
  return rule;
}

}  // namespace

constinit const OpDef traced_gradient_op{.name = "traced_gradient", .kind = OpKind::structural};

Tensors raise_stop_gradient(const ir::Node& node) {
  if (!stops_a_gradient(node)) return {};
  return {standard("StopGradient", node.inputs(), node.output()->type())};
}

Tensors raise_gradient_rule(const ir::Node& node) {
  if (!has_gradient_rule(node)) return raise_stop_gradient(node);
  Tensors operands = node.is(custom_gradient_op) ? values_of_override(node) : Tensors{node.input(0)};
  std::vector<Facts> outputs;
  for (const Tensor output : node.outputs()) outputs.push_back({output->type()});
  try {
    const TracedGradient traced{trace_rule(node, operands)};
    return emit_typed(node.graph().root(), {.def = &traced_gradient_op, .params = traced}, operands, outputs).outputs();
  } catch (const Error& error) {
    throw error.within(text("{}: its custom gradient cannot be saved", node.describe()));
  }
}

}  // namespace regraft::tf
