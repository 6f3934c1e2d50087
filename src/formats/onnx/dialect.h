#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/node.h"
#include "nn/regularization.h"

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

class OnnxDialect : public Dialect, public ops::TrainingRules {
 public:
  OnnxDialect(std::string path, std::shared_ptr<const proto::ModelProto> model)
      : path_(std::move(path)), model_(std::move(model)) {}

  /// The whole file, unknown fields included, less the elements of the main graph's dense initializers and Constant
  /// tensors, which their cells hold.
  const proto::ModelProto& model() const { return *model_; }

  std::string_view name() const override { return "onnx"; }
  const std::string& file() const override { return path_; }
  Tensors lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const override;
  std::optional<std::string> obstacle(const ir::Node& node) const override;
  bool differentiable(const ir::Node& node, size_t input) const override;
  bool passes_straight_through(const ir::Node& node, size_t input) const override;
  bool has_own_mode(const ir::Node& node) const override;

  ops::TrainingTerms terms_of(const ir::Node& /*node*/) const override { return {}; }
  Tensor mask_of(Tensor /*output*/) const override { return {}; }
  std::vector<std::pair<Tensor, double>> momenta_of(const ir::Node& node) const override;

 private:
  std::string path_;
  std::shared_ptr<const proto::ModelProto> model_;
};

}  // namespace regraft::onnx
