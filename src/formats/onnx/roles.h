#pragma once

#include "ir/graph.h"

namespace regraft::onnx {

namespace proto {
class TensorProto;
}

/// An ONNX file does not say which of its tensors were trained. This tells from how each stored tensor of the main
/// graph is used, and makes it a weight or state where that is plain.
void assign_roles(const ir::Graph& graph);

/// Writes down the role of a stored tensor that did not come from ONNX, and what else training needs of it, for
/// `assign_roles` to find.
void record_role(const ir::Node& leaf, proto::TensorProto& tensor);

}  // namespace regraft::onnx
