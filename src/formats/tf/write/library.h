#pragma once

#include <map>
#include <set>

#include "formats/tf/write/node_list.h"

namespace regraft::tf {

/// The functions of a file being written. Those of different source files may have had one name.
class Library {
 public:
  explicit Library(proto::GraphDef& graph) : graph_(graph) {}

  /// A function with nothing but a new name.
  proto::FunctionDef& add(const std::string& wanted);

  /// Copies in the functions that a node of `source` uses, and gives it their names here.
  void adopt_functions(proto::NodeDef& node, const proto::FunctionDefLibrary& source);

 private:
  /// A name that is not that of a function comes back as it is.
  std::string adopt(const std::string& name, const proto::FunctionDefLibrary& source);

  proto::GraphDef& graph_;
  std::set<std::string> names_;
  std::map<const proto::FunctionDefLibrary*, std::map<std::string, const proto::FunctionDef*>> sources_;
  std::map<const proto::FunctionDef*, std::string> adopted_;
};

/// These return the argument's name.
std::string add_argument(proto::FunctionDef& function, const Type& type);
std::string add_resource_argument(proto::FunctionDef& function, const Type& contents);
/// `value` names a tensor in the function.
void add_result(proto::FunctionDef& function, NodeList& nodes, const std::string& value, proto::DataType dtype);

}  // namespace regraft::tf
