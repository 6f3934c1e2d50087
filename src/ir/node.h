#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/cell.h"
#include "ir/dialect.h"
#include "ir/op.h"
#include "regraft/error.h"

namespace regraft::ir {

class Graph;

/// One output of a node.
class Value {
 public:
  Value(Node& producer, int index) : producer_(producer), index_(index) {}

  Node& producer() const { return producer_; }
  int index() const { return index_; }
  Graph& graph() const;
  const std::string& name() const { return name_; }

  /// One entry for each operand that reads this value, including the exit of the graph.
  const std::vector<Node*>& users() const { return users_; }

  /// In a source graph, these first bring the whole graph's facts up to date.
  const Facts& facts() const;
  const Type& type() const { return facts().type; }
  const Array& known() const { return facts().known; }
  void set_facts(Facts facts) { facts_ = std::move(facts); }

  /// The producer, if it is this core op.
  Node* produced_by(const OpDef& op) const;

  /// What the file says of the type. It defines an input's; for other values it is used only where inference fails.
  Type declared;
  /// Why inference failed, if it did.
  std::shared_ptr<const Error> failure;
  /// In a snapshot, the value that this one stands for in the user's graph.
  Tensor source;
  /// In a graph lowered for saving, the name that the file should give the value. Rewrites pass it on.
  std::string label;

 private:
  friend class Graph;
  friend class Node;

  Node& producer_;
  int index_;
  std::string name_;
  std::vector<Node*> users_;
  Facts facts_;
};

/// What a leaf is to the user. The lowering driver handles leaves itself, whatever their dialect.
enum class Role : uint8_t {
  computed,  ///< Not a leaf.
  input,     ///< Must be fed.
  constant,  ///< Stored, and folded into programs.
  state,     ///< Stored, and read at the start of every run, but not trained: batch-norm statistics, a step counter.
  weight,    ///< As state, and listed in Graph::weights.
};

struct Region {
  /// The attribute that held it, such as "body" or "then_branch".
  std::string name;
  /// Source nodes may share one, since nothing edits it after loading.
  std::shared_ptr<Graph> graph;
};

/// What a node does, apart from where it stands. Copying a node copies this.
struct Operation {
  std::string op = {};

  // A core node has these.
  const OpDef* def = nullptr;
  Params params = {};

  // A node from a file has these.
  std::shared_ptr<const Dialect> dialect = {};
  Attributes attrs = {};
  /// Whatever else the dialect keeps with the node, such as its domain and the fields to write back.
  std::shared_ptr<const void> extra = {};

  std::vector<Region> regions = {};
  /// How many of the last inputs are values that the regions use from outside. They are the last parameters of each.
  int captures = 0;

  Role role = Role::computed;
  /// Present for constants, state and weights.
  std::shared_ptr<Cell> cell = {};
};

class Node : public Operation {
 public:
  Node(Graph& graph, Operation operation, int id) : Operation(std::move(operation)), graph_(graph), id_(id) {}
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  Graph& graph() const { return graph_; }
  /// Dense and never reused within a graph, so it can index a vector.
  int id() const { return id_; }
  const std::string& name() const { return name_; }
  bool is(const OpDef& other) const { return def == &other; }
  bool removed() const { return removed_; }

  /// Null for an omitted one.
  const Tensors& inputs() const { return inputs_; }
  Tensor input(size_t i) const { return inputs_[i]; }
  /// Nodes that must run first, though no data flows from them.
  const std::vector<Node*>& control_inputs() const { return control_inputs_; }
  const std::vector<Node*>& control_users() const { return control_users_; }

  size_t output_count() const { return outputs_.size(); }
  Tensor output(size_t i = 0) const { return Tensor(outputs_[i].get()); }
  Tensors outputs() const;
  Graph& region(size_t i = 0) const { return *regions[i].graph; }

  void set_input(size_t i, Tensor value);
  void insert_input(size_t i, Tensor value);
  void add_input(Tensor value) { insert_input(inputs_.size(), value); }
  void erase_input(size_t i);
  void add_control_input(Node& node);
  void clear_control_inputs();
  void erase_control_input(Node& node);
  Tensor add_output(Facts facts = {});
  /// Only for an output that nothing reads.
  void erase_output(size_t i);

  /// "model.onnx: node 'conv1' (Conv)", the start of any message about the node. A lowered node names its source.
  std::string describe() const;

  /// The description of the source node that this one was lowered from.
  std::shared_ptr<const std::string> origin;
  /// Where the node belongs in the schedule. One made by a rewrite takes the position of the node that it replaces.
  int64_t position = 0;

 private:
  friend class Graph;

  Graph& graph_;
  int id_;
  bool removed_ = false;
  std::string name_;
  Tensors inputs_;
  std::vector<Node*> control_inputs_;
  std::vector<Node*> control_users_;
  std::vector<std::unique_ptr<Value>> outputs_;
};

}  // namespace regraft::ir
