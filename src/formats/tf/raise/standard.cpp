#include "formats/tf/raise/standard.h"

namespace regraft::tf {

constinit const OpDef standard_op{.name = "standard", .kind = OpKind::structural};

Tensors standard_node(ir::Graph& graph, std::string op, const Tensors& inputs, Attributes attrs, const Types& outputs) {
  std::vector<Facts> facts;
  for (const Type& type : outputs) facts.push_back(facts_for(type));
  ir::Operation operation{.op = std::move(op), .def = &standard_op, .attrs = std::move(attrs)};
  return emit_typed(graph, std::move(operation), inputs, std::move(facts)).outputs();
}

Tensor standard(std::string op, const Tensors& inputs, const Type& output, Attributes attrs) {
  attrs.emplace("T", inputs[0].dtype());
  return standard_node(graph_of(inputs[0]), std::move(op), inputs, std::move(attrs), {output})[0];
}

const ir::Node* produced_by(Tensor x, std::string_view op) {
  const ir::Node* node = x->produced_by(standard_op);
  return node && node->op == op ? node : nullptr;
}

Tensor narrow(Tensor integers) { return narrow(graph_of(integers), integers); }
Tensor narrow(ir::Graph& graph, const ops::Operand& integers) { return ops::to_tensor(graph, integers, DType::int32); }

}  // namespace regraft::tf
