#pragma once

#include <functional>

#include "formats/tf/write/graph_writer.h"
#include "formats/tf/write/signatures.h"

// The steps that the kinds of file share.
namespace regraft::tf {

struct Variable {
  const ir::Node* leaf;
  /// Of its node.
  std::string name;
  /// In the checkpoint.
  std::string key;
};

/// What the outputs that are to be saved are computed by.
ir::Nodes nodes_needed(const ir::Graph& graph, const SaveOptions& options);

/// A graph prepared for TensorFlow, and the file that is made of it.
struct MetaGraphBuilder {
  /// `others` are signatures to be written beside the interface that the options give.
  MetaGraphBuilder(ir::Graph& source, const SaveOptions& options, Storage storage,
                   const std::function<bool(const ir::Node&)>& keeps, const std::vector<Signature>& others = {},
                   bool has_objects = false);

  /// Among `nodes`.
  ir::Nodes variable_leaves() const;
  /// Names each variable's node as its user knows it.
  std::vector<Variable> name_variables();
  /// Writes `nodes` into the main graph.
  void write_nodes();

  /// Adds initializers, a saver, the collections of variables, and the values to the checkpoint.
  void add_saver(const std::vector<Variable>& variables);
  /// Carries over the collections of the files that the nodes came from, with the contexts of loops and branches.
  void add_collections();
  /// The names are those of the inputs and the outputs, in order.
  void add_signature(const Signature& signature, const Names& inputs, const Names& outputs);

  std::shared_ptr<ir::Graph> graph;
  /// In the tensors of `graph`, whose own interface comes first.
  std::vector<Signature> signatures;
  /// Those of the graph that are to be written.
  ir::Nodes nodes;
  std::string scope_prefix;

  Model model;
  NodeList list{*model.meta_graph.mutable_graph_def()};
  Library library;
  GraphWriter writer;
};

}  // namespace regraft::tf
