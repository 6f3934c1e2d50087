#include "formats/onnx/training.h"

#include <algorithm>
#include <unordered_set>

#include "autodiff/gradient.h"
#include "formats/onnx/dialect.h"
#include "formats/onnx/pytorch.h"
#include "formats/onnx/schema.pb.h"
#include "ir/copy.h"
#include "ir/order.h"
#include "ir/queries.h"
#include "ops/state.h"
#include "ops/training.h"

namespace regraft::onnx {
namespace {

Tensor named(const ir::Graph& graph, const std::string& name) {
  const Tensor tensor = graph.find_tensor(name);
  if (!tensor) fail("it names {}, which is not an input, an initializer or an output", quote(name));
  return tensor;
}

Tensors named_in(const ir::Node& node, std::string_view attribute) {
  const auto found = node.attrs.find(attribute);
  if (found == node.attrs.end()) return {};
  if (const auto* name = std::get_if<std::string>(&found->second)) return {named(node.graph(), *name)};
  const auto* names = std::get_if<std::vector<std::string>>(&found->second);
  if (!names) fail("the attribute {} has the wrong type", quote(attribute));
  Tensors tensors;
  for (const std::string& name : *names) tensors.push_back(named(node.graph(), name));
  return tensors;
}

/// A copy of what leads from the keys of `mapping` to `y`, which reads their entries instead.
Tensor recomputed(Tensor y, ir::TensorMap mapping) {
  std::unordered_set<Tensor> cut;
  for (const auto& [from, to] : mapping) cut.insert(from);
  if (cut.contains(y)) return mapping.at(y);
  ir::Nodes nodes = ir::ancestors({&y->producer()}, cut);
  std::erase_if(nodes, [&](const ir::Node* node) {
    if (node->role != ir::Role::computed) mapping.emplace(node->output(), node->output());
    return node->role != ir::Role::computed;
  });
  const ir::Nodes copies = ir::copy_nodes(nodes, y->graph(), mapping);
  for (size_t i = 0; i < nodes.size(); ++i) y->graph().name_after(*copies[i], nodes[i]->name());
  return mapping.at(y);
}

/// The attributes give a function, from the xs and the zs to y. The inputs give the point to differentiate it at.
Tensors gradients_for(const ir::Node& node) {
  Tensors xs = named_in(node, "xs");
  Tensors arguments = xs;
  std::ranges::copy(named_in(node, "zs"), std::back_inserter(arguments));
  Tensors ys = named_in(node, "y");
  if (ys.size() != 1 || xs.empty()) fail("expected the attributes 'xs' and 'y'");
  if (arguments.size() != node.inputs().size() || std::ranges::count(node.inputs(), Tensor()) > 0)
    fail("expected an input for each of the {} xs and zs", arguments.size());
  if (node.output_count() > xs.size()) fail("it has {} outputs for {} xs", node.output_count(), xs.size());
  if (std::ranges::count(ir::ancestors({&ys[0]->producer()}), &node) > 0) fail("its y is computed from its outputs");

  // One argument may be computed from another, and must then not pass its gradient on.
  const auto is_leaf = [](Tensor x) { return x->producer().role != ir::Role::computed; };
  if (arguments != node.inputs() || !std::ranges::all_of(arguments, is_leaf)) {
    ir::TensorMap mapping;
    for (size_t i = 0; i < arguments.size(); ++i) mapping[arguments[i]] = ops::identity(node.input(i));
    for (Tensor& x : xs) x = mapping.at(x);
    ys[0] = recomputed(ys[0], mapping);
  }
  Tensors gradients = add_gradient({ys, xs, Tensors(1)});
  for (size_t i = 0; i < xs.size(); ++i) {
    if (gradients[i]) continue;
    gradients[i] = ops::defer(node.graph(), "zeros_like", {xs[i]}, xs[i]->declared,
                              [](ir::Graph&, const Tensors& in) { return ops::zeros_like(in[0]); });
  }
  return gradients;
}

void resolve_gradient(ir::Node& node) {
  ir::Graph& graph = node.graph();
  Tensors gradients = gradients_for(node);
  graph.remove(node);
  for (size_t i = 0; i < node.output_count(); ++i) {
    // An x may be named twice.
    const Tensor gradient = ops::identity(gradients[i]);
    const Tensor old = node.output(i);
    ir::replace_uses(old, gradient);
    for (auto& [name, output] : graph.outputs) output = output == old ? gradient : output;
    if (gradient->name() != old->name()) graph.set_name(gradient, old->name());
    gradient->declared = old->declared;
  }
}

void add_step(ir::Graph& graph, const proto::TrainingInfoProto& info) {
  ir::Nodes assignments;
  std::unordered_set<std::string> updated;
  std::unordered_set<std::string> bound;
  for (const proto::StringStringEntryProto& binding : info.update_binding()) {
    ir::Node& variable = named(graph, binding.key())->producer();
    if (!variable.cell) fail("it updates {}, which is not an initializer", quote(binding.key()));
    if (!updated.insert(binding.key()).second) fail("it updates {} twice", quote(binding.key()));
    if (variable.role == ir::Role::constant) variable.role = ir::Role::state;
    assignments.push_back(&ops::emit_assign(variable.output(), named(graph, binding.value())));
    bound.insert(binding.value());
  }
  Tensors reported;
  for (const proto::ValueInfoProto& output : info.algorithm().output()) {
    if (!bound.contains(output.name())) reported.push_back(named(graph, output.name()));
  }
  ops::declare_own_step(graph, reported, assignments);
}

bool is_true_constant(Tensor flag) {
  return flag && flag->producer().role == ir::Role::constant && flag->producer().cell->read().to_integers() == Shape{1};
}

}  // namespace

void resolve_gradients(ir::Graph& graph) {
  for (ir::Node* node : graph.nodes()) {
    const Record* record = node->op == "Gradient" ? record_of(*node) : nullptr;
    if (!record || record->is_call || record->domain != "ai.onnx.preview.training") continue;
    try {
      resolve_gradient(*node);
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::unsupported) throw error.within(text("node {} (Gradient)", quote(node->name())));
      // The rest of the model may still run.
      Record blocked = *record;
      blocked.obstacle = error.what();
      node->extra = std::make_shared<const Record>(std::move(blocked));
    }
  }
}

void read_training_info(const proto::ModelProto& model, ir::Graph& graph,
                        const std::function<void(const proto::GraphProto&)>& read_nodes) {
  if (model.training_info_size() > 1) {
    const Tensor refusal =
        ops::defer(graph, "training_info", {}, {DType::float32}, [](ir::Graph&, const Tensors&) -> Tensor {
          unsupported("the model trains in several stages, and only one is supported; make a step with an optimizer");
        });
    return ops::declare_own_step(graph, {refusal}, {});
  }
  if (model.training_info().empty() || !model.training_info(0).has_algorithm()) return;
  try {
    read_nodes(model.training_info(0).algorithm());
    add_step(graph, model.training_info(0));
  } catch (const Error& error) {
    throw error.within("training_info");
  }
}

std::vector<std::string> training_notes(const ir::Nodes& nodes) {
  const auto exported = std::ranges::find_if(nodes, [](const ir::Node* node) { return is_from_pytorch(*node); });
  const auto is_for_training = [](const ir::Node* node) {
    return is_standard(*node, "Dropout") || (is_standard(*node, "BatchNormalization") && node->output_count() > 1);
  };
  if (exported == nodes.end() || std::ranges::any_of(nodes, is_for_training)) return {};
  return {
      text("{} has no dropout: PyTorch leaves any out of an export for inference, and folds a batch normalisation "
           "into the convolution before it",
           (*exported)->dialect->file())};
}

bool release_training_mode(ir::Node& node) {
  if (is_standard(node, "Dropout") && node.inputs().size() == 3 && is_true_constant(node.input(2))) {
    node.erase_input(2);
    return true;
  }
  if (!is_standard(node, "BatchNormalization")) return false;
  for (size_t i = 1; i < node.output_count(); ++i) {
    if (ir::is_used(node.output(i))) return false;
  }
  return node.attrs.erase("training_mode") > 0;
}

}  // namespace regraft::onnx
