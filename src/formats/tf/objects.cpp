#include "formats/tf/objects.h"

#include <algorithm>
#include <set>

#include "formats/tf/nodes.h"
#include "formats/tf/tables.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

void flatten_into(const proto::StructuredValue& value, const std::string& path, std::vector<Spec>& specs) {
  const auto descend = [&](const proto::StructuredValue& inner, const std::string& step) {
    flatten_into(inner, path.empty() ? step : path + "_" + step, specs);
  };
  if (value.has_tensor_spec_value()) specs.push_back({path, &value.tensor_spec_value()});
  const auto& items = value.has_list_value() ? value.list_value().values() : value.tuple_value().values();
  for (int i = 0; i < items.size(); ++i) descend(items[i], std::to_string(i + 1));
  for (const std::string& key : sorted_keys(value.dict_value().fields()))
    descend(value.dict_value().fields().at(key), key);
  for (const proto::PairValue& field : value.named_tuple_value().values()) descend(field.value(), field.key());
}

std::optional<bool> training_argument(const proto::FunctionSpec& spec, const proto::SavedConcreteFunction& trace) {
  const auto& both = trace.canonicalized_input_signature().tuple_value().values();
  if (both.size() != 2) return std::nullopt;
  const auto& positional = both[0].tuple_value().values();
  const auto& keywords = both[1].dict_value().fields();
  const proto::StructuredValue* value = keywords.contains("training") ? &keywords.at("training") : nullptr;
  for (const proto::PairValue& part : spec.fullargspec().named_tuple_value().values()) {
    const auto& names = part.value().list_value().values();
    const auto name = std::ranges::find(names, "training", &proto::StructuredValue::string_value);
    const auto position = static_cast<int>(name - names.begin()) - (spec.is_method() ? 1 : 0);
    if (part.key() == "args" && name != names.end() && position >= 0 && position < positional.size())
      value = &positional[position];
  }
  return value && value->has_bool_value() ? std::optional(value->bool_value()) : std::nullopt;
}

/// As a part of a checkpoint's key.
std::string escaped(const std::string& name) {
  std::string result;
  for (const char letter : name) result += letter == '.' ? ".." : letter == '/' ? ".S" : std::string(1, letter);
  return result;
}

}  // namespace

std::vector<Spec> flatten(const proto::StructuredValue& structure) {
  std::vector<Spec> specs;
  flatten_into(structure, "", specs);
  return specs;
}

Objects::Objects(const ModelFile& file, const ir::Graph& graph) : saved_(file.meta_graph->object_graph_def()) {
  for (const ir::Node* call : graph.nodes()) {
    const std::vector<int> bound =
        is_call(*call) ? bound_inputs(attribute_or(*call, "f", call->op)) : std::vector<int>();
    for (size_t back = 1; bound.size() <= call->inputs().size() && back <= bound.size(); ++back) {
      const int id = bound[bound.size() - back];
      const Tensor captured = call->input(call->inputs().size() - back);
      const ir::Node* table = table_behind(captured);
      if ((*this)[id].has_variable() || (table && table->cell)) nodes_.emplace(id, captured->producer().name());
    }
  }
  // A variable that no signature uses is found by its key, which is the shortest path to it.
  std::map<std::string, std::string> nodes_by_key;
  for (const auto& [name, place] : file.places) nodes_by_key.emplace(place.key, name);
  std::map<int, std::string> paths{{kRoot, ""}};
  for (const int id : descendants(kRoot)) {
    for (const auto& child : (*this)[id].children())
      paths.emplace(child.node_id(), paths[id] + escaped(child.local_name()) + "/");
    const auto node = nodes_by_key.find(paths[id] + ".ATTRIBUTES/VARIABLE_VALUE");
    if (node != nodes_by_key.end()) restored_.emplace(id, node->second);
  }
  nodes_.insert(restored_.begin(), restored_.end());
  for (int id = 0; id < count(); ++id) {
    if (const std::string& name = (*this)[id].constant().operation(); graph.find_node(name)) nodes_.emplace(id, name);
  }
}

const proto::SavedObject& Objects::operator[](int id) const {
  return id >= 0 && id < count() ? saved_.nodes(id) : proto::SavedObject::default_instance();
}

int Objects::child(int id, std::string_view name) const {
  for (const auto& child : (*this)[id].children()) {
    if (child.local_name() == name) return child.node_id();
  }
  return -1;
}

std::vector<int> Objects::children(int id) const {
  std::vector<int> ids;
  for (const auto& child : (*this)[id].children()) {
    if (child.node_id() >= 0 && child.node_id() < count()) ids.push_back(child.node_id());
  }
  return ids;
}

std::vector<int> Objects::descendants(int id) const {
  std::vector<int> ids{id};
  std::set<int> seen{id};
  for (size_t next = 0; next < ids.size(); ++next) {
    for (const int child : children(ids[next])) {
      if (seen.insert(child).second) ids.push_back(child);
    }
  }
  return ids;
}

std::string Objects::node_of(int id) const { return nodes_.contains(id) ? nodes_.at(id) : ""; }

std::vector<int> Objects::bound_inputs(const std::string& function) const {
  const auto found = saved_.concrete_functions().find(function);
  if (found == saved_.concrete_functions().end()) return {};
  return {found->second.bound_inputs().begin(), found->second.bound_inputs().end()};
}

std::optional<SavedFunction> Objects::bind(const std::string& function) const {
  SavedFunction bound{function, {}};
  for (const int id : bound_inputs(function)) {
    if (bound.captures.emplace_back(node_of(id)).empty()) return std::nullopt;
  }
  return bound;
}

std::vector<Concrete> Objects::traces_of(int function) const {
  const proto::SavedObject& object = (*this)[function];
  std::vector<std::string> names(object.function().concrete_functions().begin(),
                                 object.function().concrete_functions().end());
  if (object.has_bare_concrete_function()) names.push_back(object.bare_concrete_function().concrete_function_name());
  std::vector<Concrete> traces;
  for (const std::string& name : names) {
    const auto found = saved_.concrete_functions().find(name);
    if (found == saved_.concrete_functions().end()) continue;
    traces.push_back({name, &found->second, training_argument(object.function().function_spec(), found->second)});
  }
  return traces;
}

std::vector<bool> Objects::trainable() const {
  if (count() == 0) return {};
  std::vector<std::optional<bool>> verdicts(count());
  std::set<int> covered;
  // The outermost list decides.
  for (const int owner : descendants(kRoot)) {
    if (covered.contains(owner) || child(owner, "trainable_variables") < 0) continue;
    // Early versions of Keras 3 list copies of the variables that their functions use.
    std::map<std::string, bool> by_name;
    for (const std::string_view list : {"trainable_variables", "non_trainable_variables", "variables"}) {
      for (const int id : children(child(owner, list))) {
        if (!verdicts[id]) verdicts[id] = list == "trainable_variables";
        by_name.emplace((*this)[id].variable().name(), *verdicts[id]);
      }
    }
    for (const int id : descendants(owner)) {
      covered.insert(id);
      if (verdicts[id] || !(*this)[id].has_variable()) continue;
      if (child(owner, "variables") < 0) verdicts[id] = false;
      if (const auto named = by_name.find((*this)[id].variable().name()); !verdicts[id] && named != by_name.end())
        verdicts[id] = named->second;
    }
  }
  std::vector<bool> flags;
  for (int id = 0; id < count(); ++id)
    flags.push_back((*this)[id].variable().trainable() && verdicts[id].value_or(true));
  return flags;
}

}  // namespace regraft::tf
