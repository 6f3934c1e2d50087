#pragma once

#include <map>

#include "cli/dataset.h"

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
  /// Of the output, with a rank for one that has none.
  Dims output_dims() const;
  int choose_class_axis(const Array& labels) const;
  void number_classes(std::vector<std::string> classes);
  Array conformed(const Examples& examples) const;
  Array as_classes(const Array& labels) const;
  void check_range(const Array& labels) const;

  std::string name_;
  Tensor output_;
  /// Set for softmax cross-entropy.
  std::optional<int> class_axis_;
  std::optional<int64_t> ignore_index_;
  /// For labels that are words or folders.
  std::map<std::string, int64_t> numbers_;
  Tensor labels_;
  Tensor loss_;
  NamedTensors metrics_;
};

}  // namespace regraft::cli
