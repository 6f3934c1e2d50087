#pragma once

#include <string>
#include <vector>

#include "ir/node.h"

// What a node remembers of its ONNX file.
namespace regraft::onnx {

namespace proto {
class ModelProto;
class NodeProto;
class SparseTensorProto;
class TensorProto;
class ValueInfoProto;
}  // namespace proto

/// The ops of the leaves that a file does not have as nodes.
inline constexpr std::string_view kInputOp = "Input";
inline constexpr std::string_view kInitializerOp = "Initializer";

/// What a value is, apart from its Type, in which all but the first are lists.
enum class Container : uint8_t { tensor, sequence, optional_tensor, optional_sequence };

constexpr bool is_optional(Container container) { return container >= Container::optional_tensor; }

/// The `extra` of every ONNX node.
struct Record {
  /// Empty for the standard ops.
  std::string domain = {};
  /// The version of the domain that the model or the function imports, or 0 if it does not.
  int64_t opset = 0;
  /// The node calls a local function, whose body is its one region. The call's attributes are filled into the body.
  bool is_call = false;
  /// Why the node could only be read in part, if so.
  std::string obstacle = {};
  /// What the first input is. For an `Optional` without one, what it would be.
  Container operand = Container::tensor;
  /// What the first outputs are. The others are tensors.
  std::vector<Container> results = {};
  /// As they were read, which tells the writer what has been edited. Left empty for a Constant.
  Attributes attrs = {};
  /// The file has this stored tensor and another as one, only because they are equal; see formats/onnx/merged.h.
  bool was_merged = false;

  // The messages that the node was read from. They lie in OnnxDialect::model().
  const proto::NodeProto* node = nullptr;
  const proto::ValueInfoProto* input = nullptr;
  const proto::TensorProto* initializer = nullptr;
  const proto::SparseTensorProto* sparse_initializer = nullptr;
};

/// Null for a node of another dialect.
const Record* record_of(const ir::Node& node);
/// What its file says that a tensor holds. For one from elsewhere, `Container::tensor`.
Container recorded_container(Tensor tensor);

/// Whether the node is this op of the standard domain.
bool is_standard(const ir::Node& node, std::string_view op);

}  // namespace regraft::onnx
