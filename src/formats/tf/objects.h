#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/tf/model_file.h"
#include "formats/tf/record.h"
#include "ir/graph.h"

// The Python objects of a SavedModel of TensorFlow 2. They go by their ids, and an id that stands for none is -1.
namespace regraft::tf {

/// A tensor among a function's arguments or results.
struct Spec {
  /// The keys and the positions that lead to it, with underscores between them. Positions count from 1.
  std::string path;
  const proto::TensorSpecProto* tensor;
};

/// The tensors of a structure, in the order in which a function takes or gives them.
std::vector<Spec> flatten(const proto::StructuredValue& structure);

/// One trace of a `tf.function`.
struct Concrete {
  std::string name;
  const proto::SavedConcreteFunction* saved;
  /// Its argument `training`, if that was a Python boolean.
  std::optional<bool> training;
};

class Objects {
 public:
  static constexpr int kRoot = 0;

  /// The variables must have been restored, as their keys tell which object each node is.
  Objects(const ModelFile& file, const ir::Graph& graph);

  int count() const { return saved_.nodes_size(); }
  /// An empty one for a bad id.
  const proto::SavedObject& operator[](int id) const;
  int child(int id, std::string_view name) const;
  std::vector<int> children(int id) const;
  /// The object and all that it holds, the nearest first.
  std::vector<int> descendants(int id) const;

  /// The node of a variable, a constant or a table of numbers. Empty for any other object.
  std::string node_of(int id) const;
  /// The node that the checkpoint restores a variable into. That is another for a variable of Keras 3.
  std::string restored_node_of(int id) const { return restored_.contains(id) ? restored_.at(id) : ""; }
  /// The objects that the function's last arguments stand for.
  std::vector<int> bound_inputs(const std::string& function) const;
  /// Nothing if it uses an object that has no node, such as a table of strings.
  std::optional<SavedFunction> bind(const std::string& function) const;
  std::vector<Concrete> traces_of(int function) const;

  /// By id. A model's list of trainable variables overrules their own flags, which freezing a layer leaves as they
  /// were.
  std::vector<bool> trainable() const;

 private:
  const proto::SavedObjectGraph& saved_;
  std::map<int, std::string> nodes_;
  std::map<int, std::string> restored_;
};

}  // namespace regraft::tf
