#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/emit.h"

// The bodies of loops and branches, as users see and edit them.
//
// A node's regions are shared with its copies and with compiled functions, and a file's have no types. So users get
// *drafts*: typed copies that belong to the one node. Each edit of a draft gives the node new regions.
namespace regraft {

/// The drafts of one node.
struct Drafts {
  ir::Node* owner;
  /// They stay open, so that an op on a draft's tensors joins it, and captures what it reads from outside.
  std::vector<std::unique_ptr<ir::RegionBuilder>> builders = {};
  /// That of the root, when the parameters got their types.
  uint64_t version = 0;
};

/// What `ir::Graph::cache` points to in a user's graph.
struct DraftTable {
  std::unordered_map<const ir::Node*, std::shared_ptr<Drafts>> by_owner;
  std::unordered_map<const ir::Graph*, std::shared_ptr<Drafts>> by_draft;
  /// While a BulkEdit lasts: those that have changed, or lie around such.
  std::optional<std::unordered_set<Drafts*>> outdated;
};

/// For a pass over many bodies that keeps all their types. While it lasts, the graphs around an edited draft are
/// neither checked nor copied, which would take time in the square of their size.
class BulkEdit {
 public:
  explicit BulkEdit(ir::Graph& root);
  BulkEdit(const BulkEdit&) = delete;
  BulkEdit& operator=(const BulkEdit&) = delete;
  ~BulkEdit();

 private:
  ir::Graph& root_;
  bool is_outermost_;
};

/// Null for a graph that is no user's.
DraftTable* table_of(ir::Graph& graph);
/// Null unless the graph is a draft.
Drafts* drafts_around(ir::Graph& graph);

/// Whether the node's have been made.
bool has_drafts(const ir::Node& node);

/// Null unless the graph is a draft.
ir::Node* owner_of(ir::Graph& graph);

/// The parameters of a draft that its node has operands for.
Tensors bound_parameters(const ir::Graph& draft);

/// What the node is given for such a parameter. Null for any other tensor.
Tensor operand_for(Tensor parameter);

/// The same, unless it is a variable that a loop may change.
Tensor unchanging_operand(Tensor parameter);

/// The nodes, but for a draft's parameters.
ir::Nodes visible_nodes(const ir::Graph& graph);

/// The graph or the draft that holds the node. Throws unless that is `root` or lies in it.
ir::Graph& home_of(ir::Graph& root, const ir::Node& node);
inline ir::Graph& home_of(ir::Graph& root, Tensor tensor) { return home_of(root, tensor->producer()); }

/// The tensor as the nodes of `home` can read it. Throws unless it lies there, or further out.
Tensor visible_from(ir::Graph& home, Tensor tensor);

/// Calls `build`, whose ops join `home` whatever they read.
template <class Build>
auto build_in(ir::Graph& home, const Build& build) {
  const CursorScope inside(home, {owner_of(home) ? &home : nullptr});
  return build();
}

/// Regions with what the drafts hold now, marked as edited.
std::vector<ir::Region> frozen(const Drafts& drafts);

void retype(Drafts& drafts);
/// Brings the types in the drafts of this graph's nodes up to date.
void retype_drafts(ir::Graph& graph);

}  // namespace regraft
