#pragma once

#include <memory>
#include <string>

#include "ir/dialect.h"
#include "nn/regularization.h"

namespace regraft::tf {

struct ModelFile;

namespace proto {
class NodeDef;
}

/// The meaning of the nodes from one TensorFlow file.
class TfDialect final : public Dialect, public ops::TrainingRules {
 public:
  TfDialect(std::string file, std::shared_ptr<const ModelFile> model)
      : file_(std::move(file)), model_(std::move(model)) {}

  const ModelFile& model() const { return *model_; }

  std::string_view name() const override { return "tf"; }
  const std::string& file() const override { return file_; }
  Tensors lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const override;
  std::optional<std::string> obstacle(const ir::Node& node) const override;
  bool differentiable(const ir::Node& node, size_t input) const override;
  bool has_own_mode(const ir::Node& node) const override;
  void restructure(ir::Graph& snapshot) const override;
  void rescope(ir::Node& node, const std::string& prefix) const override;

  ops::TrainingTerms terms_of(const ir::Node& node) const override;
  /// A file's functions keep their masks to themselves.
  Tensor mask_of(Tensor /*output*/) const override { return {}; }
  std::vector<std::pair<Tensor, double>> momenta_of(const ir::Node& node) const override;

 private:
  std::string file_;
  std::shared_ptr<const ModelFile> model_;
};

/// The file that a node of this dialect came from.
const ModelFile& model_of(const ir::Node& node);
/// The node as that file has it. Null for a node of another dialect, or for one that the file only implies.
const proto::NodeDef* node_def_of(const ir::Node& node);

}  // namespace regraft::tf
