#pragma once

#include <string>
#include <vector>

#include "formats/keras/config.h"
#include "formats/keras/signature.h"
#include "ir/node.h"
#include "nn/added_losses.h"
#include "nn/linear.h"
#include "nn/regularization.h"

namespace regraft::keras {

struct Model;

class KerasDialect final : public Dialect,
                           public ops::TrainingRules,
                           public ops::AddedLossRules,
                           public ops::LayerRules {
 public:
  KerasDialect(std::string file, Version version, std::shared_ptr<const Model> model)
      : file_(std::move(file)), version_(version), model_(std::move(model)) {}

  std::string_view name() const override { return "keras"; }
  const std::string& file() const override { return file_; }
  Version version() const { return version_; }
  /// As the file has it, but for the values of the weights.
  const std::shared_ptr<const Model>& model() const { return model_; }

  Tensors lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const override;
  std::optional<std::string> obstacle(const ir::Node& node) const override;
  bool differentiable(const ir::Node& node, size_t input) const override;
  std::optional<LinearLayer> as_linear(const ir::Node& node) const override;
  std::optional<BatchNormLayer> as_batch_norm(const ir::Node& node) const override;
  std::vector<ops::Product> products_of(const ir::Node& node) const override;
  void restate_shapes(ir::Node& node) const override;
  ops::TrainingTerms terms_of(const ir::Node& node) const override;
  bool adds_loss(const ir::Node& node) const override;
  Tensor mask_of(Tensor output) const override;
  std::vector<std::pair<Tensor, double>> momenta_of(const ir::Node& node) const override;

 private:
  std::string file_;
  Version version_;
  std::shared_ptr<const Model> model_;
};

bool is_keras(const ir::Node& node);
/// Whether the node is a call of one of these layers.
bool is_layer(const ir::Node& node, std::initializer_list<std::string_view> classes);

// For the nodes of this dialect that are not inputs.

const Signature& signature_of(const ir::Node& node);
Config config_of(const ir::Node& node);
/// The option that repeats the last size of the layer's kernel and bias, or null.
const char* width_option(const ir::Node& node);
/// The first input in this slot, or null.
Tensor input_named(const ir::Node& node, std::string_view slot);

}  // namespace regraft::keras
