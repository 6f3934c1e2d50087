// Loops and branches are written as TensorFlow 2's, which `tf.gradients` differentiates without any other record.
#include <algorithm>

#include "formats/tf/write/graph_writer.h"
#include "ir/order.h"
#include "ops/control_flow.h"

namespace regraft::tf {
namespace {

Types types_of(const Tensors& tensors) {
  Types types;
  for (const Tensor tensor : tensors) types.push_back(tensor->type());
  return types;
}

Names add_arguments(proto::FunctionDef& function, const Types& types) {
  Names names;
  for (const Type& type : types) names.push_back(add_argument(function, type));
  return names;
}

void set_dtypes(proto::NodeDef& node, const std::string& name, const Types& types) {
  proto::AttrValue::ListValue& list = *attribute(node, name).mutable_list();
  for (const Type& type : types) list.add_type(encode_dtype(type));
}

void describe_outputs(proto::NodeDef& node, const std::string& dtypes, const Types& types) {
  set_dtypes(node, dtypes, types);
  proto::AttrValue::ListValue& shapes = *attribute(node, "output_shapes").mutable_list();
  for (const Type& type : types) *shapes.add_shape() = encode_shape(type);
  attribute(node, "_lower_using_switch_merge").set_b(true);
}

void set_function(proto::NodeDef& node, const std::string& name, const proto::FunctionDef& function) {
  attribute(node, name).mutable_func()->set_name(function.signature().name());
}

}  // namespace

Names GraphWriter::write_region(const ir::Graph& region, const Names& arguments, proto::FunctionDef& function,
                                NodeList& nodes) {
  GraphWriter inner(nodes, library_, Storage::constants, function.signature().name());
  for (size_t i = 0; i < arguments.size(); ++i) inner.bind(region.parameters()[i], arguments[i]);
  inner.write(ir::live_nodes(region));
  function.mutable_signature()->set_is_stateful(true);
  for (const ir::Node* effect : region.exit().control_inputs()) {
    const std::string key = text("effect_{}", function.control_ret_size());
    function.mutable_signature()->add_control_output(key);
    (*function.mutable_control_ret())[key] = *inner.name_of(*effect);
  }
  Names results;
  for (const Tensor result : region.results()) results.push_back(inner.value_of(result));
  return results;
}

/// TensorFlow's derivative expects a counter and a limit first. Then come the condition, the variables and the
/// captures.
void GraphWriter::write_while(const ir::Node& node) {
  constexpr size_t kCondition = 2;
  const std::string& name = names_.at(&node);
  Names inputs{nodes_.constant(name + "/counter", encode(Array::scalar<int64_t>(0))),
               nodes_.constant(name + "/maximum_iterations", encode(Array::scalar<int32_t>(-1)))};
  for (const Tensor input : node.inputs()) inputs.push_back(value_of(input));
  Types types = types_of(node.region().parameters());
  types.insert(types.begin() + 1, {Type::of(DType::int32, {}), Type::of(DType::boolean, {})});

  proto::FunctionDef& head = library_.add("while_cond");
  const std::string go_on = add_arguments(head, types)[kCondition];
  NodeList head_nodes(head);
  add_result(head, head_nodes, go_on, proto::DT_BOOL);

  proto::FunctionDef& body = library_.add("while_body");
  Names next = add_arguments(body, types);
  Names arguments = next;
  arguments.erase(arguments.begin() + 1, arguments.begin() + kCondition + 1);
  NodeList nodes(body);
  std::ranges::copy(write_region(node.region(), arguments, body, nodes), next.begin() + kCondition);
  const std::string one = nodes.constant("counter/one", encode(Array::scalar<int64_t>(1)));
  next[0] = nodes.emit("counter/next", "AddV2", {next[0], one}, {{"T", DType::int64}});
  for (size_t i = 0; i < next.size(); ++i) add_result(body, nodes, next[i], encode_dtype(types[i]));

  proto::NodeDef& definition = add(node, inputs, {{"parallel_iterations", int64_t{10}}});
  describe_outputs(definition, "T", types);
  set_function(definition, "cond", head);
  set_function(definition, "body", body);
}

void GraphWriter::write_if(const ir::Node& node) {
  Names inputs;
  for (const Tensor input : node.inputs()) {
    // TensorFlow's derivative finds a branch's argument by the tensor that it is given, so none may be given twice.
    const std::string value = value_of(input);
    const bool repeats = std::ranges::count(inputs, value) > 0;
    inputs.push_back(repeats ? nodes_.identity("copy", value, encode_dtype(input->type())) : value);
  }
  proto::NodeDef& definition = add(node, inputs, {{"Tcond", DType::boolean}});
  const Types captures = types_of({node.inputs().begin() + 1, node.inputs().end()});
  const Types outputs = types_of(node.outputs());
  set_dtypes(definition, "Tin", captures);
  describe_outputs(definition, "Tout", outputs);
  for (const ir::Region& region : node.regions) {
    proto::FunctionDef& branch = library_.add(region.name + "_branch");
    const Names arguments = add_arguments(branch, captures);
    NodeList nodes(branch);
    const Names results = write_region(*region.graph, arguments, branch, nodes);
    for (size_t i = 0; i < results.size(); ++i) add_result(branch, nodes, results[i], encode_dtype(outputs[i]));
    set_function(definition, region.name + "_branch", branch);
  }
}

/// An Assert that never holds, and empty values of the right types that wait for it.
void GraphWriter::write_failure(const ir::Node& node) {
  const std::string& name = names_.at(&node);
  const Names inputs{nodes_.constant(name + "/condition", encode(Array::scalar(false))),
                     nodes_.constant(name + "/message", encode_strings({node.params.as<ops::Failure>().message}, {}))};
  add(node, inputs, {{"T", std::vector{DType::string}}});
  for (const Tensor output : node.outputs()) {
    const Type& type = output->type();
    proto::TensorProto zeros;
    zeros.set_dtype(type.is_list() ? proto::DT_INT32 : encode(type.dtype));
    *zeros.mutable_tensor_shape() = encode_shape(type);
    for (auto& size : *zeros.mutable_tensor_shape()->mutable_dim()) size.set_size(std::max<int64_t>(size.size(), 0));
    std::string value = nodes_.constant(name + "/value", zeros);
    nodes_.last().add_input("^" + name);
    if (type.is_list()) {
      const std::string any_shape = nodes_.constant(name + "/shape", encode(Array::scalar<int32_t>(-1)));
      value = nodes_.emit(name + "/list", "TensorListReserve", {any_shape, value},
                          {{"element_dtype", type.dtype}, {"shape_type", DType::int32}});
    }
    values_[output] = value;
  }
}

}  // namespace regraft::tf
