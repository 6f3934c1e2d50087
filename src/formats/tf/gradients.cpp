#include "formats/tf/gradients.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "formats/tf/lower/derivatives.h"
#include "formats/tf/nodes.h"
#include "ir/order.h"
#include "ops/builder.h"

namespace regraft::tf {
namespace {

const proto::SavedConcreteFunction* find_saved(const proto::SavedObjectGraph& objects, const std::string& function) {
  const auto entry = objects.concrete_functions().find(function);
  return entry == objects.concrete_functions().end() ? nullptr : &entry->second;
}

/// A tensor by the name that it had while it was traced. An argument has since lost its capitals and punctuation.
Tensor find_traced(const ir::Graph& function, std::string name) {
  if (const Tensor found = function.find_tensor(name)) return found;
  name.resize(std::min(name.rfind(':'), name.size()));
  for (char& letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    letter = std::isalnum(byte) != 0 ? static_cast<char>(std::tolower(byte)) : '_';
  }
  const auto found = std::ranges::find(function.parameters(), name, &Tensor::name);
  return found == function.parameters().end() ? Tensor() : *found;
}

/// Which of a function's arguments, counting the last as 1, is an object such as a variable; 0 if none is.
/// Only the outermost functions say so themselves, and they pass it on to those that they use.
int64_t argument_for(const proto::MetaGraphDef& file, int id, const std::string& name, std::set<std::string>& visited) {
  if (const proto::SavedConcreteFunction* saved = find_saved(file.object_graph_def(), name)) {
    return saved->bound_inputs().end() - std::ranges::find(saved->bound_inputs(), id);
  }
  if (!visited.insert(name).second) return 0;
  const auto uses_it = [&](const auto& attribute) { return attribute.second.func().name() == name; };
  for (const proto::FunctionDef& caller : file.graph_def().library().function()) {
    for (const proto::NodeDef& node : caller.node_def()) {
      if (std::none_of(node.attr().begin(), node.attr().end(), uses_it)) continue;
      const auto& arguments = caller.signature().input_arg();
      const int64_t outer = argument_for(file, id, caller.signature().name(), visited);
      if (outer == 0 || outer > arguments.size()) continue;
      const auto end =
          std::ranges::find_if(node.input(), [](const std::string& input) { return input.starts_with('^'); });
      return end - std::find(node.input().begin(), end, arguments.end()[-outer].name());
    }
  }
  return 0;
}

/// What stands for an object in a function. Null if nothing does.
Tensor find_object(const proto::MetaGraphDef& file, int id, const std::string& name, const ir::Graph& function) {
  const auto [tensor, from_end] = find_capture(file, id, name);
  if (!tensor.empty()) return find_traced(function, tensor);
  return from_end > 0 && from_end <= std::ssize(function.parameters()) ? function.parameters().end()[-from_end]
                                                                       : Tensor();
}

/// The function is given a gradient for each of the node's outputs, then what it captured. It may return None for some.
void attach_traced(const proto::MetaGraphDef& file, const proto::SavedConcreteFunction& gradient,
                   const std::string& name, ir::Node& node) {
  const auto count = std::ssize(node.inputs());
  Shape arguments = ops::axis_range(0, count);
  for (const int id : gradient.bound_inputs()) {
    const Tensor captured = find_object(file, id, name, node.graph());
    // Leaving it out makes asking for the gradient an error.
    if (!captured || std::ranges::count(ir::ancestors({&captured->producer()}), &node) > 0) break;
    arguments.push_back(count + std::ssize(node.inputs()));
    node.add_input(captured);
  }
  Shape targets;
  const auto& results = gradient.output_signature().list_value().values();
  for (int i = 0; i < results.size(); ++i) {
    if (!results[i].has_none_value()) targets.push_back(i);
  }
  node.attrs[kGradientArguments] = arguments;
  node.attrs[kGradientTargets] = targets;
}

/// The function is given the arguments of the other one, then the gradients of its results.
ir::Node& wrap_results(ir::Graph& function, const std::shared_ptr<const Dialect>& dialect) {
  const auto results = std::ssize(function.results());
  Tensors inputs = function.results();
  inputs.insert(inputs.end(), function.parameters().begin(), function.parameters().end());
  ir::Node& node = function.add({.op = "IdentityN", .dialect = dialect}, inputs, results);
  function.name_after(node, "grad_func");
  for (int64_t i = 0; i < results; ++i) function.exit().set_input(i, node.output(i));

  Shape arguments = ops::axis_range(2 * results, results + std::ssize(inputs));
  for (int64_t i = 0; i < results; ++i) arguments.push_back(i);
  node.attrs[kGradientArguments] = arguments;
  node.attrs[kGradientTargets] = ops::axis_range(results, std::ssize(inputs));
  return node;
}

}  // namespace

std::pair<std::string, const proto::SavedConcreteFunction*> find_registered_gradient(const proto::MetaGraphDef& file,
                                                                                     const std::string& op_type) {
  const auto& all = file.graph_def().library().registered_gradients();
  const auto entry = std::ranges::find(all, op_type, &proto::RegisteredGradient::registered_op_type);
  if (entry == all.end()) return {};
  return {entry->gradient_func(), find_saved(file.object_graph_def(), entry->gradient_func())};
}

Capture find_capture(const proto::MetaGraphDef& file, int id, const std::string& function) {
  const auto& objects = file.object_graph_def().nodes();
  if (id >= 0 && id < objects.size() && objects[id].has_captured_tensor()) {
    const proto::CapturedTensor& captured = objects[id].captured_tensor();
    return {captured.concrete_function() == function ? captured.name() : ""};
  }
  std::set<std::string> visited;
  return {.from_end = argument_for(file, id, function, visited)};
}

void attach_custom_gradients(const proto::MetaGraphDef& file, const std::shared_ptr<const Dialect>& dialect,
                             const std::string& name, ir::Graph& function, const FunctionImporter& import_function) {
  const proto::FunctionDefLibrary& library = file.graph_def().library();
  for (ir::Node* node : function.nodes()) {
    if (!is_op(*node, "IdentityN")) continue;
    const auto [rule, saved] = find_registered_gradient(file, attribute_or(*node, "_gradient_op_type", std::string()));
    std::shared_ptr<ir::Graph> gradient = saved ? import_function(rule) : nullptr;
    if (!gradient) continue;
    attach_traced(file, *saved, name, *node);
    node->regions.push_back({"gradient", std::move(gradient)});
  }

  const auto entry = std::ranges::find(library.gradient(), name, &proto::GradientDef::function_name);
  if (entry == library.gradient().end()) return;
  if (std::shared_ptr<ir::Graph> gradient = import_function(entry->gradient_func())) {
    wrap_results(function, dialect).regions.push_back({"gradient", std::move(gradient)});
  }
}

}  // namespace regraft::tf
