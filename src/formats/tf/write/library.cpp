#include "formats/tf/write/library.h"

#include "formats/tf/gradients.h"
#include "formats/tf/model_file.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

proto::OpDef::ArgDef& new_argument(proto::FunctionDef& function, proto::DataType dtype, proto::TensorShapeProto shape) {
  proto::OpDef::ArgDef& argument = *function.mutable_signature()->add_input_arg();
  argument.set_name(text("argument_{}", function.signature().input_arg_size() - 1));
  argument.set_type(dtype);
  *(*function.mutable_attr())["_input_shapes"].mutable_list()->add_shape() = std::move(shape);
  return argument;
}

}  // namespace

proto::FunctionDef& Library::add(const std::string& wanted) {
  proto::FunctionDef& function = *graph_.mutable_library()->add_function();
  function.mutable_signature()->set_name(names_.claim_like(wanted));
  return function;
}

void Library::adopt_functions(proto::NodeDef& node, const proto::MetaGraphDef& source) {
  node.set_op(adopt(node.op(), source));
  for (const std::string& key : sorted_keys(node.attr())) {
    proto::AttrValue& value = attribute(node, key);
    if (value.has_func()) value.mutable_func()->set_name(adopt(value.func().name(), source));
    for (int i = 0; i < value.list().func_size(); ++i) {
      value.mutable_list()->mutable_func(i)->set_name(adopt(value.list().func(i).name(), source));
    }
  }
}

std::string Library::adopt(const std::string& name, const proto::MetaGraphDef& source) {
  auto& by_name = sources_[&source];
  if (by_name.empty()) {
    for (const proto::FunctionDef& function : source.graph_def().library().function())
      by_name[function.signature().name()] = &function;
  }
  const auto found = by_name.find(name);
  if (found == by_name.end()) return name;
  const proto::FunctionDef* original = found->second;
  if (adopted_.contains(original)) return adopted_.at(original);

  proto::FunctionDef& copy = add(name);
  std::string new_name = adopted_[original] = copy.signature().name();
  copy = *original;
  copy.mutable_signature()->set_name(new_name);
  for (proto::NodeDef& node : *copy.mutable_node_def()) {
    adopt_functions(node, source);
    if (has_objects_ && node.op() == "IdentityN" && node.attr().contains("_gradient_op_type"))
      adopt_gradient(node, name, source);
  }
  for (const proto::GradientDef& pair : source.graph_def().library().gradient()) {
    if (pair.function_name() != name) continue;
    proto::GradientDef& gradient = *graph_.mutable_library()->add_gradient();
    gradient.set_function_name(new_name);
    gradient.set_gradient_func(adopt(pair.gradient_func(), source));
  }
  return new_name;
}

void Library::adopt_gradient(proto::NodeDef& node, const std::string& function, const proto::MetaGraphDef& source) {
  const auto [name, saved] = find_registered_gradient(source, node.attr().at("_gradient_op_type").s());
  if (!saved) return;
  RegisteredGradient gradient{{}, *saved};
  gradient.saved.clear_bound_inputs();
  for (const int id : saved->bound_inputs()) {
    const auto& arguments = sources_.at(&source).at(function)->signature().input_arg();
    const Capture capture = find_capture(source, id, function);
    const bool is_argument = capture.from_end > 0 && capture.from_end <= arguments.size();
    // Then nothing could use it in the source either.
    if (!is_argument && capture.tensor.empty()) return;
    gradient.captures.emplace_back(adopt(function, source),
                                   is_argument ? arguments.end()[-capture.from_end].name() + ":0" : capture.tensor);
  }
  gradient.function = adopt(name, source);
  attribute(node, "_gradient_op_type").set_s(add_gradient(std::move(gradient)));
}

std::string Library::add_gradient(RegisteredGradient gradient) {
  proto::RegisteredGradient& entry = *graph_.mutable_library()->add_registered_gradients();
  entry.set_gradient_func(gradient.function);
  entry.set_registered_op_type("CustomGradient-" + gradient.function);
  gradients_.push_back(std::move(gradient));
  return entry.registered_op_type();
}

void describe(proto::StructuredValue& value, const std::string& name, const Type& type) {
  proto::TensorSpecProto& spec = *value.mutable_tensor_spec_value();
  spec.set_name(name);
  spec.set_dtype(encode_dtype(type));
  *spec.mutable_shape() = encode_shape(type);
}

std::string add_argument(proto::FunctionDef& function, const Type& type) {
  return new_argument(function, encode_dtype(type), encode_shape(type)).name();
}

std::string add_resource_argument(proto::FunctionDef& function, const Type& contents) {
  proto::OpDef::ArgDef& argument = new_argument(function, proto::DT_RESOURCE, {});
  auto& handle = *argument.add_handle_data();
  handle.set_dtype(encode_dtype(contents));
  *handle.mutable_shape() = encode_shape(contents);
  return argument.name();
}

void add_result(proto::FunctionDef& function, NodeList& nodes, const std::string& value, proto::DataType dtype) {
  proto::OpDef::ArgDef& result = *function.mutable_signature()->add_output_arg();
  result.set_name(text("result_{}", function.signature().output_arg_size() - 1));
  result.set_type(dtype);
  // TensorFlow's derivatives expect each result to be a tensor of its own.
  (*function.mutable_ret())[result.name()] = nodes.identity("Identity", value, dtype);
  // An inlined function keeps only the effects that something waits for.
  for (const std::string& key : sorted_keys(function.control_ret()))
    nodes.last().add_input("^" + function.control_ret().at(key));
}

}  // namespace regraft::tf
