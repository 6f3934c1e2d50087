#include "formats/onnx/raise/node.h"

#include <algorithm>

#include "ops/shape.h"

namespace regraft::onnx {

using namespace ops;

constinit const OpDef standard_op{.name = "onnx", .kind = OpKind::structural};

Tensors standard_many(ir::Graph& graph, std::string_view op, Tensors inputs, const Types& types, Attributes attrs) {
  while (!inputs.empty() && !inputs.back()) inputs.pop_back();
  for (Tensor& input : inputs) {
    if (!input) input = standard_many(graph, kOmitted, {}, {Type{}})[0];
  }
  std::vector<Facts> outputs;
  for (const Type& type : types) outputs.push_back(facts_for(type));
  ir::Operation operation{std::string(op), &standard_op, Standard{std::string(op), std::move(attrs), types.size()}};
  return emit_typed(graph, std::move(operation), inputs, std::move(outputs)).outputs();
}

Tensor standard(std::string_view op, const Tensors& inputs, const Type& type, Attributes attrs) {
  return standard_many(graph_of(inputs.front()), op, inputs, {type}, std::move(attrs))[0];
}

const ir::Node* raised_as(Tensor tensor, std::string_view op) {
  const ir::Node* producer = tensor->produced_by(standard_op);
  return producer && producer->op == op ? producer : nullptr;
}

void CoreNode::need(int opset, std::string_view what) const {
  if (opset_ < opset) throw OpsetTooOld{opset, text("{}: opset {} cannot express {}", node_.describe(), opset_, what)};
}

Tensor CoreNode::with_axes(std::string_view op, const Axes& axes, int since, Attributes attrs) const {
  if (opset_ >= since) return as(op, {input(0), vector_of(graph(), axes)}, std::move(attrs));
  attrs["axes"] = axes;
  return as(op, {input(0)}, std::move(attrs));
}

Tensor vector_of(ir::Graph& graph, const Shape& numbers) { return constant(graph, Array(numbers)); }

std::optional<Shape> known_integers(Tensor x) {
  return x->known() ? std::optional(x->known().to_integers()) : std::nullopt;
}

bool is_nonnegative(Tensor x) {
  if (x->known()) return std::ranges::all_of(x->known().to_integers(), [](int64_t value) { return value >= 0; });
  const std::optional<Dims> elements = x->facts().symbolic_elements();
  return elements && std::ranges::all_of(*elements, &Dim::is_nonnegative);
}

Tensor from_start(Tensor positions, Tensor size) {
  return is_nonnegative(positions) ? positions : where(positions < 0, positions + size, positions);
}

Tensor zeros(const Sizes& shape, Tensor like) { return full(graph_of(like), shape, 0, like.dtype()); }

Tensor on_axis(Tensor x, int64_t axis, const Operand& value) {
  std::vector<Operand> entries(x.rank(), 0);
  entries[axis] = value;
  return to_vector(graph_of(x), Sizes(entries));
}

Tensor shape_with(Tensor x, int64_t axis, const Operand& sizes) {
  return to_vector(graph_of(x), {dims_between(x, 0, axis), sizes, dims_between(x, axis + 1, x.rank())});
}

}  // namespace regraft::onnx
