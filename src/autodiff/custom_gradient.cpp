#include "autodiff/custom_gradient.h"

#include <algorithm>

#include "autodiff/widen.h"
#include "ops/lowering.h"
#include "ops/shape.h"
#include "ops/surrogate.h"

namespace regraft {
namespace {

/// Where a parameter of a rule comes from.
struct Source {
  enum class Kind : uint8_t { grad, output, input } kind;
  int index;
  bool operator==(const Source&) const = default;
};

struct Rule {
  /// Gives the gradients of the first inputs.
  std::shared_ptr<const ir::Graph> region;
  std::vector<Source> sources;
  bool operator==(const Rule&) const = default;
  static Attributes describe() { return {}; }
};

bool is_overridden(const ir::Node& node) { return node.is(custom_gradient_op) || node.is(stopped_gradient_op); }

void check_fit(const Type& gradient, const Type& input) {
  if (gradient.shape && !gradient.shape->empty() && !compatible({input.dtype, gradient.shape}, input))
    fail("a gradient must have the shape of its input or be a scalar, but {} is given for {}", gradient, input);
}

Tensor look_up(const VjpArgs& op, Source source) {
  if (source.kind == Source::Kind::input) return op.input(source.index);
  if (source.kind == Source::Kind::output) return op.output(source.index);
  return op.grad(source.index) ? op.grad(source.index) : ops::zeros_like(op.output(source.index));
}

/// A rule that was traced in 16 bits may be part of a backward pass in float32.
Tensors inline_rule(ir::Graph& graph, const ir::Graph& region, const Tensors& arguments) {
  ir::TensorMap mapping;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_half(region.parameters()[i].dtype()) && !is_half(arguments[i].dtype()))
      return inline_in_float32(graph, region, arguments);
    mapping[region.parameters()[i]] = arguments[i];
  }
  replay(graph, region.results(), mapping);
  Tensors results = region.results();
  for (Tensor& result : results) result = mapping.at(result);
  return results;
}

Tensors apply_rule(const VjpArgs& op) {
  const auto& [region, sources] = op.params<Rule>();
  Tensors arguments;
  for (const Source source : sources) arguments.push_back(look_up(op, source));
  ir::Graph& graph = graph_of(op.output());
  Tensors gradients;
  for (const Tensor result : inline_rule(graph, *region, arguments)) {
    const int position = static_cast<int>(gradients.size());
    if (!op.wants(position)) {
      gradients.emplace_back();
      continue;
    }
    const Tensor input = op.input(position);
    const Tensor gradient = ops::to_tensor(graph, result, input.dtype());
    check_fit(gradient->type(), input->type());
    gradients.push_back(gradient.rank() == 0 ? ops::full_like(input, gradient) : gradient);
  }
  return gradients;
}

/// The last `count` operands are the values.
Tensors emit_custom(ir::Graph& graph, const Params& rule, Tensors operands, size_t count) {
  std::vector<Facts> outputs;
  for (size_t i = operands.size() - count; i < operands.size(); ++i) {
    outputs.push_back(operands[i]->facts());
    operands[i] = ops::stop_gradient(operands[i]);
  }
  return emit_typed(graph, {.def = &custom_gradient_op, .params = rule}, operands, std::move(outputs)).outputs();
}

Tensors expand_custom(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  return emit_custom(lowerer.graph(), node.params, inputs, node.output_count());
}

Tensors expand_stopped(const ir::Node&, const Tensors& inputs, Lowerer&) {
  Tensors outputs;
  for (const Tensor input : inputs) outputs.push_back(ops::stop_gradient(input));
  return outputs;
}

/// A new node that does what `node` does.
ir::Node& duplicate(const ir::Node& node) {
  ir::Graph& graph = node.graph();
  ir::Node& copy = graph.add(node, node.inputs(), 0);
  copy.position = node.position;
  for (ir::Node* before : node.control_inputs()) copy.add_control_input(*before);
  for (const Tensor output : node.outputs()) {
    const Tensor value = copy.add_output(output->facts());
    value->declared = output->declared;
    value->failure = output->failure;
  }
  graph.name_after(copy, node.name() + "/forward");
  return copy;
}

}  // namespace

constinit const OpDef custom_gradient_op{
    .name = "custom_gradient",
    .kind = OpKind::structural,
    .vjp = apply_rule,
    .expand = expand_custom,
};

constinit const OpDef stopped_gradient_op{
    .name = "stopped_gradient",
    .kind = OpKind::structural,
    .expand = expand_stopped,
    .differentiable = Operands::none(),
};

Tensors values_of_override(const ir::Node& node) {
  return {node.inputs().end() - static_cast<ptrdiff_t>(node.output_count()), node.inputs().end()};
}

Tensors with_gradient(const Tensors& values, std::shared_ptr<const ir::Graph> region, const Tensors& targets,
                      const Tensors& reads) {
  Rule rule{std::move(region)};
  Tensors operands = targets;
  for (int i = 0; i < std::ssize(values); ++i) rule.sources.push_back({Source::Kind::grad, i});
  for (const Tensor read : reads) {
    rule.sources.push_back({Source::Kind::input, static_cast<int>(operands.size())});
    operands.push_back(read);
  }
  operands.insert(operands.end(), values.begin(), values.end());
  return emit_custom(graph_of(values[0]), std::move(rule), std::move(operands), values.size());
}

CustomGradient trace_gradient(const ir::Node& node,
                              const std::function<Tensors(const Tensors&, const Tensors&, const Tensors&)>& rule) {
  if (!rule) return {{.def = &stopped_gradient_op}};
  const Tensors inputs = (is_overridden(node) ? node.inputs().back()->producer() : node).inputs();
  ir::RegionBuilder builder(node.graph());
  Rule traced{builder.region()};
  Tensors grads;
  for (const Tensor output : node.outputs()) {
    const bool has_gradient = is_inexact(output.dtype());
    grads.push_back(has_gradient ? builder.region()->add_parameter({output->type()}) : Tensor());
    if (has_gradient) traced.sources.push_back({Source::Kind::grad, output->index()});
  }

  const Tensors gradients = rule(inputs, node.outputs(), grads);
  if (gradients.size() != inputs.size())
    fail("the node has {} inputs, but the rule gives {} gradients", inputs.size(), gradients.size());
  Tensors operands;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!gradients[i]) continue;
    if (!inputs[i] || !is_inexact(inputs[i].dtype()) || inputs[i]->type().is_list())
      fail(Error::Kind::dtype, "input {} is {}, and only a tensor of floats has a gradient", i, inputs[i]);
    check_fit(gradients[i]->type(), inputs[i]->type());
    builder.add_result(gradients[i]);
    operands.push_back(inputs[i]);
  }
  for (const Tensor used : builder.captured()) {
    if (&used->producer() == &node) {
      traced.sources.push_back({Source::Kind::output, used->index()});
    } else {
      traced.sources.push_back({Source::Kind::input, static_cast<int>(operands.size())});
      operands.push_back(used);
    }
  }
  return {{.def = &custom_gradient_op, .params = std::move(traced)}, std::move(operands)};
}

void install_gradient(ir::Node& node, CustomGradient gradient) {
  const Tensors values = is_overridden(node) ? values_of_override(node) : duplicate(node).outputs();
  while (!node.inputs().empty()) node.erase_input(node.inputs().size() - 1);
  node.clear_control_inputs();
  for (const Tensor operand : gradient.operands) node.add_input(operand);
  for (const Tensor value : values) node.add_input(value);
  gradient.operation.op = gradient.operation.def->name;
  static_cast<ir::Operation&>(node) = std::move(gradient.operation);
}

bool has_gradient_rule(const ir::Node& node) { return node.is(custom_gradient_op) || is_straight_through(node); }

bool stops_a_gradient(const ir::Node& node) {
  if (!node.is(ops::stop_gradient_op)) return false;
  const Tensor y = node.output();
  // A custom gradient holds its values behind one of its own.
  const auto is_overridden = [&](const ir::Node* user) {
    return user->is(custom_gradient_op) && std::ranges::count(values_of_override(*user), y) > 0;
  };
  return is_inexact(y.dtype()) && !y->known() && !y->type().is_list() &&
         !std::ranges::all_of(y->users(), is_overridden);
}

}  // namespace regraft
