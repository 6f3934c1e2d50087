#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/queries.h"

// What all edits share.
namespace regraft {

using NodeSet = std::unordered_set<const ir::Node*>;

/// Changes to a user's graph, or to a draft in one (see edit/drafts.h), that take effect together or not at all. Unless
/// `commit` succeeds, they are undone and the nodes that were added in the meantime are removed.
class Transaction {
 public:
  explicit Transaction(ir::Graph& graph);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  bool is_new(const ir::Node& node) const { return static_cast<size_t>(node.id()) >= first_new_; }

  void set_input(ir::Node& node, size_t input, Tensor value);
  /// Moves the declared outputs, and the readers for which `moves` holds. Those that store into `old` stay.
  void reroute(Tensor old, Tensor replacement, const std::function<bool(const ir::Node&, size_t input)>& moves = {});

  void set_attrs(ir::Node& node, Attributes attrs);
  void set_regions(ir::Node& node, std::vector<ir::Region> regions);
  /// For a change that has been made by hand, and that alters no type.
  void on_undo(std::function<void()> undo) { undo_.push_back(std::move(undo)); }
  /// Changes anything else that types may follow from.
  template <class T>
  void set(T& field, T value) {
    remember_types();
    undo_.emplace_back([&field, old = std::exchange(field, std::move(value))] { field = old; });
  }

  /// Infers the types again. Throws, with `context` in front, if a node can no longer take its operands.
  void check(const std::string& context);
  /// Checks, and keeps the changes.
  void commit(const std::string& context);

 private:
  struct Before {
    std::unordered_map<Tensor, Type> types;
    std::unordered_set<Tensor> failed;
    std::unordered_set<std::string> failures;
  };

  void remember_types();
  bool keeps_all_types();
  bool drop_stale_declarations(const Before& before);
  void check_operands(const Before& before, const ir::Node& node) const;
  void remove_new_nodes();

  ir::Graph& graph_;
  size_t first_new_;
  ir::NamedTensors outputs_;
  std::vector<std::function<void()>> undo_;
  /// The nodes whose facts may be out of date.
  ir::Nodes touched_;
  /// Absent for as long as no type is known to have changed.
  std::optional<Before> before_;
  /// What the rewired nodes read at first, by node and position.
  std::unordered_map<const ir::Node*, Tensors> old_inputs_;
  bool has_changed_facts_ = false;
  bool committed_ = false;
};

/// Hands a draft that was changed without a transaction to its node. For any other graph it does nothing.
void publish(ir::Graph& graph);

/// Refuses an edit while the body of a loop or a branch is being built.
void check_editable(ir::Graph& graph);

/// Checks that `replacement` can stand for `old`, and returns the start of any later message about that.
std::string check_stand_in(const ir::Graph& graph, Tensor old, Tensor replacement);

/// The nodes that `tensor` is computed from, short of those behind `cut`. For a tensor inside a loop with back edges,
/// these are the nodes of the same iteration. Those that `source` is computed from may be left out, so an edit near
/// `source` does not walk the whole graph.
NodeSet upstream_of(Tensor tensor, const ir::Node& source, Tensor cut = {});

/// Removes nodes that no other node reads, with their names and their places among the inputs.
void remove_nodes(ir::Graph& graph, const ir::Nodes& nodes);
/// Removes those of the candidates that serve only each other.
void remove_unused(ir::Graph& graph, const ir::Nodes& candidates);

}  // namespace regraft
