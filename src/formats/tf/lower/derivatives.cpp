#include "formats/tf/lower/derivatives.h"

#include "autodiff/custom_gradient.h"
#include "autodiff/reverse.h"
#include "ops/shape.h"

namespace regraft::tf {
namespace {

using namespace ops;

struct Forbidden {
  std::string reason;
  bool operator==(const Forbidden&) const = default;
  Attributes describe() const { return {{"reason", reason}}; }
};

constinit const OpDef forbid_gradient_op{
    .name = "forbid_gradient",
    .infer = [](const InferArgs& op) -> Types { return {op.input(0)}; },
    .vjp = [](const VjpArgs& op) -> Tensors { fail("{}", op.params<Forbidden>().reason); },
    .decompose = [](const OpArgs& op) -> Tensors { return {op.input(0)}; },
};

/// The node's gradient function as a region, which takes the outputs' gradients and then the inputs.
std::shared_ptr<const ir::Graph> lower_gradient(const TfNode& n) {
  const size_t count = n.source().output_count();
  ir::RegionBuilder builder(n.graph());
  ir::Graph& region = *builder.region();
  for (size_t i = 0; i < count; ++i) region.add_parameter(facts_for(n.inputs()[i]->type()));
  for (const Tensor input : n.inputs()) region.add_parameter(input->facts());
  Tensors arguments;
  for (const int64_t position : n.attr<Shape>(kGradientArguments))
    arguments.push_back(region.parameters().at(position));
  if (arguments.size() != n.source().region().parameters().size())
    unsupported("it reads a tensor from outside its function");
  for (const Tensor result : n.lowerer().inline_region(n.source().region(), arguments)) builder.add_result(result);
  return builder.region();
}

Tensors with_custom_gradient(const TfNode& n, const Tensors& values) {
  std::shared_ptr<const ir::Graph> region = lower_gradient(n);
  Tensors targets;
  for (const int64_t position : n.attr<Shape>(kGradientTargets)) targets.push_back(n.input(static_cast<int>(position)));
  if (targets.size() != region->results().size()) fail("it gives the wrong number of gradients");
  return with_gradient(values, std::move(region), targets, n.inputs());
}

}  // namespace

Tensors identity_n(const TfNode& n) {
  const size_t count = n.source().output_count();
  Tensors outputs;
  for (size_t i = 0; i < count; ++i) outputs.push_back(identity(n.input(static_cast<int>(i))));
  if (count == 0 || n.source().regions.empty() || !n.has(kGradientTargets)) return outputs;
  try {
    return with_custom_gradient(n, outputs);
  } catch (const Error& error) {
    // The forward pass does not need it.
    for (Tensor& output : outputs)
      output = forbid_gradient(output, text("its custom gradient cannot run: {}", error.what()));
    return outputs;
  }
}

Tensor forbid_gradient(Tensor x, const std::string& reason) {
  return emit_for_derivative(forbid_gradient_op, {x}, Forbidden{reason});
}

Tensor pull_back(Tensor x, Tensor grad, const std::function<Tensor(Tensor)>& function) {
  // A tensor of its own, in the region being built, which nothing but the function reads.
  x = identity(x);
  const Tensor y = function(x);
  if (!compatible({y.dtype(), grad.shape()}, y->type()))
    fail("expected a gradient of {}, got {}", y->type(), grad->type());
  Cotangents cotangents;
  cotangents.add(y, to_tensor(graph_of(x), grad, y.dtype()));
  backpropagate(cotangents, {y}, {x});
  return cotangents.get_or_zeros(x);
}

Tensor pull_back_linear(const Sizes& shape, Tensor grad, const std::function<Tensor(Tensor)>& function) {
  return pull_back(full(graph_of(grad), shape, 0, grad.dtype()), grad, function);
}

}  // namespace regraft::tf
