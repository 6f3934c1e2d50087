#pragma once

#include <unordered_map>

#include "formats/tf/write/kept.h"
#include "formats/tf/write/library.h"
#include "ir/graph.h"

namespace regraft::tf {

/// Writes nodes that `prepare_export` left: kept ones, standard ops, leaves and control flow.
class GraphWriter {
 public:
  GraphWriter(NodeList& nodes, Library& library, Storage storage, std::string function = {})
      : nodes_(nodes), library_(library), storage_(storage), function_(std::move(function)) {}

  /// Gives a node a name that has been reserved, in place of its own.
  void name(const ir::Node& node, std::string name) { names_[&node] = std::move(name); }
  /// Says what stands for a leaf, which is then not written: its value, or the handle of a variable that holds it.
  void bind(Tensor leaf, std::string value) { values_[leaf] = std::move(value); }
  void bind_handle(Tensor leaf, std::string handle) { handles_[leaf] = std::move(handle); }

  void write(const ir::Nodes& nodes);

  /// Null for a node that was not written.
  const std::string* name_of(const ir::Node& node) const;
  /// The tensor that holds the value. For a resource variable, that is a read of it.
  std::string value_of(Tensor tensor);
  /// What a written node has for one of its inputs.
  std::string input_of(const ir::Node& node, size_t input);

  /// Whether a leaf is written as a variable.
  bool is_variable_leaf(const ir::Node& node) const;

 private:
  bool is_bound(const ir::Node& node) const;
  std::string op_of(const ir::Node& node) const;
  std::string output_of(Tensor tensor) const;

  void write_node(const ir::Node& node);
  proto::NodeDef& add(const ir::Node& node, const Names& inputs, const Attributes& attrs = {});
  void write_kept(const ir::Node& node);
  void write_leaf(const ir::Node& node);

  // In gradients.cpp.
  void write_traced_gradient(const ir::Node& node);

  // In regions.cpp.
  void write_while(const ir::Node& node);
  void write_if(const ir::Node& node);
  void write_failure(const ir::Node& node);
  /// Writes a region into a function that has `arguments` for its parameters. Returns its results.
  Names write_region(const ir::Graph& region, const Names& arguments, proto::FunctionDef& function, NodeList& nodes);

  NodeList& nodes_;
  Library& library_;
  Storage storage_;
  /// The name of the function that is being written, if one is.
  std::string function_;
  std::unordered_map<const ir::Node*, std::string> names_;
  std::unordered_map<Tensor, std::string> values_;
  std::unordered_map<Tensor, std::string> handles_;
};

/// Adds a resource variable under a name that has been reserved.
/// For a stored leaf.
void add_variable_handle(NodeList& nodes, const std::string& name, const ir::Node& leaf);

/// The type that a file declares for a tensor. Throws, with the cause, if not even its dtype is known.
Type type_to_write(Tensor tensor);

}  // namespace regraft::tf
