#pragma once

#include <map>

#include "formats/tf/schema/model.pb.h"
#include "formats/tf/write/node_list.h"

namespace regraft::tf {

/// What the object graph must say of a `tf.custom_gradient`.
struct RegisteredGradient {
  std::string function;
  /// Without its bound inputs.
  proto::SavedConcreteFunction saved = {};
  /// Those, each as the names of a function and of a tensor in it.
  std::vector<std::pair<std::string, std::string>> captures = {};
};

/// The functions of a file being written. Those of different source files may have had one name.
class Library {
 public:
  /// A file without objects cannot hold custom gradients.
  Library(proto::GraphDef& graph, bool has_objects) : graph_(graph), has_objects_(has_objects) {}

  /// A function with nothing but a new name.
  proto::FunctionDef& add(const std::string& wanted);

  /// Copies in the functions that a node of `source` uses, and gives it their names here.
  void adopt_functions(proto::NodeDef& node, const proto::MetaGraphDef& source);

  /// Returns the `_gradient_op_type` that asks for it.
  std::string add_gradient(RegisteredGradient gradient);
  const std::vector<RegisteredGradient>& gradients() const { return gradients_; }

 private:
  /// A name that is not that of a function comes back as it is.
  std::string adopt(const std::string& name, const proto::MetaGraphDef& source);
  /// For a node of the function that `source` calls `function`.
  void adopt_gradient(proto::NodeDef& node, const std::string& function, const proto::MetaGraphDef& source);

  proto::GraphDef& graph_;
  bool has_objects_;
  std::vector<RegisteredGradient> gradients_;
  NameSet names_;
  std::map<const proto::MetaGraphDef*, std::map<std::string, const proto::FunctionDef*>> sources_;
  std::map<const proto::FunctionDef*, std::string> adopted_;
};

void describe(proto::StructuredValue& value, const std::string& name, const Type& type);

/// These return the argument's name.
std::string add_argument(proto::FunctionDef& function, const Type& type);
std::string add_resource_argument(proto::FunctionDef& function, const Type& contents);
/// `value` names a tensor in the function.
void add_result(proto::FunctionDef& function, NodeList& nodes, const std::string& value, proto::DataType dtype);

}  // namespace regraft::tf
