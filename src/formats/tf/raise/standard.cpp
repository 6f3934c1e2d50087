#include "formats/tf/raise/standard.h"

namespace regraft::tf {

Tensor standard(std::string_view op, const Tensors& inputs, const Type& output, Attributes attrs) {
  attrs.emplace("T", inputs[0].dtype());
  return standard_node(graph_of(inputs[0]), op, inputs, std::move(attrs), {output})[0];
}

bool is_zeros(Tensor x) {
  if (const ir::Node* fill = raised_as(x, "Fill")) x = fill->input(1);
  return x->known() && x->known() == Array::zeros(x.dtype(), x->known().shape());
}

Tensor narrow(Tensor integers) { return narrow(graph_of(integers), integers); }
Tensor narrow(ir::Graph& graph, const ops::Operand& integers) { return ops::to_tensor(graph, integers, DType::int32); }

}  // namespace regraft::tf
