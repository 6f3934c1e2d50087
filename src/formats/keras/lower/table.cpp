#include "formats/keras/lower/table.h"

#include <algorithm>
#include <unordered_map>

namespace regraft::keras {
namespace {

class Index {
 public:
  Index(std::initializer_list<Lowerings> families) {
    for (const Lowerings family : families) {
      for (const Lowering& row : family) {
        for (const std::string_view name : split_words(row.names)) {
          if (!rows_.emplace(name, &row).second) fail("{} has two lowerings", name);
        }
      }
    }
  }

  const Lowering* operator[](std::string_view name) const {
    const auto entry = rows_.find(name);
    return entry == rows_.end() ? nullptr : entry->second;
  }

 private:
  std::unordered_map<std::string_view, const Lowering*> rows_;
};

}  // namespace

bool Lowering::has_option(std::string_view name) const { return std::ranges::count(split_words(options), name) > 0; }

std::vector<std::string_view> split_words(std::string_view words) {
  std::vector<std::string_view> parts;
  while (!words.empty()) {
    parts.push_back(words.substr(0, words.find(' ')));
    words.remove_prefix(std::min(parts.back().size() + 1, words.size()));
  }
  return parts;
}

const Lowering* find_layer(std::string_view name) {
  static const Index layers{activation_layers(), attention_layers(),      convolution_layers(), core_layers(),
                            merging_layers(),    normalization_layers(),  pooling_layers(),     preprocessing_layers(),
                            recurrent_layers(),  regularization_layers(), reshaping_layers()};
  return layers[name];
}

const Lowering* find_function(std::string_view name) {
  static const Index functions{activation_functions(), array_functions(), math_functions()};
  return functions[name];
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
  return name == "Activation" ? nullptr : activations[name];
}

}  // namespace regraft::keras
