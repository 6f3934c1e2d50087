// TensorFlow's two loaders read different halves of a SavedModel. The computation is one function. For TensorFlow 1 the
// main graph calls it, and has a saver; for TensorFlow 2 a graph of objects binds it to the variables.
#include <algorithm>

#include "array/fail.h"
#include "graph/order.h"
#include "tf/nodes.h"
#include "tf/write/draft.h"

namespace regraft::tf {
namespace {

// The ids of the objects. The variables follow.
constexpr int kRoot = 0;
constexpr int kVariables = 1;
constexpr int kTrainableVariables = 2;
constexpr int kSignatures = 3;
constexpr int kSignature = 4;

/// References and frames cannot stand in a function that TensorFlow 2 differentiates, so all else is lowered.
bool fits_in_function(const ir::Node& node) {
  const bool has_functions =
      is_op(node, {"PartitionedCall", "StatefulPartitionedCall"}) || is_while(node) || is_choice(node);
  return has_functions && can_keep(node, Storage::variables);
}

void describe(proto::StructuredValue& structure, const ir::NamedTensors& tensors) {
  auto& fields = *structure.mutable_dict_value()->mutable_fields();
  for (const auto& [key, tensor] : tensors) {
    proto::TensorSpecProto& spec = *fields[key].mutable_tensor_spec_value();
    spec.set_name(key);
    spec.set_dtype(encode_dtype(type_to_write(tensor)));
    *spec.mutable_shape() = encode_shape(type_to_write(tensor));
  }
}

class Servable {
 public:
  Servable(ir::Graph& graph, const SaveOptions& options)
      : draft_(graph, options, Storage::variables, fits_in_function) {
    // TensorFlow flattens a dict in the order of its keys.
    std::ranges::sort(draft_.graph->inputs, {}, &ir::NamedTensors::value_type::first);
    std::ranges::sort(draft_.graph->outputs, {}, &ir::NamedTensors::value_type::first);
    variables_ = draft_.name_variables();
    for (size_t i = 0; i < variables_.size(); ++i)
      variables_[i].key = text("variables/{}/.ATTRIBUTES/VARIABLE_VALUE", i);
  }

  Model build() && {
    const proto::FunctionDef& function = write_function();
    write_call(function);
    draft_.add_saver(variables_);
    write_objects(function.signature().name());
    return std::move(draft_.model);
  }

 private:
  const proto::FunctionDef& write_function() {
    proto::FunctionDef& function = draft_.library.add("serving_default");
    function.mutable_signature()->set_is_stateful(true);
    for (const auto& [key, input] : draft_.graph->inputs) add_argument(function, type_to_write(input));
    for (const Variable& variable : variables_) add_resource_argument(function, type_to_write(variable.leaf->output()));
    NodeList nodes(function);
    GraphWriter writer(nodes, draft_.library, Storage::variables);
    auto argument = function.signature().input_arg().begin();
    for (const auto& [key, input] : draft_.graph->inputs) writer.bind(input, argument++->name());
    for (const Variable& variable : variables_) writer.bind_handle(variable.leaf->output(), argument++->name());

    ir::Nodes roots;
    for (const auto& [key, output] : draft_.graph->outputs) roots.push_back(&output->producer());
    writer.write(ir::ancestors(roots));
    for (const auto& [key, output] : draft_.graph->outputs) {
      add_result(function, nodes, writer.value_of(output), encode_dtype(type_to_write(output)));
    }
    return function;
  }

  void write_call(const proto::FunctionDef& function) {
    NodeList& list = draft_.list;
    Names inputs;
    for (const auto& [key, input] : draft_.graph->inputs) {
      inputs.push_back(
          list.emit("serving_default_" + key, "Placeholder", {}, {{"dtype", input.dtype()}, {"shape", input.shape()}}));
    }
    Names arguments = inputs;
    for (const Variable& variable : variables_) {
      add_variable_handle(list, variable.name, type_to_write(variable.leaf->output()));
      arguments.push_back(variable.name);
    }
    proto::NodeDef& call = list.add(list.reserve("StatefulPartitionedCall"), "StatefulPartitionedCall", arguments);
    attribute(call, "f").mutable_func()->set_name(function.signature().name());
    auto& argument_types = *attribute(call, "Tin").mutable_list();
    for (const auto& argument : function.signature().input_arg()) argument_types.add_type(argument.type());
    Names outputs;
    for (const auto& result : function.signature().output_arg()) {
      attribute(call, "Tout").mutable_list()->add_type(result.type());
      outputs.push_back(list.output(call.name(), call.op(), static_cast<int>(outputs.size())));
    }
    draft_.add_signature(inputs, outputs);
  }

  void write_objects(const std::string& function) {
    proto::SavedObjectGraph& objects = *draft_.model.meta_graph.mutable_object_graph_def();
    proto::TrackableObjectGraph tracked;
    const auto add_object = [&](int parent, const std::string& name) -> proto::SavedObject& {
      if (objects.nodes_size() > 0) add_child(objects, parent, name, objects.nodes_size());
      tracked.add_nodes();
      return *objects.add_nodes();
    };
    const auto add_container = [&](const std::string& name, const std::string& kind) {
      proto::SavedUserObject& container = *add_object(kRoot, name).mutable_user_object();
      container.set_identifier(kind);
      container.mutable_version()->set_producer(1);
      container.mutable_version()->set_min_consumer(1);
    };
    add_container("", "_generic_user_object");
    add_container("variables", "trackable_list_wrapper");
    add_container("trainable_variables", "trackable_list_wrapper");
    add_container("signatures", "signature_map");

    proto::SavedBareConcreteFunction& signature =
        *add_object(kSignatures, "serving_default").mutable_bare_concrete_function();
    signature.set_concrete_function_name(function);
    for (const auto& [key, input] : draft_.graph->inputs) signature.add_argument_keywords(key);
    signature.set_allowed_positional_arguments(signature.argument_keywords_size() == 1 ? 1 : 0);
    proto::SavedConcreteFunction& concrete = (*objects.mutable_concrete_functions())[function];
    proto::TupleValue& arguments = *concrete.mutable_canonicalized_input_signature()->mutable_tuple_value();
    arguments.add_values()->mutable_tuple_value();
    describe(*arguments.add_values(), draft_.graph->inputs);
    describe(*concrete.mutable_output_signature(), draft_.graph->outputs);

    for (const Variable& variable : variables_) {
      const int id = objects.nodes_size();
      concrete.add_bound_inputs(id);
      proto::SavedVariable& saved = *add_object(kVariables, std::to_string(id - kSignature - 1)).mutable_variable();
      saved.set_name(variable.name);
      saved.set_dtype(encode_dtype(type_to_write(variable.leaf->output())));
      *saved.mutable_shape() = encode_shape(type_to_write(variable.leaf->output()));
      saved.set_trainable(variable.leaf->role == ir::Role::weight);
      if (saved.trainable()) {
        add_child(objects, kTrainableVariables, std::to_string(objects.nodes(kTrainableVariables).children_size()), id);
      }
      auto& value = *tracked.mutable_nodes(id)->add_attributes();
      value.set_name("VARIABLE_VALUE");
      value.set_full_name(variable.name);
      value.set_checkpoint_key(variable.key);
    }
    for (int id = 0; id < objects.nodes_size(); ++id)
      *tracked.mutable_nodes(id)->mutable_children() = objects.nodes(id).children();
    draft_.model.checkpoint.add_string("_CHECKPOINTABLE_OBJECT_GRAPH", serialize(tracked));
  }

  static void add_child(proto::SavedObjectGraph& objects, int parent, const std::string& name, int child) {
    auto& reference = *objects.mutable_nodes(parent)->add_children();
    reference.set_local_name(name);
    reference.set_node_id(child);
  }

  Draft draft_;
  std::vector<Variable> variables_;
};

Model with_or_without_objects(ir::Graph& graph, const SaveOptions& options) {
  try {
    return Servable(graph, options).build();
  } catch (const Error&) {
    // TensorFlow's own nodes that cannot be lowered, for an unknown op or rank, can still stand in the main graph.
    if (std::ranges::none_of(graph.nodes(), [](const ir::Node* node) { return is_tf(*node); })) throw;
    return graph_with_saver(graph, options, Unbound::placeholder);
  }
}

}  // namespace

Model servable(ir::Graph& graph, const SaveOptions& options) {
  Model model = with_or_without_objects(graph, options);
  model.meta_graph.mutable_meta_info_def()->add_tags("serve");
  return model;
}

}  // namespace regraft::tf
