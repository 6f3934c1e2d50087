// A custom gradient is an IdentityN that names a registered function. That is given a gradient for each of the node's
// outputs, and then tensors that it captures from the function around the node.
#include "formats/tf/raise/derivatives.h"
#include "formats/tf/write/graph_writer.h"

namespace regraft::tf {

void GraphWriter::write_traced_gradient(const ir::Node& node) {
  const ir::Graph& rule = *node.params.as<TracedGradient>().rule;
  const size_t values = node.output_count();
  const size_t passed = values + rule.results().size();
  proto::FunctionDef& function = library_.add("custom_gradient");
  RegisteredGradient registered{function.signature().name()};
  proto::TupleValue& signature = *registered.saved.mutable_canonicalized_input_signature()->mutable_tuple_value();
  proto::TupleValue& positional = *signature.add_values()->mutable_tuple_value();
  signature.add_values()->mutable_dict_value();

  Names inputs;
  Names arguments;
  std::vector<DType> dtypes;
  for (size_t i = 0; i < node.inputs().size(); ++i) {
    const Type& type = node.input(i)->type();
    const std::string argument = add_argument(function, type);
    if (i < values || i >= passed) arguments.push_back(argument);
    if (i >= passed) {
      nodes_.identity("captured", value_of(node.input(i)), encode_dtype(type));
      registered.captures.emplace_back(function_, with_index(nodes_.last().name()));
      continue;
    }
    inputs.push_back(value_of(node.input(i)));
    dtypes.push_back(type.dtype);
    describe(*positional.add_values(), argument, type);
    proto::StructuredValue& result = *registered.saved.mutable_output_signature()->mutable_list_value()->add_values();
    if (i < values) result.mutable_none_value();
    if (i >= values) describe(result, "", type);
  }

  NodeList nodes(function);
  const Names results = write_region(rule, arguments, function, nodes);
  for (size_t i = 0; i < results.size(); ++i) add_result(function, nodes, results[i], encode(dtypes[values + i]));
  add(node, inputs, {{"T", dtypes}, {"_gradient_op_type", library_.add_gradient(std::move(registered))}});
}

}  // namespace regraft::tf
