// From the JSON of Keras 2 or Keras 3 to one description of the model.
#include "formats/keras/model.h"

#include <algorithm>
#include <map>

#include "base/limits.h"
#include "formats/keras/adapters.h"
#include "formats/keras/json.h"
#include "regraft/message.h"

namespace regraft::keras {
namespace {

/// Only a .keras archive says where a class comes from. In a .h5 file a custom one gives itself away by its name, its
/// options or its weights.
bool is_custom(const Json& object) {
  if (!object.contains("module")) return false;
  const std::string module = string_in(object, "module");
  const std::string package = module.substr(0, module.find('.'));
  return package != "keras" && package != "tf_keras" && package != "tensorflow";
}

bool is_source(const Json& value) {
  return value.is_array() && value.size() >= 3 && value[0].is_string() && value[1].is_number_integer() &&
         value[2].is_number_integer();
}

bool holds_tensors(const Json& value) {
  return is_source(value) || (value.is_structured() && std::any_of(value.begin(), value.end(), holds_tensors));
}

/// In Keras's order, which sorts a dict by its keys.
void flatten(const Json& value, const std::string& slot, const std::string& key, std::vector<Argument>& arguments) {
  if (is_source(value)) {
    arguments.push_back(
        {slot, key, Source{value[0].get<std::string>(), value[1].get<int64_t>(), value[2].get<int64_t>()}});
  } else if (holds_tensors(value)) {
    for (const auto& item : value.items()) flatten(item.value(), slot, value.is_object() ? item.key() : key, arguments);
  } else if (const Array array = to_array(value)) {
    arguments.push_back({slot, key, array});
  } else if (value.is_null()) {
    arguments.push_back({slot, key, {}});
  } else {
    fail("the argument {} is neither tensors nor numbers", quote(slot));
  }
}

/// Spells the subscripts of `x[...]` as Python does, with a question mark for each that is a tensor.
void bind_subscripts(const Json& key, Invocation& call) {
  const auto spell = [&](const Json& index) {
    if (is_source(index)) flatten(index, "key", "", call.arguments);
    return is_source(index) ? "?" : index.is_null() ? "" : index.dump();
  };
  std::vector<std::string> subscripts;
  for (const Json& item : key.is_array() && !is_source(key) ? key : Json::array({key})) {
    std::string& subscript = subscripts.emplace_back();
    if (string_in(item, "class_name") == "__ellipsis__") {
      subscript = "...";
    } else if (item.is_object()) {
      for (const char* bound : {"start", "stop", "step"}) subscript += spell(field(item, bound)) + ":";
      subscript.pop_back();
    } else {
      subscript = item.is_null() ? "None" : spell(item);
    }
  }
  call.attrs["key"] = subscripts;
}

void bind_argument(std::string slot, const Json& value, const Layer& layer, Invocation& call) {
  if (layer.kind == Layer::Kind::function && (slot == "key" || slot == "slice_spec"))
    return bind_subscripts(value, call);
  if (slot == "inputs" || slot == "sequences" || slot == "query") slot = "x";
  if (holds_tensors(value)) return flatten(value, slot, "", call.arguments);
  // A list of masks may be all nulls.
  if (value.is_null() || (slot.ends_with("mask") && !to_array(value))) return;
  if (slot.ends_with("mask") && value.is_array()) return flatten(value, slot, "", call.arguments);
  call.attrs[slot] = to_attribute(value);
}

/// Keras 2 writes the first argument alone, and repeats the others, by name, beside each tensor in it.
Json split_first_argument(const Json& data, Json& others) {
  if (data.is_array() && data.size() >= 3 && data[0].is_string()) {
    if (data.size() > 3) others = data[3];
    return data[0] == "_CONSTANT_VALUE" ? data[2] : Json::array({data[0], data[1], data[2]});
  }
  if (!data.is_structured()) fail("its inputs are not described");
  Json first = data;
  for (Json& item : first) item = split_first_argument(item, others);
  return first;
}

Invocation parse_call(const Json& data, const Layer& layer, Version version) {
  Json positional = field(data, "args");
  Json named = field(data, "kwargs");
  if (version.major == 2) positional = Json::array({split_first_argument(data, named)});
  if (!positional.is_array() || !(named.is_object() || named.is_null())) fail("its inputs are not described");

  const std::vector<std::string_view> options = split_words(layer.lowering ? layer.lowering->options : "training mask");
  const bool is_variadic = layer.op == "Einsum";
  if (!is_variadic && positional.size() > options.size() + 1) fail("it is called with too many arguments");
  Invocation call;
  for (size_t i = 0; i < positional.size(); ++i)
    bind_argument(std::string(i == 0 || is_variadic ? "x" : options[i - 1]), positional[i], layer, call);
  for (const auto& item : named.items()) bind_argument(item.key(), item.value(), layer, call);
  // Keras 2 writes an argument only if it can tell its name.
  const std::string function = version.major == 2 ? Config(layer.op, layer.attrs, version).word("function", "") : "";
  const bool is_comparison = function == "__operators__.eq" || function == "__operators__.ne";
  if (function.ends_with("einsum") || (is_comparison && !named.contains("other"))) {
    unsupported(
        "Keras 2 has left the operands of {} out of the file, and cannot load it either; use {}, or write a SavedModel "
        "with model.export()",
        is_comparison ? "== or !=" : "tf.einsum",
        is_comparison ? "tf.equal or tf.not_equal" : "tf.matmul or EinsumDense");
  }
  if (version >= Version{3, 16} && named.contains("training") && named["training"].is_null())
    call.attrs["training"] = false;
  // These releases write the default into every call, and then let the mode of the run override it.
  const bool by_default = layer.op == "Pipeline" || (layer.lowering && is_augmentation(*layer.lowering));
  if (version.major == 3 && version < Version{3, 16} &&
      Config(layer.op, call.attrs, version).flag("training") == by_default)
    call.attrs.erase("training");
  return call;
}

class Parser {
 public:
  explicit Parser(Version version) : version_(version) {}

  std::shared_ptr<Layer> parse_root(const Json& object) {
    std::shared_ptr<Layer> root = parse_layer(object);
    if (root->kind != Layer::Kind::model || root->op == "Pipeline") {
      unsupported(
          "the model is of the class {}, whose code is not in the file; rebuild it as a Functional model, or write a "
          "SavedModel with model.export()",
          quote(root->op));
    }
    if (!missing_.empty()) refuse_missing();
    if (root->op == "Sequential") add_input(*root, object);
    return root;
  }

 private:
  std::shared_ptr<Layer> parse_layer(const Json& object) {
    const Json& id = field(object, "shared_object_id");
    if (const auto seen = shared_.find(id.dump()); seen != shared_.end()) return seen->second;
    auto layer = std::make_shared<Layer>();
    const Json& config = field(object, "config");
    layer->op = string_in(object, "class_name");
    layer->trainable = field(config, "trainable") != false;
    if (is_custom(object)) {
      note_missing(object, layer->op);
    } else if (layer->op == "Sequential" || layer->op == "Pipeline") {
      parse_sequential(config, *layer);
    } else if ((layer->op == "Functional" || layer->op == "Model") && config.contains("input_layers")) {
      parse_functional(config, *layer);
    } else if (layer->op == "InputLayer") {
      layer->kind = Layer::Kind::input;
      add_options(config, "", layer->attrs);
    } else if (layer->op == "TimeDistributed") {
      layer->kind = Layer::Kind::wrapper;
      layer->members.push_back(parse_member(field(config, "layer")));
      add_options({{"activity_regularizer", field(config, "activity_regularizer")}}, "", layer->attrs);
    } else {
      parse_leaf(object, *layer);
    }
    for (const Member& member : layer->members) layer->depth = std::max(layer->depth, member.layer->depth + 1);
    check_nesting(layer->depth, "models");
    if (!id.is_null()) shared_[id.dump()] = layer;
    return layer;
  }

  void parse_leaf(const Json& object, Layer& layer) {
    const Json& config = field(object, "config");
    const bool is_tensorflow = layer.op == "TFOpLambda" || layer.op == "SlicingOpLambda";
    // keras.ops has classes of the same names as some layers. All but a few layers say whether they are trainable.
    const bool is_layer = config.contains("trainable") || layer.op.starts_with("SpatialDropout") ||
                          layer.op == "Discretization" || layer.op == "HashedCrossing";
    const bool is_function = is_tensorflow || (version_.major == 3 && !is_layer);
    const std::string function = string_in(config, "function");
    layer.kind = is_function ? Layer::Kind::function : Layer::Kind::plain;
    layer.lowering = is_tensorflow ? find_tensorflow_function(function)
                     : is_function ? find_function(to_snake_case(layer.op))
                                   : find_layer(layer.op);
    if (!layer.lowering) return note_missing(object, is_tensorflow ? "tf." + function : layer.op);
    add_options(config, "", layer.attrs);
    if (is_tensorflow) layer.attrs.erase("dtype");
    if (layer.op == "Bidirectional") name_directions(layer.attrs);
    const Config options(layer.op, layer.attrs, version_);
    if (layer.lowering->weights && missing_.empty())
      layer.weights = with_adapter(options, layer.lowering->weights(options));
  }

  void add_options(const Json& config, const std::string& prefix, Attributes& attrs) {
    if (!config.is_object()) return;
    for (const auto& item : config.items()) {
      const std::string& key = item.key();
      const Json& value = item.value();
      if (value.is_null() || key == "name" || key.ends_with("_initializer")) continue;
      if (key == "cells" && value.is_array()) {
        for (size_t i = 0; i < value.size(); ++i) add_part(value[i], text("{}cells/{}", prefix, i), attrs);
      } else if (!value.contains("class_name")) {
        attrs[prefix + key] = to_attribute(value);
      } else if (key == "dtype") {
        attrs[prefix + key] = string_in(field(value, "config"), "name");
      } else if (key == "layer" || key == "backward_layer" || key == "cell" || key.ends_with("activation")) {
        add_part(value, prefix + key, attrs);
      } else if (key.ends_with("_regularizer") || key.ends_with("_constraint")) {
        add_formula(value, prefix + key, attrs);
      } else {
        attrs[prefix + key] = string_in(value, "class_name");
      }
    }
  }

  void add_part(const Json& object, const std::string& name, Attributes& attrs) {
    const std::string op = string_in(object, "class_name");
    const std::string function = op == "function" ? string_in(object, "config") : "";
    attrs[name] = function.empty() ? op : function;
    if (is_custom(object) || (function.empty() && !find_layer(op)))
      note_missing(object, std::get<std::string>(attrs[name]));
    add_options(field(object, "config"), name + "/", attrs);
    // The one function whose default differs from that of the activation of its name.
    const std::string module = string_in(object, "module");
    if (function == "gelu" && (module.starts_with("keras.ops") || module.starts_with("keras.src.ops")))
      attrs[name + "/approximate"] = true;
  }

  /// A custom one is named so that it cannot pass for Keras's own. Only training needs it.
  void add_formula(const Json& object, const std::string& name, Attributes& attrs) {
    const std::string op = string_in(object, "class_name");
    const std::string own = op == "function" ? string_in(object, "config") : op;
    attrs[name] = is_custom(object) || op == "function" ? "Custom>" + own : own;
    add_options(field(object, "config"), name + "/", attrs);
  }

  /// Keras 2 describes the backward layer only if it is not the mirror of the other.
  static void name_directions(Attributes& attrs) {
    const bool is_mirrored = !attrs.contains("backward_layer");
    const bool goes_backwards = Config("", attrs, {}).flag("layer/go_backwards");
    for (const auto& [name, value] : Attributes(attrs)) {
      if (name != "layer" && !name.starts_with("layer/")) continue;
      attrs["forward_" + name] = value;
      if (is_mirrored) attrs["backward_" + name] = value;
      attrs.erase(name);
    }
    if (is_mirrored) attrs["backward_layer/go_backwards"] = !goes_backwards;
  }

  static std::string name_of(const Json& object) {
    const std::string listed = string_in(object, "name");
    return listed.empty() ? string_in(field(object, "config"), "name") : listed;
  }

  Member parse_member(const Json& object) {
    const std::string name = name_of(object);
    if (name.empty()) fail("a layer has no name");
    try {
      Member member{name, parse_layer(object), {}};
      if (!missing_.empty()) return member;
      for (const Json& call : field(object, "inbound_nodes"))
        member.calls.push_back(parse_call(call, *member.layer, version_));
      return member;
    } catch (const Error& error) {
      throw error.within("layer " + quote(name));
    }
  }

  /// A chain that starts from the member without a name, which is its input.
  void parse_sequential(const Json& config, Layer& model) {
    model.kind = Layer::Kind::model;
    auto input = std::make_shared<Layer>();
    input->kind = Layer::Kind::input;
    model.members.push_back({"", input, {}});
    // Early files have the list alone.
    for (const Json& object : config.is_array() ? config : field(config, "layers")) {
      Member member = parse_member(object);
      if (member.layer->kind == Layer::Kind::input && model.members.size() == 1) {
        model.members[0] = std::move(member);
      } else {
        member.calls = {{{{"x", "", Source{model.members.back().name}}}, {}}};
        model.members.push_back(std::move(member));
      }
    }
    model.inputs = {{"x", "", Source{model.members.front().name}}};
    model.outputs = {{"x", "", Source{model.members.back().name}}};
  }

  /// Without an InputLayer, the input is described by the first layer, or by what the model was built for.
  void add_input(Layer& model, const Json& object) const {
    Member& input = model.members[0];
    if (!input.name.empty()) return;
    if (model.members.size() == 1) fail("the model has no layers");
    Member& first = model.members[1];
    input.name = first.name + "_input";
    model.inputs[0].value = first.calls[0].arguments[0].value = Source{input.name};
    const Layer* described = first.layer.get();
    if (described->kind == Layer::Kind::model && !described->members.empty())
      described = described->members[0].layer.get();
    for (const char* name : {"batch_shape", "batch_input_shape", "dtype"}) {
      if (const auto entry = described->attrs.find(name); entry != described->attrs.end())
        input.layer->attrs.insert(*entry);
    }
    for (const Json* shape :
         {&field(field(object, "config"), "build_input_shape"), &field(field(object, "build_config"), "input_shape")}) {
      if (shape->is_array()) input.layer->attrs.emplace("batch_input_shape", to_attribute(*shape));
    }
  }

  void parse_functional(const Json& config, Layer& model) {
    model.kind = Layer::Kind::model;
    for (const Json& object : field(config, "layers")) model.members.push_back(parse_member(object));
    flatten(field(config, "input_layers"), "x", "", model.inputs);
    flatten(field(config, "output_layers"), "x", "", model.outputs);
    renumber_calls(model);
  }

  /// A nested model may count the call that built it, which the file does not list. Keras 3 does so only where a
  /// Functional one gives an output; Keras 2 does so everywhere, for a model that was built on an input.
  void renumber_calls(Layer& model) const {
    std::multimap<std::string, Source*> uses;
    const auto note = [&](std::vector<Argument>& arguments) {
      for (Argument& argument : arguments) {
        if (auto* source = std::get_if<Source>(&argument.value)) uses.emplace(source->member, source);
      }
    };
    note(model.outputs);
    for (Member& member : model.members) {
      for (size_t i = 0; version_.major == 2 && i < member.calls.size(); ++i) note(member.calls[i].arguments);
    }
    for (const Member& member : model.members) {
      if (member.layer->kind != Layer::Kind::model || (version_.major == 3 && member.layer->op == "Sequential"))
        continue;
      const auto [first, end] = uses.equal_range(member.name);
      if (std::any_of(first, end, [](const auto& use) { return use.second->call <= 0; })) continue;
      for (auto use = first; use != end; ++use) --use->second->call;
    }
  }

  void note_missing(const Json& object, const std::string& op) { missing_.emplace(op, name_of(object)); }

  [[noreturn]] void refuse_missing() const {
    constexpr size_t kMostListed = 12;
    std::string list;
    size_t count = 0;
    for (const auto& [op, name] : missing_) {
      if (++count > kMostListed) break;
      list += text("{}{}{}", count > 1 ? ", " : "", quote(op), name.empty() ? "" : text(" (layer {})", quote(name)));
    }
    unsupported(
        "regraft does not implement {}{}, and never runs the Python of a Lambda or a custom layer; write a SavedModel "
        "with model.export(), which holds what they compute, and load that",
        list, count > kMostListed ? " and more" : "");
  }

  Version version_;
  std::map<std::string, std::shared_ptr<Layer>> shared_;
  /// The first layer of each class that has no lowering.
  std::map<std::string, std::string> missing_;
};

}  // namespace

Model parse_model(const std::string& json, Version version) {
  return {version, Parser(version).parse_root(parse_json(json))};
}

std::string release_in(const std::string& json) { return string_in(parse_json(json), "keras_version"); }

}  // namespace regraft::keras
