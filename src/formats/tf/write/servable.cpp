// TensorFlow's two loaders read different halves of a SavedModel. Each signature is one function. For TensorFlow 1 the
// main graph calls it, and has a saver; for TensorFlow 2 a graph of objects binds it to the variables.
#include <algorithm>
#include <cctype>
#include <map>

#include "autodiff/gradient.h"
#include "formats/tf/nodes.h"
#include "formats/tf/write/meta_graph.h"
#include "ir/order.h"
#include "ir/queries.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

// The ids of the objects. The signatures follow, and then the variables.
constexpr int kRootObject = 0;
constexpr int kVariablesObject = 1;
constexpr int kTrainableVariables = 2;
constexpr int kSignatures = 3;

/// No function can have an argument of such a name.
constexpr std::string_view kPythonKeywords =
    "False None True and as assert async await break class continue def del elif else except finally for from global "
    "if "
    "import in is lambda nonlocal not or pass raise return try while with yield";

/// References and frames cannot stand in a function that TensorFlow 2 differentiates, so all else is lowered.
bool fits_in_function(const ir::Node& node) {
  const bool has_functions =
      is_op(node, {"PartitionedCall", "StatefulPartitionedCall"}) || is_while(node) || is_choice(node);
  return has_functions && can_keep(node, Storage::variables);
}

void describe(proto::StructuredValue& structure, const ir::NamedTensors& tensors) {
  auto& fields = *structure.mutable_dict_value()->mutable_fields();
  for (const auto& [key, tensor] : tensors) tf::describe(fields[key], key, type_to_write(tensor));
}

Names call_function(NodeList& list, const proto::FunctionDef& function, const Names& arguments) {
  proto::NodeDef& call = list.add(list.reserve("StatefulPartitionedCall"), "StatefulPartitionedCall", arguments);
  attribute(call, "f").mutable_func()->set_name(function.signature().name());
  auto& argument_types = *attribute(call, "Tin").mutable_list();
  for (const auto& argument : function.signature().input_arg()) argument_types.add_type(argument.type());
  Names outputs;
  for (const auto& result : function.signature().output_arg()) {
    attribute(call, "Tout").mutable_list()->add_type(result.type());
    outputs.push_back(list.output(call.name(), call.op(), static_cast<int>(outputs.size())));
  }
  return outputs;
}

/// What `tf.function` makes of the name of a keyword argument.
std::string keyword_for(std::string name) {
  const auto is_letter = [](unsigned char byte) { return std::isalpha(byte) != 0 || byte > 127; };
  std::ranges::replace_if(
      name, [&](unsigned char byte) { return !is_letter(byte) && std::isdigit(byte) == 0; }, '_');
  return is_letter(name[0]) ? name : "arg_" + name;
}

/// Sorts the inputs as `tf.saved_model.load` will, by their keywords, and returns them under keys that it can read: a
/// key gets a suffix if its keyword is Python's own, or taken.
ir::NamedTensors sort_for_python(ir::NamedTensors& inputs) {
  std::ranges::sort(inputs, {}, &ir::NamedTensors::value_type::first);
  std::map<std::string, std::pair<std::string, size_t>> by_keyword;
  for (size_t i = 0; i < inputs.size(); ++i) {
    std::string key = inputs[i].first;
    while (has_word(kPythonKeywords, keyword_for(key)) || by_keyword.contains(keyword_for(key))) key += '_';
    by_keyword[keyword_for(key)] = {key, i};
  }
  const ir::NamedTensors given = std::exchange(inputs, {});
  ir::NamedTensors keyed;
  for (const auto& [keyword, entry] : by_keyword)
    keyed.emplace_back(entry.first, inputs.emplace_back(given[entry.second]).second);
  // Its earlier versions sort by the keys themselves.
  if (!std::ranges::is_sorted(keyed, {}, &ir::NamedTensors::value_type::first)) {
    for (auto& [key, input] : keyed) key = keyword_for(key);
  }
  return keyed;
}

/// Python's `FullArgSpec` of `def __call__(**inputs)`.
void describe_keyword_function(proto::FunctionSpec& spec) {
  proto::NamedTupleValue& parts = *spec.mutable_fullargspec()->mutable_named_tuple_value();
  parts.set_name("FullArgSpec");
  const auto part = [&](const char* key) -> proto::StructuredValue& {
    proto::PairValue& pair = *parts.add_values();
    pair.set_key(key);
    return *pair.mutable_value();
  };
  part("args").mutable_list_value();
  part("varargs").mutable_none_value();
  part("varkw").set_string_value("inputs");
  part("defaults").mutable_none_value();
  part("kwonlyargs").mutable_list_value();
  part("kwonlydefaults").mutable_none_value();
  part("annotations").mutable_dict_value();
  spec.mutable_input_signature()->mutable_none_value();
}

class Servable {
 public:
  Servable(ir::Graph& graph, const SaveOptions& options, const std::vector<Signature>& others)
      : builder_(graph, options, Storage::variables, fits_in_function, others, true) {
    // TensorFlow flattens a dict in the order of its keys.
    for (Signature& signature : builder_.signatures) {
      std::ranges::sort(signature.outputs, {}, &ir::NamedTensors::value_type::first);
      in_python_.push_back({signature.key, sort_for_python(signature.inputs), signature.outputs});
    }
    variables_ = builder_.name_variables();
    for (size_t i = 0; i < variables_.size(); ++i)
      variables_[i].key = text("variables/{}/.ATTRIBUTES/VARIABLE_VALUE", i);
  }

  Model build() && {
    for (const Variable& variable : variables_) add_variable_handle(builder_.list, variable.name, *variable.leaf);
    Names functions;
    for (const Signature& signature : builder_.signatures) {
      const proto::FunctionDef& function = write_function(signature);
      write_call(signature, function);
      functions.push_back(function.signature().name());
      if (signature.key == "serving_default" || builder_.signatures.size() == 1)
        write_method(in_python_[functions.size() - 1], function);
    }
    builder_.add_saver(variables_);
    write_objects(functions);
    return std::move(builder_.model);
  }

 private:
  const proto::FunctionDef& write_function(const Signature& signature) {
    proto::FunctionDef& function =
        builder_.library.add(signature.key == "serving_default" ? signature.key : "signature");
    function.mutable_signature()->set_is_stateful(true);
    for (const auto& [key, input] : signature.inputs) add_argument(function, type_to_write(input));
    for (const Variable& variable : variables_) add_resource_argument(function, type_to_write(variable.leaf->output()));
    NodeList nodes(function);
    GraphWriter writer(nodes, builder_.library, Storage::variables, function.signature().name());
    auto argument = function.signature().input_arg().begin();
    for (const auto& [key, input] : signature.inputs) writer.bind(input, argument++->name());
    for (const Variable& variable : variables_) writer.bind_handle(variable.leaf->output(), argument++->name());

    const ir::Nodes needed = ir::nodes_behind(signature.outputs);
    for (const ir::Node* node : needed) {
      const auto is_it = [&](const auto& input) { return &input.second->producer() == node; };
      if (node->role == ir::Role::input && std::ranges::none_of(signature.inputs, is_it))
        fail("the signature {} also depends on {}", quote(signature.key), node->output());
    }
    writer.write(needed);
    for (const auto& [key, output] : signature.outputs) {
      add_result(function, nodes, writer.value_of(output), encode_dtype(type_to_write(output)));
    }
    return function;
  }

  void write_call(const Signature& signature, const proto::FunctionDef& function) {
    NodeList& list = builder_.list;
    Names inputs;
    for (const auto& [key, input] : signature.inputs) {
      inputs.push_back(list.emit(signature.key + "_" + key, "Placeholder", {},
                                 {{"dtype", input.dtype()}, {"shape", input.shape()}}));
    }
    Names arguments = inputs;
    for (const Variable& variable : variables_) arguments.push_back(variable.name);
    builder_.add_signature(signature, inputs, call_function(list, function, arguments));
  }

  /// The loader gives each function one calling convention, so `__call__` needs a function of its own.
  void write_method(const Signature& signature, const proto::FunctionDef& callee) {
    proto::FunctionDef& function = builder_.library.add("call");
    function.mutable_signature()->set_is_stateful(true);
    Names arguments;
    method_ = {function.signature().name(), signature.inputs, signature.outputs};
    for (auto& [key, input] : method_->inputs) {
      key = keyword_for(key);
      arguments.push_back(add_argument(function, type_to_write(input)));
    }
    for (const Variable& variable : variables_)
      arguments.push_back(add_resource_argument(function, type_to_write(variable.leaf->output())));
    NodeList nodes(function);
    auto result = callee.signature().output_arg().begin();
    for (const std::string& output : call_function(nodes, callee, arguments))
      add_result(function, nodes, output, result++->type());
  }

  void write_objects(const Names& functions) {
    proto::SavedObjectGraph& objects = *builder_.model.meta_graph.mutable_object_graph_def();
    proto::TrackableObjectGraph tracked;
    const auto add_object = [&](int parent, const std::string& name) -> proto::SavedObject& {
      if (objects.nodes_size() > 0) add_child(objects, parent, name, objects.nodes_size());
      tracked.add_nodes();
      return *objects.add_nodes();
    };
    const auto add_container = [&](const std::string& name, const std::string& kind) {
      proto::SavedUserObject& container = *add_object(kRootObject, name).mutable_user_object();
      container.set_identifier(kind);
      container.mutable_version()->set_producer(1);
      container.mutable_version()->set_min_consumer(1);
    };
    add_container("", "_generic_user_object");
    add_container("variables", "trackable_list_wrapper");
    add_container("trainable_variables", "trackable_list_wrapper");
    add_container("signatures", "signature_map");

    const int first_variable = objects.nodes_size() + static_cast<int>(functions.size());
    const auto bind = [&](const std::string& function, const Signature& signature) {
      proto::SavedConcreteFunction& concrete = (*objects.mutable_concrete_functions())[function];
      proto::TupleValue& arguments = *concrete.mutable_canonicalized_input_signature()->mutable_tuple_value();
      arguments.add_values()->mutable_tuple_value();
      describe(*arguments.add_values(), signature.inputs);
      describe(*concrete.mutable_output_signature(), signature.outputs);
      for (int k = 0; k < std::ssize(variables_); ++k) concrete.add_bound_inputs(first_variable + k);
    };
    for (size_t i = 0; i < functions.size(); ++i) {
      const Signature& signature = in_python_[i];
      proto::SavedBareConcreteFunction& bare = *add_object(kSignatures, signature.key).mutable_bare_concrete_function();
      bare.set_concrete_function_name(functions[i]);
      for (const auto& [key, input] : signature.inputs) bare.add_argument_keywords(key);
      bare.set_allowed_positional_arguments(bare.argument_keywords_size() == 1 ? 1 : 0);
      bind(functions[i], signature);
    }

    for (const Variable& variable : variables_) {
      const int id = objects.nodes_size();
      proto::SavedVariable& saved =
          *add_object(kVariablesObject, std::to_string(id - first_variable)).mutable_variable();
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
    if (method_) {
      proto::SavedFunction& method = *add_object(kRootObject, "__call__").mutable_function();
      method.add_concrete_functions(method_->key);
      describe_keyword_function(*method.mutable_function_spec());
      bind(method_->key, *method_);
    }
    for (const auto& [function, saved, captures] : builder_.library.gradients()) {
      proto::SavedConcreteFunction& concrete = (*objects.mutable_concrete_functions())[function] = saved;
      for (const auto& [holder, tensor] : captures) {
        concrete.add_bound_inputs(objects.nodes_size());
        tracked.add_nodes();
        proto::CapturedTensor& captured = *objects.add_nodes()->mutable_captured_tensor();
        captured.set_concrete_function(holder);
        captured.set_name(tensor);
      }
    }
    for (int id = 0; id < objects.nodes_size(); ++id)
      *tracked.mutable_nodes(id)->mutable_children() = objects.nodes(id).children();
    builder_.model.checkpoint.add_string("_CHECKPOINTABLE_OBJECT_GRAPH", serialize(tracked));
  }

  static void add_child(proto::SavedObjectGraph& objects, int parent, const std::string& name, int child) {
    auto& reference = *objects.mutable_nodes(parent)->add_children();
    reference.set_local_name(name);
    reference.set_node_id(child);
  }

  MetaGraphBuilder builder_;
  std::vector<Variable> variables_;
  /// The signatures, with the keys of `sort_for_python`.
  std::vector<Signature> in_python_;
  /// What makes the loaded model callable. Its key is the name of its function.
  std::optional<Signature> method_;
};

Model with_or_without_objects(ir::Graph& graph, const SaveOptions& options, const std::vector<Signature>& others) {
  // A function would lose TensorFlow 1's assignments, which the main graph can hold.
  SaveOptions all{.outputs = options.outputs.value_or(graph.outputs)};
  for (const Signature& other : others) std::ranges::copy(other.outputs, std::back_inserter(*all.outputs));
  const ir::Nodes needed = nodes_needed(graph, all);
  const auto needs_main_graph = [](const ir::Node* node) {
    return changes_variable(*node) && !fits_in_function(*node);
  };
  const auto lowers_all = [](const ir::Node* node) { return node->is(gradient_op); };
  try {
    if (std::ranges::none_of(needed, needs_main_graph) || std::ranges::any_of(needed, lowers_all))
      return Servable(graph, options, others).build();
  } catch (const Error&) {
    // TensorFlow's own nodes that cannot be lowered, for an unknown op or rank, can still stand in the main graph.
    if (std::ranges::none_of(graph.nodes(), [](const ir::Node* node) { return is_tf(*node); })) throw;
  }
  return graph_with_saver(graph, options, Unbound::placeholder, others);
}

}  // namespace

Model servable(ir::Graph& graph, const SaveOptions& options, const std::vector<Signature>& others) {
  Model model = with_or_without_objects(graph, options, others);
  model.meta_graph.mutable_meta_info_def()->add_tags("serve");
  return model;
}

}  // namespace regraft::tf
