#pragma once

#include <memory>
#include <string>

#include "graph/dialect.h"

namespace regraft::tf {

namespace proto {
class MetaGraphDef;
}

/// The meaning of the nodes from one TensorFlow file. The `extra` of each is its NodeDef, within `meta_graph()`.
class TfDialect final : public Dialect {
 public:
  TfDialect(std::string file, std::shared_ptr<const proto::MetaGraphDef> meta_graph)
      : file_(std::move(file)), meta_graph_(std::move(meta_graph)) {}

  /// The file as it was parsed, less the elements of the constants that have moved into cells.
  const proto::MetaGraphDef& meta_graph() const { return *meta_graph_; }

  std::string_view name() const override { return "tf"; }
  const std::string& file() const override { return file_; }
  Tensors lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const override;
  std::optional<std::string> obstacle(const ir::Node& node) const override;
  bool differentiable(const ir::Node& node, size_t input) const override;
  void restructure(ir::Graph& snapshot) const override;
  void rescope(ir::Node& node, const std::string& prefix) const override;

 private:
  std::string file_;
  std::shared_ptr<const proto::MetaGraphDef> meta_graph_;
};

}  // namespace regraft::tf
