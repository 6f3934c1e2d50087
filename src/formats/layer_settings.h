#pragma once

#include <map>
#include <set>
#include <string>

#include "nn/regularization.h"

// One format may hold descriptions of layers in another's terms, as a SavedModel does in those of Keras 2.
namespace regraft {

struct SavedLayer {
  std::string description;
  /// The nodes of its own variables, by the names of its attributes.
  std::map<std::string, std::string> variables;
};

/// What the descriptions say about training. Variables go by their nodes.
struct LayerSettings {
  /// By the moving mean.
  std::map<std::string, double> momenta;
  std::set<std::string> frozen;
  std::map<std::string, ops::Formula> constraints;
  /// They count only where the file has no functions for its penalties.
  std::map<std::string, ops::Formula> regularizers;
  bool has_activity_regularizer = false;
  bool has_mask = false;
};

}  // namespace regraft
