#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/layer_settings.h"

// What a SavedModel of TensorFlow 2 says about training. Nodes go by the names that the file's main graph gives them.
namespace regraft::tf {

struct SavedFunction {
  std::string name;
  /// The variables and constants that follow its own arguments.
  std::vector<std::string> captures;
};

/// The model as it was traced for one mode. It can take the place of the signature's call.
struct Trace {
  SavedFunction function;
  /// For each of its arguments, an input of that call.
  std::vector<size_t> arguments;
  /// For each output of that call, one of its results.
  std::vector<size_t> results;
  /// The results from here on are penalties, such as those of activity regularisers.
  size_t first_loss;
  bool has_losses;
};

struct TrainingRecord : LayerSettings {
  /// The node that computes the signature's outputs.
  std::string call;
  std::optional<Trace> training;
  std::optional<Trace> inference;
  /// Each computes a penalty from weights alone.
  std::vector<SavedFunction> penalties;
  /// For a signature without `training`: by the name of a layer that draws random numbers, its function for training.
  std::map<std::string, std::string> dropouts;

  bool is_of_keras3 = false;
  bool is_description_damaged = false;
};

}  // namespace regraft::tf
