#include "formats/keras/dialect.h"

#include <algorithm>

#include "formats/keras/lower/table.h"
#include "regraft/message.h"

namespace regraft::keras {
namespace {

/// Options that any layer may have, and that Call or training deals with, or that change no result.
bool is_common(std::string_view option) {
  constexpr std::string_view kCommon[] = {"x",        "name", "function",     "trainable",
                                          "training", "seed", "dtype",        "batch_input_shape",
                                          "autocast", "runs", "may_be_shared"};
  return std::ranges::count(kCommon, option) > 0 || option.ends_with("_regularizer") || option.ends_with("_constraint");
}

/// An option that is unknown and switched on belongs to a later Keras, or to a custom class of a familiar name.
std::optional<std::string> check_option(const ir::Node& node, const std::string& name, const Attribute& value) {
  const size_t slash = name.rfind('/');
  const std::string_view option = std::string_view{name}.substr(slash + 1);
  const Lowering* row = signature_of(node).lowering;
  if (slash != std::string::npos) {
    const auto owner = node.attrs.find(name.substr(0, slash));
    const auto* op = owner == node.attrs.end() ? nullptr : std::get_if<std::string>(&owner->second);
    row = op ? find_layer(*op) : nullptr;
  }
  const auto* word = std::get_if<std::string>(&value);
  if (option.ends_with("activation") && word && !find_activation(*word))
    return text("the activation {} is not one of Keras's own; write a SavedModel with model.export()", quote(*word));
  if (!row || value == Attribute(false) || is_common(option) || row->has_option(option)) return std::nullopt;
  if (option == "stateful")
    return "a stateful layer is not supported; to start each run from zeros, remove the attribute 'stateful'";
  return text("the option {} is not supported; if the layer is a custom one, write a SavedModel with model.export()",
              quote(name));
}

}  // namespace

Tensors KerasDialect::lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const {
  if (const std::optional<std::string> reason = obstacle(node)) unsupported("{}", *reason);
  if (node.attrs.contains("may_be_shared")) {
    lowerer.note(text("{} trains apart from an equal layer of its name; if they were one, save the model as .keras",
                      node.describe()));
  }
  return signature_of(node).lowering->lower(Call(config_of(node), signature_of(node), node, inputs, lowerer));
}

std::optional<std::string> KerasDialect::obstacle(const ir::Node& node) const {
  if (node.role != ir::Role::computed) return std::nullopt;
  if (is_layer(node, {"StringLookup", "TextVectorization"})) return std::string(kNoStrings);
  for (const auto& [name, value] : node.attrs) {
    if (std::optional<std::string> reason = check_option(node, name, value)) return reason;
  }
  return std::nullopt;
}

bool KerasDialect::differentiable(const ir::Node& node, size_t input) const {
  return signature_of(node).lowering->differentiable.contains(input);
}

void KerasDialect::restate_shapes(ir::Node& node) const {
  const char* option = width_option(node);
  const std::shared_ptr<Cell> kernel = option ? input_named(node, "kernel")->producer().cell : nullptr;
  if (!kernel || kernel->read().rank() == 0) return;
  // The adapter was one for the old kernel.
  if (node.attrs[option] != Attribute(kernel->read().shape().back())) node.attrs.erase("lora_rank");
  node.attrs[option] = kernel->read().shape().back();
}

std::vector<std::pair<Tensor, double>> KerasDialect::momenta_of(const ir::Node& node) const {
  const Tensor mean = is_layer(node, {"BatchNormalization"}) ? input_named(node, "moving_mean") : Tensor();
  if (!mean) return {};
  const Config config = config_of(node);
  return {
      {mean, config.flag("training", true) && config.flag("trainable", true) ? config.number("momentum", 0.99) : 1}};
}

bool is_keras(const ir::Node& node) { return node.dialect && node.dialect->name() == "keras"; }

bool is_layer(const ir::Node& node, std::initializer_list<std::string_view> classes) {
  return is_keras(node) && std::ranges::count(classes, node.op) > 0 && !signature_of(node).is_function;
}

const Signature& signature_of(const ir::Node& node) { return *static_cast<const Signature*>(node.extra.get()); }

Config config_of(const ir::Node& node) {
  const Version version = static_cast<const KerasDialect&>(*node.dialect).version();
  if (!node.extra) return {node.op, node.attrs, version};
  return {node.op, node.attrs, version, signature_of(node).arguments};
}

const char* width_option(const ir::Node& node) {
  return is_layer(node, {"Dense"}) ? "units" : is_layer(node, {"Conv1D", "Conv2D", "Conv3D"}) ? "filters" : nullptr;
}

Tensor input_named(const ir::Node& node, std::string_view slot) {
  const std::vector<std::string>& slots = signature_of(node).slots;
  const auto found = std::ranges::find(slots, slot);
  return found == slots.end() ? Tensor() : node.input(found - slots.begin());
}

}  // namespace regraft::keras
