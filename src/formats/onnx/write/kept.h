#pragma once

#include <map>

#include "formats/names.h"
#include "formats/onnx/write/storage.h"
#include "ir/graph.h"

// What a message that is copied from its source needs, to be right in its new file.
namespace regraft::onnx {

/// The values of the tensors that some nodes of one file hold in attributes, subgraphs and functions, and that the file
/// kept as external data.
class ExternalValues {
 public:
  explicit ExternalValues(const ir::Nodes& nodes);

  /// Gives those in a copied message their values.
  void fill_in(proto::NodeProto& node, ExportedModel& exported) const;

 private:
  void gather(const ir::Node& node, std::unordered_set<const ir::Graph*>& seen);
  void fill_in(proto::TensorProto& tensor, ExportedModel& exported) const;

  /// By where they were.
  std::map<std::string, Array> values_;
};

/// Gives a copied message the attributes that its node has now. Those that were not edited stay as they are.
void update_attributes(const ir::Node& node, proto::NodeProto& message, ExportedModel& exported);

/// For a node that was inlined from a function: writes out the attributes that it took from the call.
void resolve_references(const ir::Node& node, proto::NodeProto& message, ExportedModel& exported);

/// Makes the subgraphs of a copied node read their captures under these names, in the order of `captures_of`, and
/// renames what they define under a name that the main graph has.
void rebind_subgraphs(proto::NodeProto& node, const std::vector<std::string>& captures, NameSet& outer_names);

}  // namespace regraft::onnx
