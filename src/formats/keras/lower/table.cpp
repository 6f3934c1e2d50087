#include "formats/keras/lower/table.h"

#include <algorithm>

namespace regraft::keras {

using Index = LoweringIndex<Lowering>;

bool Lowering::has_option(std::string_view name) const { return std::ranges::count(split_words(options), name) > 0; }

const Lowering* find_layer(std::string_view name) {
  static const Index layers{activation_layers(),    attention_layers(), convolution_layers(),
                            core_layers(),          merging_layers(),   normalization_layers(),
                            preprocessing_layers(), recurrent_layers(), regularization_layers(),
                            reshaping_layers(),     category_layers(),  spectrogram_layers()};
  return layers.find(name);
}

const Lowering* find_function(std::string_view name) {
  static const Index functions{activation_functions(), array_functions(), math_functions()};
  return functions.find(name);
}

const Lowering* find_tensorflow_function(std::string_view path) {
  // In other modules, such as tf.strings or tf.image, the same names mean other things.
  for (const std::string_view module : {"compat.v1.", "__operators__.", "math.", "nn.", "linalg."}) {
    if (path.starts_with(module)) path.remove_prefix(module.size());
  }
  return find_function(path);
}

const Lowering* find_activation(std::string_view name) {
  static const Index activations{activation_functions(), activation_layers()};
  return name == "Activation" ? nullptr : activations.find(name);
}

}  // namespace regraft::keras
