#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "formats/names.h"
#include "formats/tf/write/encode.h"

namespace regraft::tf {

using Names = std::vector<std::string>;

/// The name with each character that TensorFlow does not allow replaced.
std::string valid_name(std::string_view name);

/// The nodes of a graph or of a function, which name their outputs differently.
class NodeList {
 public:
  explicit NodeList(proto::GraphDef& graph) : nodes_(*graph.mutable_node()) {}
  /// The function's arguments must be there already.
  explicit NodeList(proto::FunctionDef& function);

  /// A valid name that nothing else has or will get.
  std::string reserve(std::string_view wanted) { return names_.claim_like(valid_name(wanted)); }
  /// Null unless a node of this name has been added.
  const proto::NodeDef* find(const std::string& name) const;

  /// Adds a node under a name that has been reserved.
  proto::NodeDef& add(const std::string& name, const std::string& op, const Names& inputs,
                      const Attributes& attrs = {});
  /// Adds a node under a new name, and returns its first output.
  std::string emit(std::string_view wanted, const std::string& op, const Names& inputs, const Attributes& attrs);
  std::string constant(std::string_view wanted, proto::TensorProto value);
  std::string identity(std::string_view wanted, const std::string& input, proto::DataType dtype);

  proto::NodeDef& last() { return *nodes_.Mutable(nodes_.size() - 1); }

  /// How another node names an output.
  std::string output(const std::string& name, std::string_view op, int index = 0) const;

 private:
  google::protobuf::RepeatedPtrField<proto::NodeDef>& nodes_;
  bool is_function_ = false;
  NameSet names_;
  std::unordered_map<std::string, const proto::NodeDef*> added_;
};

inline proto::AttrValue& attribute(proto::NodeDef& node, const std::string& name) {
  return (*node.mutable_attr())[name];
}

/// `node:0` for `node`, as signatures and collections want it.
std::string with_index(const std::string& output);

}  // namespace regraft::tf
