// The index of all lowerings, and those of control flow and variables.
#include "formats/tflite/lower/table.h"

#include "formats/tflite/codes.h"
#include "ir/graph.h"
#include "ops/control_flow.h"
#include "ops/operands.h"
#include "ops/state.h"
#include "ops/surrogate.h"

namespace regraft::tflite {
namespace {

using namespace ops;

Tensors call_subgraph(const TfliteNode& n, std::string_view name, const Tensors& arguments, size_t results) {
  Tensors values = n.lowerer().inline_region(n.subgraph(name), arguments);
  if (values.size() != results) fail("its subgraph {} has {} outputs, not {}", quote(name), values.size(), results);
  return values;
}

Tensor as_condition(Tensor x) { return to_scalar(as(x, DType::boolean)); }

/// The values that never change are used directly, and so stay known.
Tensors while_loop(const TfliteNode& n) {
  const size_t count = n.inputs().size() - n.source().captures;
  std::vector<size_t> carried;
  for (size_t i = 0; i < count; ++i) {
    if (!is_loop_invariant(n.source(), i)) carried.push_back(i);
  }
  const auto with_invariants = [&](const Tensors& variables) {
    Tensors values = n.inputs();
    for (size_t k = 0; k < carried.size(); ++k) values[carried[k]] = variables[k];
    return values;
  };
  const auto test = [&](const Tensors& values) {
    Tensors variables;
    for (const size_t i : carried) variables.push_back(values[i]);
    return Iteration{as_condition(call_subgraph(n, "cond", with_invariants(variables), 1)[0]), variables};
  };
  const Iteration first = test(n.inputs());
  const auto step = [&](Tensor, const Tensors& variables) {
    return test(call_subgraph(n, "body", with_invariants(variables), count));
  };
  return with_invariants(loop(first.go_on, first.variables, step).variables);
}

Tensors if_else(const TfliteNode& n) {
  const Tensors arguments(n.inputs().begin() + 1, n.inputs().end());
  const auto branch = [&](const char* name) {
    return [&, name] { return call_subgraph(n, name, arguments, n.output_count()); };
  };
  return cond(as_condition(n.input(0)), branch("then"), branch("else"));
}

Tensors composite(const TfliteNode& n) { return call_subgraph(n, "decomposition", n.inputs(), n.output_count()); }

Tensors assign_variable(const TfliteNode& n) {
  return assign_op.expand(n.source(), {n.input(0), n.input(1)}, n.lowerer());
}

constexpr Lowering kFlow[] = {
    {"WHILE", while_loop},
    {"IF", if_else, Operands::from(1)},
    {"STABLEHLO_COMPOSITE", composite},
    {"READ_VARIABLE Output", unary<identity>},
    {"ASSIGN_VARIABLE", assign_variable, kNoInputs},
};

}  // namespace

Tensor TfliteNode::input(size_t position) const {
  if (!optional_input(position)) fail("input {} is missing", position);
  return inputs_[position];
}

const Tensors& TfliteNode::inputs() const {
  for (size_t i = 0; i < std::max<size_t>(inputs_.size(), 1); ++i) input(i);
  return inputs_;
}

DType TfliteNode::dtype() const {
  const std::vector<DType>& dtypes = record_of(source_)->dtypes;
  if (dtypes.empty() || dtypes[0] == DType::unknown || dtypes[0] == DType::string)
    fail("expected an output of numbers");
  return dtypes[0];
}

const Lowering* find_lowering(const ir::Node& node) {
  static const LoweringIndex<Lowering> index{array_lowerings(), layer_lowerings(), math_lowerings(),
                                             recurrent_lowerings(), kFlow};
  // A custom op may have any name.
  const bool is_disguised = record_of(node)->is_custom && (find_builtin(node.op) || node.op == kOutputOp);
  return is_disguised ? nullptr : index.find(node.op);
}

std::function<Tensor(Tensor)> fused_activation(const TfliteNode& n, bool is_recurrent) {
  const auto name = n.attr<std::string>(kFusedActivation);
  if (name == "NONE") return identity;
  if (name == "RELU") return relu;
  if (name == "RELU6") return relu6;
  if (name == "RELU_N1_TO_1") return [](Tensor x) { return clip(x, -1, 1); };
  if (name == "TANH" && is_recurrent) return [](Tensor x) { return tanh(x); };
  unsupported("the fused activation {} is not supported", quote(name));
}

bool is_loop_invariant(const ir::Node& loop, size_t input) {
  const ir::Graph& body = loop.region(1);
  return input + loop.captures >= loop.inputs().size() ||
         (input < body.results().size() && body.results()[input] == body.parameters()[input]);
}

}  // namespace regraft::tflite
