// Ops that users supply.
#include "regraft/custom.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "api/engine.h"
#include "api/function.h"
#include "autodiff/custom_gradient.h"
#include "autodiff/user_kernel.h"
#include "ir/copy.h"
#include "ir/lookup.h"
#include "ir/registry.h"
#include "ops/builder.h"
#include "passes/lower.h"

namespace regraft {
namespace {

/// Turns the usual exceptions into Errors, which gain the node's name on their way out.
template <class Call>
auto call_user_code(const std::string& what, const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    throw error.within(what);
  } catch (const std::runtime_error& error) {
    fail("{}: {}", what, error.what());
  } catch (const std::logic_error& error) {
    fail("{}: {}", what, error.what());
  }
}

/// A float is never shown as a constant: code that read its value would lose its gradient.
Tensor stand_in(Graph& graph, Tensor input, size_t position) {
  const Type& type = input->type();
  if (type.is_list()) unsupported("a registered op cannot take a {}", type);
  if (input->known() && !is_inexact(type.dtype)) return constant(*graph.operator->(), input->known());
  return graph.input(text("input_{}", position), type.shape, type.dtype);
}

void check_outputs(const ir::Node& node, const Graph& graph, const Tensors& outputs) {
  if (outputs.size() < node.output_count())
    fail("it gives {} tensors, but the node has {} outputs", outputs.size(), node.output_count());
  for (size_t i = 0; i < outputs.size(); ++i) {
    ir::check_member(*graph.operator->(), outputs[i]);
    const DType declared = i < node.output_count() ? node.output(i)->declared.dtype : DType::unknown;
    if (declared != DType::unknown && outputs[i].dtype() != DType::unknown && outputs[i].dtype() != declared)
      fail(Error::Kind::dtype, "output {} is {}, but the file declares {}", i, outputs[i].dtype(), declared);
  }
}

/// Lives while this thread lowers a registered op. One that grafts a model with the same op would never finish.
class InProgress {
 public:
  explicit InProgress(const OpLowering& lowering) {
    if (std::ranges::count(stack(), &lowering) > 0) fail("its registered lowering is built from this very op");
    stack().push_back(&lowering);
  }
  InProgress(const InProgress&) = delete;
  InProgress& operator=(const InProgress&) = delete;
  ~InProgress() { stack().pop_back(); }

 private:
  static std::vector<const OpLowering*>& stack() {
    thread_local std::vector<const OpLowering*> lowerings;
    return lowerings;
  }
};

/// The user's function sees an ordinary graph, never the compiler's. What it builds there is then inlined.
Tensors lower_registered(const OpLowering& lowering, const ir::Node& node, Tensors inputs, Lowerer& lowerer) {
  const InProgress guard(lowering);
  Graph graph;
  Tensors parameters;
  for (const Tensor input : inputs) parameters.push_back(input ? stand_in(graph, input, parameters.size()) : input);
  Attributes attrs = node.attrs;
  // Tools keep their notes in these.
  std::erase_if(attrs, [](const auto& attr) { return attr.first.starts_with('_'); });
  const Tensors outputs = call_user_code("its registered lowering", [&] {
    Tensors built = lowering(graph, parameters, attrs);
    check_outputs(node, graph, built);
    return built;
  });

  std::erase(parameters, Tensor());
  std::erase(inputs, Tensor());
  const std::shared_ptr<ir::Graph> body = ir::snapshot(*graph.operator->(), parameters, outputs, {});
  restructure(*body);
  // Errors and saved files are to use the names of the model, not those of the small graph.
  const auto origin = std::make_shared<const std::string>(node.describe());
  for (ir::Node* part : body->nodes()) {
    part->origin = origin;
    for (const Tensor value : part->outputs()) value->source = {};
  }
  return lowerer.inline_region(*body, inputs);
}

void register_op(const RegisteredOp& key, OpLowering lowering) {
  if (key.op.empty()) fail("the name of an op cannot be empty");
  std::shared_ptr<const RegisteredLowering> entry;
  if (lowering) entry = std::make_shared<RegisteredLowering>(std::bind_front(lower_registered, std::move(lowering)));
  set_registered(key, std::move(entry));
  invalidate_all_graphs();
}

UserKernel checked_kernel(const std::string& name, KernelFunction function) {
  auto run = [what = "the kernel " + quote(name), function = std::move(function)](const std::vector<Array>& arguments,
                                                                                  const Types& types) {
    return call_user_code(what, [&] {
      std::vector<Array> results = function(arguments);
      if (results.size() != types.size()) fail("it gives {} arrays, but has {} outputs", results.size(), types.size());
      for (size_t i = 0; i < types.size(); ++i) results[i] = conform(results[i], types[i], text("result {}", i));
      return results;
    });
  };
  return {name, std::make_shared<decltype(UserKernel::run)::element_type>(std::move(run))};
}

}  // namespace

void register_onnx_op(const std::string& domain, const std::string& op, OpLowering lowering) {
  register_op({"onnx", domain == "ai.onnx" ? "" : domain, op}, std::move(lowering));
}

void register_tf_op(const std::string& op, OpLowering lowering) { register_op({"tf", "", op}, std::move(lowering)); }

Tensors ops::kernel(const std::string& name, KernelFunction function, const Tensors& inputs, const Tensors& like,
                    const GradientRule& gradient) {
  if (!function || like.empty()) fail("the kernel {} needs a function, and at least one output", quote(name));
  for (const Tensors* tensors : {&inputs, &like}) {
    for (const Tensor tensor : *tensors) {
      check_operand(tensor);
      if (tensor->type().is_list() || size_of(tensor.dtype()) == 0)
        unsupported("the kernel {} cannot take or give a {}", quote(name), tensor->type());
    }
  }
  UserKernel params = checked_kernel(name, std::move(function));
  std::vector<Operand> sizes;
  std::vector<Facts> outputs;
  for (const Tensor model : like) {
    const Tensor shape = shape_of(model);
    sizes.insert(sizes.end(), {shape_of(shape), shape});
    outputs.push_back({model->type()});
    params.dtypes.push_back(model.dtype());
  }
  Tensors operands{concatenate(sizes)};
  operands.insert(operands.end(), inputs.begin(), inputs.end());
  ir::Node& node =
      emit_typed(graph_of(like[0]), {.def = &user_kernel_op, .params = std::move(params)}, operands, outputs);
  if (!gradient) return node.outputs();

  const auto without_sizes = [&](const Tensors& all, const Tensors& results, const Tensors& grads) {
    Tensors gradients = gradient({all.begin() + 1, all.end()}, results, grads);
    if (gradients.size() != inputs.size())
      fail("it gives {} gradients, but the kernel has {} inputs", gradients.size(), inputs.size());
    gradients.insert(gradients.begin(), Tensor());
    return gradients;
  };
  install_gradient(node, call_user_code("the gradient of the kernel " + quote(name),
                                        [&] { return trace_gradient(node, without_sizes); }));
  return node.outputs();
}

}  // namespace regraft
