#pragma once

#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/lifetime.h"
#include "ir/node.h"

namespace regraft::ir {

class RegionBuilder;

using Nodes = std::vector<Node*>;
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// A whole graph or one region of it. Nodes stay allocated until the graph dies, so handles never dangle before that.
class Graph : public std::enable_shared_from_this<Graph> {
 public:
  enum class Stage : uint8_t {
    /// What users load, build and edit. Every node has a name, and nothing is folded, since anything may change.
    source,
    /// Core ops alone, owned by the compiler.
    lowered,
  };

  /// A reader makes regions without an evaluator, as their types are only inferred when they are inlined.
  explicit Graph(const Evaluator* evaluator = nullptr, Stage stage = Stage::source);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  const Evaluator* evaluator() const { return evaluator_; }
  Stage stage() const { return stage_; }
  Generation generation() const { return lifetime_.generation(); }

  // Nodes.

  /// Adds a node without a name or facts. Builders use `emit`; this is for readers and for copying.
  Node& add(Operation operation, const Tensors& inputs, size_t output_count);
  /// Disconnects a node whose outputs nothing reads, and frees its names.
  void remove(Node& node);
  /// In the order they were added, from the id `first` on.
  Nodes nodes(size_t first = 0) const;
  /// One more than the largest id.
  size_t id_limit() const { return nodes_.size(); }

  // The interface of a region or a snapshot.

  const Tensors& parameters() const { return parameters_; }
  Tensor insert_parameter(size_t index, Facts facts = {});
  Tensor add_parameter(Facts facts = {}) { return insert_parameter(parameters_.size(), std::move(facts)); }
  void erase_parameter(size_t index);
  /// A node outside `nodes()`. Its inputs are the results, and its control inputs are run for their effects.
  Node& exit() const { return *exit_; }
  const Tensors& results() const { return exit_->inputs(); }

  // Names. Nodes have one namespace, and tensors and aliases share another.

  /// These throw if the name is taken.
  void set_name(Node& node, const std::string& name);
  void set_name(Tensor tensor, const std::string& name);
  /// A second name for a tensor, such as a variable's. Ignored if the name is taken.
  void add_alias(const std::string& name, Tensor tensor);
  /// Frees the aliases of the tensors for which `test` holds. `remove` leaves them, as it would have to search.
  void remove_aliases(const std::function<bool(Tensor)>& test);
  /// `base`, or `base_1`, `base_2`, ...: the first that no node or tensor has.
  std::string unique_name(const std::string& base);
  /// Names a node and its outputs `base`, `base:1`, ... after making `base` unique.
  void name_after(Node& node, const std::string& base);

  Node* find_node(const std::string& name) const;
  /// Tries the declared inputs and outputs, then tensor names and aliases, then a node's first output.
  Tensor find_tensor(const std::string& name) const;
  /// Every name that `find_tensor` knows.
  std::unordered_map<std::string, Tensor> tensors_by_name() const;
  const NamedTensors& aliases() const { return aliases_; }

  // The interface that users see.

  NamedTensors inputs;
  NamedTensors outputs;
  /// Stored tensors with Role::weight, under their first alias if they have one.
  NamedTensors weights() const;

  // Edits.

  /// Counts changes to existing nodes, which make compiled programs stale. Adding nodes does not.
  uint64_t version() const { return version_; }
  void note_edit() { ++version_; }
  /// Facts will be inferred again when next asked for.
  void invalidate_facts() { stale_ = evaluator_ != nullptr; }
  void refresh_facts();

  /// Where builders put new nodes. Only the root's is used; see ir/emit.h.
  struct Cursor {
    Graph* region = nullptr;
    std::shared_ptr<const std::string> origin = {};
    std::optional<int64_t> position = {};
  };
  Cursor cursor;

  /// The outermost graph around a region that builders made, or this graph itself.
  Graph& root() { return *root_; }

  /// While this region is being built: what captures outer values for it.
  RegionBuilder* builder = nullptr;

  /// How many streams of random numbers have been handed out.
  int64_t random_streams = 0;

  /// Programs compiled from this graph. Owned by api/.
  std::shared_ptr<void> cache;

 private:
  friend class RegionBuilder;

  /// First, so that it ends last.
  Lifetime lifetime_;
  const Evaluator* evaluator_;
  Stage stage_;
  bool stale_ = false;
  uint64_t version_ = 0;
  int64_t next_position_ = 0;
  Graph* root_ = this;

  mutable std::deque<Node> nodes_;
  Tensors parameters_;
  Node* exit_;

  std::unordered_map<std::string, Node*> nodes_by_name_;
  std::unordered_map<std::string, Tensor> tensors_by_name_;
  std::unordered_map<std::string, int> next_suffix_;
  NamedTensors aliases_;

  /// Every region that a user's function has seen, since its tensors may have been kept.
  std::vector<std::shared_ptr<Graph>> exposed_regions_;
};

/// Makes every reader of `old` read `replacement`, the exit included.
void replace_uses(Tensor old, Tensor replacement);

/// The leaf that stands for a region's parameter or a user's input.
extern const OpDef input_op;

}  // namespace regraft::ir
