#pragma once

#include "formats/onnx/dialect.h"
#include "formats/onnx/write/storage.h"
#include "formats/raise.h"

namespace regraft::onnx {

/// The version of the standard domain that a model imports, or 0.
int standard_opset(const proto::ModelProto& model);

/// The ONNX files that a graph has nodes from, and what can be taken over from them.
class Sources {
 public:
  explicit Sources(const ir::Graph& graph);

  /// The newest that they import of the standard domain, or 0.
  int opset() const;

  /// Whether the node means the same in the target's opset. One that cannot be converted either needs its own.
  bool keeps(const ir::Node& node, raising::Target& target) const;

  /// A model with an empty graph: the metadata of the first source, and the imports and functions that `prepared`
  /// needs.
  ExportedModel start_model(const ir::Graph& prepared, int opset) const;

 private:
  /// False if a function of an earlier source has the same name and another meaning.
  bool can_keep_functions(const proto::ModelProto& model, int opset) const;

  std::vector<const proto::ModelProto*> models_;
};

}  // namespace regraft::onnx
