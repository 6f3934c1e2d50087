#pragma once

#include "cli/examples.h"

// The losses that `regraft train` attaches to a model, by name.
namespace regraft::cli {

bool is_known_loss(const std::string& name);

class Objective {
 public:
  /// Adds an input for the labels, to suit those of `examples`, and the loss of `output` against it.
  Objective(const TrainArguments& arguments, Tensor output, const Examples& examples);

  Tensor loss() const { return loss_; }
  const NamedTensors& metrics() const { return metrics_; }

  /// Moves the labels among the arrays, in the form that the loss takes.
  void feed_labels(Examples& examples) const;

 private:
  Array conformed(const Array& labels) const;

  Tensor output_;
  /// Set for softmax cross-entropy.
  std::optional<int64_t> class_axis_;
  std::vector<std::string> classes_;
  Tensor labels_;
  Tensor loss_;
  NamedTensors metrics_;
};

}  // namespace regraft::cli
