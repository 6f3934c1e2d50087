#include "formats/tf/traces.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <numeric>
#include <set>

#include "base/files.h"
#include "formats/tf/import.h"
#include "formats/tf/interface.h"
#include "formats/tf/nodes.h"
#include "formats/tf/values.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

constexpr int kRoot = Objects::kRoot;
/// Keras 2's name for the function that gives a layer's outputs and then its penalties.
constexpr std::string_view kCallWithLosses = "call_and_return_all_conditional_losses";

const proto::FunctionDef* find_function(const ModelFile& file, const std::string& name) {
  const auto& functions = file.meta_graph->graph_def().library().function();
  const auto found = std::ranges::find(
      functions, name, [](const proto::FunctionDef& each) -> auto& { return each.signature().name(); });
  return found == functions.end() ? nullptr : &*found;
}

std::vector<Spec> arguments_of(const Concrete& trace) { return flatten(trace.saved->canonicalized_input_signature()); }

std::vector<size_t> first_positions(size_t count) {
  std::vector<size_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

// A model without a signature.

/// A function of the saved object, with the traces that are for inference if it has any.
struct Method {
  std::string name;
  std::vector<Concrete> traces;
};

std::vector<Method> methods_of(const Objects& objects) {
  const bool is_keras = objects.child(kRoot, kCallWithLosses) >= 0;
  std::vector<Method> methods;
  for (const auto& child : objects[kRoot].children()) {
    std::vector<Concrete> traces = objects.traces_of(child.node_id());
    const auto is_for_training = [](const Concrete& trace) { return trace.training.value_or(false); };
    if (!std::ranges::all_of(traces, is_for_training)) std::erase_if(traces, is_for_training);
    // Keras traces a model again under the names of its inputs.
    if (is_keras && traces.size() > 1) traces.resize(1);
    if (!traces.empty()) methods.push_back({child.local_name(), traces});
  }
  return methods;
}

void add_call(ModelFile& file, const SavedFunction& function, const Concrete& trace, const proto::OpDef& definition,
              const std::shared_ptr<const Dialect>& dialect, ir::Graph& graph) {
  proto::GraphDef& main = *file.meta_graph->mutable_graph_def();
  const int first = main.node_size();
  proto::NodeDef call;
  std::vector<std::string> keys;
  for (const Spec& argument : arguments_of(trace)) {
    std::string key = argument.tensor->name().empty() ? "input" : argument.tensor->name();
    if (std::ranges::count(keys, key) > 0) key += text("_{}", keys.size());
    proto::NodeDef& input = *main.add_node();
    input.set_name(graph.unique_name(text("call/input_{}", keys.size())));
    input.set_op("Placeholder");
    (*input.mutable_attr())["dtype"].set_type(argument.tensor->dtype());
    *(*input.mutable_attr())["shape"].mutable_shape() = argument.tensor->shape();
    call.add_input(input.name());
    keys.push_back(key);
  }
  for (const std::string& capture : function.captures) call.add_input(capture);
  call.set_name(graph.unique_name("call/StatefulPartitionedCall"));
  call.set_op("StatefulPartitionedCall");
  auto& attrs = *call.mutable_attr();
  attrs["f"].mutable_func()->set_name(function.name);
  attrs["Tin"].mutable_list();
  for (const auto& argument : definition.input_arg()) attrs["Tin"].mutable_list()->add_type(argument.type());
  for (const auto& result : definition.output_arg()) attrs["Tout"].mutable_list()->add_type(result.type());
  *main.add_node() = call;
  file.added_nodes = main.node_size() - first;
  import_graph(file.meta_graph, dialect, graph, first);

  const ir::Node& node = *graph.find_node(call.name());
  for (size_t i = 0; i < keys.size(); ++i) graph.inputs.emplace_back(keys[i], node.input(i));
  const std::vector<Spec> results = flatten(trace.saved->output_signature());
  const bool has_keys = trace.saved->output_signature().has_dict_value();
  for (size_t i = 0; i < results.size(); ++i)
    graph.outputs.emplace_back(has_keys ? results[i].path : text("output_{}", i), node.output(i));
}

// The model in training.

/// How the signature's call leads to the model's own function.
struct Entry {
  std::string function;
  /// As in Trace.
  std::vector<size_t> arguments;
  std::vector<size_t> results;
};

/// A signature is a wrapper, which only puts the arguments and the results in order.
Entry entry_of(const ir::Node& call) {
  Entry own{attribute_or(call, "f", call.op), first_positions(call.inputs().size()),
            first_positions(call.output_count())};
  const ir::Graph& wrapper = call.region();
  if (wrapper.results().size() != call.output_count() || wrapper.parameters().size() != call.inputs().size())
    return own;
  const auto unwrapped = [](Tensor x) { return is_identity(x->producer()) ? x->producer().input(0) : x; };
  const ir::Node& inner = unwrapped(wrapper.results()[0])->producer();
  if (!is_call(inner) || own.function.find("signature_wrapper") == std::string::npos) return own;
  Entry entry{attribute_or(inner, "f", inner.op), {}, {}};
  for (const Tensor input : inner.inputs()) {
    const auto parameter = std::ranges::find(wrapper.parameters(), input);
    if (parameter == wrapper.parameters().end()) return own;
    entry.arguments.push_back(parameter - wrapper.parameters().begin());
  }
  for (const Tensor result : wrapper.results()) {
    if (&unwrapped(result)->producer() != &inner) return own;
    entry.results.push_back(unwrapped(result)->index());
  }
  return entry;
}

/// Keras names a functional model's outputs after their layers, which show in the names of the nodes that give them.
std::vector<std::string> layers_of_results(const proto::FunctionDef& function, size_t count) {
  std::vector<std::string> names;
  for (size_t i = 0; i < count; ++i) {
    const auto result = function.ret().find(function.signature().output_arg(static_cast<int>(i)).name());
    std::string source = result == function.ret().end() ? "" : result->second.substr(0, result->second.find(':'));
    const auto copy = std::ranges::find(function.node_def(), source, &proto::NodeDef::name);
    if (copy != function.node_def().end() && copy->input_size() > 0) source = copy->input(0);
    const std::string layer = source.substr(0, source.find_first_of("/:"));
    std::string name = layer;
    for (int repeat = 1; std::ranges::count(names, name) > 0; ++repeat) name = text("{}_{}", layer, repeat);
    names.push_back(name);
  }
  return names;
}

/// Finds the traces that can stand for one that a signature calls.
class TraceFinder {
 public:
  TraceFinder(const ModelFile& file, const Objects& objects, Entry entry)
      : file_(file), objects_(objects), entry_(std::move(entry)) {
    for (const auto& child : objects[kRoot].children()) {
      for (const Concrete& trace : objects.traces_of(child.node_id())) {
        if (trace.name != entry_.function || served_) continue;
        served_ = trace;
        is_keyed_ = child.local_name() == "_default_save_signature";
        const bool is_the_model = is_keyed_ || child.local_name() == "__call__";
        has_losses_ = is_the_model && objects.child(kRoot, kCallWithLosses) >= 0;
        function_ = has_losses_ ? objects.child(kRoot, kCallWithLosses) : child.node_id();
      }
    }
  }

  std::optional<Trace> find(bool training) const {
    if (!served_ || (!has_losses_ && !training)) return std::nullopt;
    for (const Concrete& candidate : objects_.traces_of(function_)) {
      // A model of Keras's that has no such argument is the same in both modes.
      if (candidate.training.value_or(has_losses_ && training) != training || !takes_the_same(candidate)) continue;
      if (std::optional<Trace> trace = connect(candidate)) return trace;
    }
    return std::nullopt;
  }

 private:
  bool takes_the_same(const Concrete& candidate) const {
    return std::ranges::equal(arguments_of(candidate), arguments_of(*served_), [](const Spec& a, const Spec& b) {
      return compatible(Type{to_dtype(a.tensor->dtype()), to_partial_shape(a.tensor->shape())},
                        Type{to_dtype(b.tensor->dtype()), to_partial_shape(b.tensor->shape())});
    });
  }

  std::optional<Trace> connect(const Concrete& candidate) const {
    const std::optional<SavedFunction> function = objects_.bind(candidate.name);
    const proto::FunctionDef* definition = find_function(file_, candidate.name);
    const size_t arguments = arguments_of(candidate).size();
    const proto::StructuredValue& all = candidate.saved->output_signature();
    const auto& parts = all.has_list_value() ? all.list_value().values() : all.tuple_value().values();
    if (!function || !definition || (has_losses_ && parts.size() != 2) || arguments > entry_.arguments.size())
      return std::nullopt;
    const std::vector<Spec> results = flatten(has_losses_ ? parts[0] : all);
    const std::vector<Spec> served = flatten(served_->saved->output_signature());
    if (definition->signature().input_arg_size() != static_cast<int>(arguments + function->captures.size()) ||
        definition->signature().output_arg_size() != std::ssize(flatten(all)) || results.size() != served.size()) {
      return std::nullopt;
    }

    Trace trace{*function, entry_.arguments, entry_.results, results.size(), flatten(all).size() > results.size()};
    trace.arguments.resize(arguments);
    if (std::ranges::any_of(trace.results, [&](size_t result) { return result >= results.size(); }))
      return std::nullopt;
    if (!is_keyed_ || results.size() == 1) return trace;
    const std::vector<std::string> names = output_names(*definition, results);
    for (size_t& result : trace.results) {
      result = std::ranges::find(names, served[result].path) - names.begin();
      if (result == names.size()) return std::nullopt;
    }
    return trace;
  }

  /// The keys under which the default signature gives these results.
  std::vector<std::string> output_names(const proto::FunctionDef& function, const std::vector<Spec>& results) const {
    if (objects_[kRoot].user_object().identifier() != "_tf_keras_model")
      return layers_of_results(function, results.size());
    std::vector<std::string> names;
    for (const Spec& result : results) {
      const bool is_position = std::isdigit(static_cast<unsigned char>(result.path[0])) != 0;
      names.push_back(is_position ? "output_" + result.path : result.path);
    }
    return names;
  }

  const ModelFile& file_;
  const Objects& objects_;
  Entry entry_;
  std::optional<Concrete> served_;
  /// Whether that is Keras's default signature, which gives the outputs by name.
  bool is_keyed_ = false;
  /// The function whose traces are the candidates, and whether they give penalties too.
  int function_ = -1;
  bool has_losses_ = false;
};

std::vector<SavedFunction> find_penalties(const Objects& objects) {
  std::vector<SavedFunction> penalties;
  std::set<int> covered;
  for (const int owner : objects.descendants(kRoot)) {
    const int list = objects.child(owner, "regularization_losses");
    if (list < 0 || covered.contains(owner)) continue;
    // A model's list has those of its layers.
    std::ranges::copy(objects.descendants(owner), std::inserter(covered, covered.end()));
    for (const int id : objects.children(list)) {
      const std::vector<Concrete> traces = objects.traces_of(id);
      if (traces.empty() || !arguments_of(traces[0]).empty()) continue;
      if (const std::optional<SavedFunction> penalty = objects.bind(traces[0].name)) penalties.push_back(*penalty);
    }
  }
  return penalties;
}

/// From the function that a batch normalisation has for training.
std::optional<double> momentum_in(const proto::FunctionDef& function) {
  for (const proto::NodeDef& node : function.node_def()) {
    const auto& attrs = node.attr();
    if (const auto rate = attrs.find("exponential_avg_factor"); rate != attrs.end() && rate->second.f() != 1)
      return 1 - rate->second.f();
    if (node.name() != "AssignMovingAvg/decay" || !attrs.contains("value")) continue;
    const Array rate = to_array(attrs.at("value").tensor());
    if (rate.size() == 1) return 1 - rate.to_doubles()[0];
  }
  return std::nullopt;
}

/// The name of the layer, if this function of Keras's only drops elements out of one tensor.
std::optional<std::string> dropout_in(const proto::FunctionDef& function) {
  constexpr std::string_view kPrefix = "__inference_";
  const proto::OpDef& signature = function.signature();
  const size_t end = signature.name().rfind("_layer_call");
  const auto draws = [](const proto::NodeDef& node) { return node.op() == "RandomUniform"; };
  if (signature.input_arg_size() != 1 || signature.output_arg_size() != 1 || end == std::string::npos ||
      end < kPrefix.size() || std::ranges::none_of(function.node_def(), draws)) {
    return std::nullopt;
  }
  return signature.name().substr(kPrefix.size(), end - kPrefix.size());
}

/// A signature of the author's own has the layers inlined as for inference, but each layer has its own functions too.
void read_layer_functions(const ModelFile& file, const Objects& objects, TrainingRecord& record) {
  std::set<std::string> ambiguous;
  for (int layer = 0; layer < objects.count(); ++layer) {
    if (record.training && objects.child(layer, "moving_mean") < 0) continue;
    const std::vector<Concrete> traces = objects.traces_of(objects.child(layer, kCallWithLosses));
    const auto trace = std::ranges::find(traces, true, &Concrete::training);
    const proto::FunctionDef* function = trace == traces.end() ? nullptr : find_function(file, trace->name);
    if (!function) continue;
    const std::string mean = objects.node_of(objects.child(layer, "moving_mean"));
    if (const std::optional<double> momentum = mean.empty() ? std::nullopt : momentum_in(*function))
      record.momenta[mean] = *momentum;
    const std::optional<std::string> name = dropout_in(*function);
    if (name && record.dropouts.emplace(*name, trace->name).first->second != trace->name) ambiguous.insert(*name);
  }
  for (const std::string& name : ambiguous) record.dropouts.erase(name);
}

void read_layers(const ModelFile& file, const Objects& objects, const LayerReader& read_layer, TrainingRecord& record) {
  std::map<int, std::string> descriptions;
  for (int id = 0; id < objects.count(); ++id) descriptions[id] = objects[id].user_object().metadata();
  const std::string path = std::filesystem::path(file.path).replace_filename("keras_metadata.pb");
  proto::SavedMetadata metadata;
  if (!file.path.empty() && is_file(path) && !parse_quietly(metadata, read_file(path)))
    fail("keras_metadata.pb is damaged");
  for (const proto::SavedMetadata::SavedObject& layer : metadata.nodes())
    descriptions[layer.node_id()] = layer.metadata();
  for (const auto& [id, description] : descriptions) {
    if (description.empty() || !objects[id].user_object().identifier().starts_with("_tf_keras")) continue;
    SavedLayer layer{description, {}};
    for (const auto& child : objects[id].children()) {
      if (objects[child.node_id()].has_variable())
        layer.variables[child.local_name()] = objects.node_of(child.node_id());
    }
    read_layer(layer, record);
  }
}

}  // namespace

bool call_saved_function(ModelFile& file, const Objects& objects, const std::optional<std::string>& signature,
                         const std::shared_ptr<const Dialect>& dialect, ir::Graph& graph) {
  const std::vector<std::string> keys = signature_keys(*file.meta_graph);
  if (objects.count() == 0 || (signature ? std::ranges::count(keys, *signature) > 0 : !keys.empty())) return false;
  const std::vector<Method> methods = methods_of(objects);
  const std::string wanted = signature.value_or(methods.size() == 1 ? methods[0].name : "__call__");
  const auto method = std::ranges::find(methods, wanted, &Method::name);
  if (method == methods.end() && !keys.empty()) return false;

  constexpr std::string_view kAdvice = "save it with `signatures=`";
  if (method == methods.end()) {
    std::vector<std::string> names;
    for (const Method& each : methods) {
      if (each.traces.size() == 1) names.push_back(each.name);
    }
    if (names.empty())
      fail(Error::Kind::not_found,
           "this SavedModel has no signature, and no function that was called with one kind of arguments; {}", kAdvice);
    fail(Error::Kind::not_found,
         "this SavedModel has no signature, and no function {}; name one of {} as the signature", quote(wanted),
         quote_all(names));
  }
  if (method->traces.size() > 1) {
    unsupported("{} is no signature, and was saved for {} kinds of arguments; {}", quote(wanted), method->traces.size(),
                kAdvice);
  }
  const Concrete& trace = method->traces[0];
  const std::optional<SavedFunction> function = objects.bind(trace.name);
  const proto::FunctionDef* definition = find_function(file, trace.name);
  const auto results = std::ssize(flatten(trace.saved->output_signature()));
  if (!function || !definition || results == 0 || definition->signature().output_arg_size() != results ||
      definition->signature().input_arg_size() != std::ssize(arguments_of(trace)) + std::ssize(function->captures)) {
    unsupported("{} is no signature, and is not a function of plain tensors and saved variables; {}", quote(wanted),
                kAdvice);
  }
  add_call(file, *function, trace, definition->signature(), dialect, graph);
  return true;
}

TrainingRecord read_training_record(const ModelFile& file, const Objects& objects, const ir::Graph& graph,
                                    const LayerReader& read_layer) {
  TrainingRecord record;
  const ir::Node* call = graph.outputs.empty() ? nullptr : &graph.outputs[0].second->producer();
  if (call && is_call(*call)) {
    const TraceFinder finder(file, objects, entry_of(*call));
    record.call = call->name();
    record.training = finder.find(true);
    record.inference = finder.find(false);
    record.penalties = find_penalties(objects);
  }
  read_layer_functions(file, objects, record);
  record.is_of_keras3 = objects.child(kRoot, "_all_variables") >= 0 || objects.child(kRoot, "_build_shapes_dict") >= 0;
  try {
    read_layers(file, objects, read_layer, record);
  } catch (const Error&) {
    // Only training needs them.
    record.is_description_damaged = true;
  }
  return record;
}

}  // namespace regraft::tf
