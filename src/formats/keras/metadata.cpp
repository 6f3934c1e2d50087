#include "formats/keras/metadata.h"

#include "formats/keras/json.h"

namespace regraft::keras {
namespace {

/// A function goes by its name alone.
ops::Formula formula_of(const Json& object) {
  ops::Formula formula{object.is_string() ? object.get<std::string>() : string_in(object, "class_name")};
  const Json& config = field(object, "config");
  for (auto option = config.begin(); config.is_object() && option != config.end(); ++option) {
    if (!option->is_null()) formula.options[option.key()] = to_attribute(*option);
  }
  return formula;
}

}  // namespace

void read_metadata(const SavedLayer& layer, LayerSettings& record) {
  const Json description = parse_json(layer.description);
  const Json& config = field(description, "config");
  record.has_activity_regularizer |= !field(description, "activity_regularizer").is_null();
  record.has_mask |= string_in(description, "class_name") == "Masking" || field(config, "mask_zero") == true;
  for (const auto& [name, node] : layer.variables) {
    if (field(description, "trainable") == false) record.frozen.insert(node);
    if (const Json& momentum = field(config, "momentum"); name == "moving_mean" && momentum.is_number())
      record.momenta[node] = momentum.get<double>();
    // The options of `recurrent_kernel` start with `recurrent`, and so on.
    const std::string stem = name.substr(0, name.rfind("_kernel"));
    if (const Json& constraint = field(config, (stem + "_constraint").c_str()); !constraint.is_null())
      record.constraints[node] = formula_of(constraint);
    if (const Json& regularizer = field(config, (stem + "_regularizer").c_str()); !regularizer.is_null())
      record.regularizers[node] = formula_of(regularizer);
  }
}

}  // namespace regraft::keras
