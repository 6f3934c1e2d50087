#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/onnx/record.h"
#include "ir/edit_rules.h"
#include "nn/linear.h"
#include "nn/regularization.h"

namespace regraft::onnx {

class OnnxDialect : public Dialect, public ops::TrainingRules, public ops::LayerRules, public EditRules {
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

  NodeKind kind_of(const ir::Node& node) const override;
  std::optional<LinearLayer> as_linear(const ir::Node& node) const override;
  std::optional<BatchNormLayer> as_batch_norm(const ir::Node& node) const override;
  std::vector<ops::Product> products_of(const ir::Node& node) const override;
  std::optional<ops::StoredLevels> levels_of(const ir::Node& node) const override;
  std::string module_name(const ir::Node& node) const override;
  void adapt_attributes(const ir::Node& node, Attributes& attrs) const override;
  bool is_needless_node(const ir::Node& leaf) const override { return is_standard(leaf, "Constant"); }
  bool has_own_form(const ir::Node& node) const override { return node.op == "ZipMap"; }
  std::optional<int64_t> concatenation_axis(const ir::Node& node) const override;
  std::optional<ir::Operation> with_bias(const ir::Node& product) const override;

  ops::TrainingTerms terms_of(const ir::Node& /*node*/) const override { return {}; }
  Tensor mask_of(Tensor /*output*/) const override { return {}; }
  std::vector<std::pair<Tensor, double>> momenta_of(const ir::Node& node) const override;

 private:
  std::string path_;
  std::shared_ptr<const proto::ModelProto> model_;
};

/// The model that an ONNX node was read from.
inline const proto::ModelProto& model_of(const ir::Node& node) {
  return static_cast<const OnnxDialect&>(*node.dialect).model();
}

}  // namespace regraft::onnx
