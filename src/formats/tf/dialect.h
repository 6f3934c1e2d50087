#pragma once

#include <string>

#include "formats/tf/model_file.h"
#include "ir/edit_rules.h"
#include "nn/linear.h"
#include "nn/regularization.h"

namespace regraft::tf {

/// The meaning of the nodes from one TensorFlow file.
class TfDialect final : public FileDialect, public ops::TrainingRules, public ops::LayerRules, public EditRules {
 public:
  using FileDialect::FileDialect;

  Tensors lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const override;
  std::optional<std::string> obstacle(const ir::Node& node) const override;
  bool differentiable(const ir::Node& node, size_t input) const override;
  bool has_own_mode(const ir::Node& node) const override;
  void restructure(ir::Graph& snapshot) const override;
  void rescope(ir::Node& node, const std::string& prefix) const override;

  NodeKind kind_of(const ir::Node& node) const override;
  std::optional<LinearLayer> as_linear(const ir::Node& node) const override;
  std::optional<BatchNormLayer> as_batch_norm(const ir::Node& node) const override;
  std::vector<ops::Product> products_of(const ir::Node& node) const override;
  size_t updated_inputs(const ir::Node& node) const override;
  void restate_shapes(ir::Node& node) const override;
  bool names_tensors_by_node() const override { return true; }
  bool is_default(const ir::Node& node) const override { return node.op == "PlaceholderWithDefault"; }
  bool moves_pixels(const ir::Node& node) const override;
  std::optional<int64_t> concatenation_axis(const ir::Node& node) const override;

  ops::TrainingTerms terms_of(const ir::Node& node) const override;
  /// A file's functions keep their masks to themselves.
  Tensor mask_of(Tensor /*output*/) const override { return {}; }
  std::vector<std::pair<Tensor, double>> momenta_of(const ir::Node& node) const override;
};

}  // namespace regraft::tf
