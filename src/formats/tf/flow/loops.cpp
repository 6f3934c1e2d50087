// Frames are told apart by how their nodes are connected. Their names play no part, so no renaming can confuse them.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "formats/tf/flow/outline.h"
#include "formats/tf/flow/passes.h"
#include "formats/tf/nodes.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

constexpr size_t kBody = 0;
constexpr size_t kHead = 1;

/// For each Merge of a loop, the value that it takes on the next iteration.
using BackEdges = std::unordered_map<const ir::Node*, Tensor>;

[[noreturn]] void malformed_loop(const ir::Node& node, std::string_view reason) {
  fail("{}: the loop's frame is malformed: {}", node.describe(), reason);
}

/// One frame, with no other left inside it. Its head runs from the Merges to the Switches, and its body from there to
/// the NextIterations. The Enters and Exits stay outside.
class Frame {
 public:
  Frame(const ir::Nodes& nodes, const BackEdges& back_edges) : back_edges_(back_edges) {
    for (ir::Node* node : nodes) (is_enter(*node) ? enters_ : is_exit(*node) ? exits_ : members_).push_back(node);
    for (const ir::Node* node : members_) {
      if (!is_op(*node, "LoopCond")) continue;
      if (condition_) malformed_loop(*node, "it has more than one LoopCond");
      condition_ = node->output();
    }
  }

  /// Null for an Enter that nothing reads.
  ir::Node* fold() {
    if (members_.empty() && exits_.empty()) return nullptr;
    if (!condition_) malformed_loop(*enters_.front(), "it has no LoopCond");
    check_borders();
    find_head();

    // The Merges and Switches are cut loose, and are joined to the parameters once they have moved.
    std::vector<std::pair<Tensor, size_t>> starts[2];
    for (ir::Node* node : members_) {
      if (!back_edges_.contains(node)) continue;
      const size_t slot = slot_of_[node->output()] = outline_.add_parameter(node->input(0));
      starts[kHead].emplace_back(node->output(), slot);
      ends_[kBody][slot] = back_edges_.at(node);
      ends_[kHead][slot] = node->output();
      erase_inputs(*node);
    }
    ir::Nodes parts[2];
    std::unordered_map<const ir::Node*, size_t> exit_slots;
    for (ir::Node* node : members_) {
      parts[head_.contains(node) ? kHead : kBody].push_back(node);
      if (is_loop_switch(*node)) {
        starts[kBody].emplace_back(node->output(), slot_for(node->input(0)));
        for (const ir::Node* exit : node->output()->users()) exit_slots[exit] = starts[kBody].back().second;
        erase_inputs(*node);
      } else if (!head_.contains(node)) {
        pass_on_from_head(node->inputs());
      }
    }
    for (ir::Node* exit : exits_) erase_inputs(*exit);
    for (const size_t part : {kHead, kBody}) {
      outline_.move(part, parts[part]);
      for (const auto& [output, slot] : starts[part]) {
        outline_.inner(part, output)->producer().add_input(outline_.region(part).parameters()[slot]);
      }
    }
    add_results();

    ir::Node& loop = outline_.finish("While", condition_->producer(), {}, Tensors(outline_.arguments().size()));
    for (ir::Node* exit : exits_) exit->add_input(loop.output(exit_slots.at(exit)));
    for (const ir::Region& region : loop.regions) fold_branches(*region.graph);
    return &loop;
  }

 private:
  bool is_loop_switch(const ir::Node& node) const {
    return is_switch(node) && node.inputs().size() == 2 && node.input(1) == condition_;
  }

  void check_borders() const {
    const std::string name = attribute_or(*enters_.front(), "frame_name", std::string());
    for (const ir::Node* enter : enters_) {
      if (attribute_or(*enter, "frame_name", name) != name)
        malformed_loop(*enter, "another Enter calls it " + quote(name));
      const auto starts_variable = [&](const ir::Node* user) { return back_edges_.contains(user); };
      if (!attribute_or(*enter, "is_constant", false) &&
          !std::ranges::all_of(enter->output()->users(), starts_variable)) {
        malformed_loop(*enter, "this Enter is not constant, so it must lead to a Merge with a NextIteration");
      }
    }
    for (const ir::Node* exit : exits_) {
      if (exit->inputs().size() != 1 || !is_loop_switch(exit->input(0)->producer()) || exit->input(0)->index() != 0) {
        malformed_loop(*exit, "an Exit must read the false side of a Switch on the LoopCond");
      }
    }
    for (const ir::Node* node : members_) {
      if (back_edges_.contains(node) && !is_enter(node->input(0)->producer())) {
        malformed_loop(*node, "this Merge has a NextIteration but no Enter");
      }
      const auto leaves = [](const ir::Node* user) { return is_exit(*user); };
      if (is_loop_switch(*node) && !std::ranges::all_of(node->output()->users(), leaves)) {
        malformed_loop(*node, "only an Exit may read the false side of this Switch");
      }
    }
  }

  void find_head() {
    const std::unordered_set<const ir::Node*> inside(members_.begin(), members_.end());
    ir::Nodes pending{&condition_->producer()};
    for (ir::Node* node : members_) {
      if (back_edges_.contains(node)) pending.push_back(node);
      if (is_loop_switch(*node)) pending.push_back(&node->input(0)->producer());
    }
    while (!pending.empty()) {
      const ir::Node& node = *pending.back();
      pending.pop_back();
      if (!inside.contains(&node) || !head_.insert(&node).second) continue;
      if (is_loop_switch(node) || is_next_iteration(node)) malformed_loop(node, "the condition depends on the body");
      std::ranges::copy(predecessors(node), back_inserter(pending));
    }
  }

  /// The loop variable that takes a value from the head to the body. Any but a Merge's needs no value to start from.
  size_t slot_for(Tensor value) {
    if (!slot_of_.contains(value)) ends_[kHead][slot_of_[value] = outline_.add_parameter({})] = value;
    return slot_of_.at(value);
  }

  void pass_on_from_head(const Tensors& values) {
    for (const Tensor value : values) {
      if (!value || !head_.contains(&value->producer())) continue;
      const size_t slot = slot_for(value);
      outline_.bind(kBody, value, outline_.region(kBody).parameters()[slot]);
    }
  }

  void add_results() {
    outline_.region(kHead).exit().add_input(outline_.inner(kHead, condition_));
    for (size_t slot = 0; slot < outline_.arguments().size(); ++slot) {
      for (const size_t part : {kHead, kBody}) {
        ir::Graph& region = outline_.region(part);
        const auto end = ends_[part].find(slot);
        region.exit().add_input(end == ends_[part].end() ? region.parameters()[slot]
                                                         : outline_.inner(part, end->second));
      }
    }
  }

  const BackEdges& back_edges_;
  ir::Nodes enters_;
  ir::Nodes exits_;
  ir::Nodes members_;
  Tensor condition_;
  std::unordered_set<const ir::Node*> head_;

  Outline outline_{{"body", "cond"}};
  std::unordered_map<Tensor, size_t> slot_of_;
  /// What the body and the head give for each loop variable that they change.
  std::unordered_map<size_t, Tensor> ends_[2];
};

class Loops {
 public:
  explicit Loops(ir::Graph& graph) : graph_(graph) {}

  void fold() {
    for (ir::Node* node : graph_.nodes()) {
      if (is_merge(*node)) cut_back_edge(*node);
    }
    for (ir::Node* node : ir::ancestors(graph_.nodes())) measure_depth(*node);
    for (const auto& [merge, next] : back_edges_) {
      if (depth_of(merge) == 0 || depth_of(merge) != depth_of(&next->producer())) {
        malformed_loop(*merge, "this Merge and its NextIteration are not in one frame");
      }
    }
    refuse_inner_results();
    for (size_t depth = enters_.size(); depth > 0; --depth) {
      for (ir::Node* enter : enters_[depth - 1]) {
        if (depth_of(enter) != depth) continue;
        const ir::Nodes nodes = take_frame(*enter, depth);
        if (const ir::Node* loop = Frame(nodes, back_edges_).fold()) depths_[loop] = depth - 1;
        retire_borders(nodes);
      }
    }
  }

 private:
  void cut_back_edge(ir::Node& merge) {
    for (size_t i = 0; i < merge.inputs().size(); ++i) {
      if (!is_next_iteration(merge.input(i)->producer())) continue;
      if (merge.inputs().size() != 2) malformed_loop(merge, "a Merge must join one Enter and one NextIteration");
      back_edges_.emplace(&merge, merge.input(i));
      merge.erase_input(i);
      return;
    }
  }

  size_t depth_of(const ir::Node* node) const {
    const auto found = depths_.find(node);
    return found == depths_.end() ? 0 : found->second;
  }

  size_t depth_of_output(const ir::Node* node) const {
    return depth_of(node) - (is_exit(*node) && depth_of(node) > 0 ? 1 : 0);
  }

  /// An edit may have led an edge from outside straight into a frame, so the deepest input decides.
  void measure_depth(ir::Node& node) {
    for (const Tensor input : node.inputs()) {
      if (input && depth_of_output(&input->producer()) > 0 && refuse_gradient(node, input, "a loop")) return;
    }
    size_t depth = 0;
    for (const ir::Node* before : predecessors(node)) depth = std::max(depth, depth_of_output(before));
    if (is_enter(node)) {
      enters_.resize(std::max(enters_.size(), ++depth));
      enters_[depth - 1].push_back(&node);
    }
    if (depth > 0) {
      depths_[&node] = depth;
    } else if (is_exit(node) || is_next_iteration(node) || is_op(node, "LoopCond")) {
      malformed_loop(node, "no Enter leads to this node");
    }
  }

  void refuse_inner_results() {
    for (size_t i = 0; i < graph_.results().size(); ++i) {
      const Tensor result = graph_.results()[i];
      if (depth_of_output(&result->producer()) == 0) continue;
      ir::Node& refusal = graph_.add({}, {}, 1);
      refusal.origin = std::make_shared<const std::string>(result->producer().describe());
      make_fail(refusal,
                "this lies inside a loop, where it has a value for each iteration; fetch what the loop's Exits give");
      graph_.exit().set_input(i, refusal.output());
    }
  }

  /// The nodes of the frame that `enter` leads into, which from now on count as part of the frame around it.
  ir::Nodes take_frame(ir::Node& enter, size_t depth) {
    ir::Nodes nodes;
    const auto take = [&](ir::Node* node) {
      if (depth_of(node) != depth) return;
      depths_[node] = depth - 1;
      nodes.push_back(node);
    };
    take(&enter);
    for (size_t visited = 0; visited < nodes.size();) {
      const ir::Node& node = *nodes[visited++];
      for (ir::Node* before : predecessors(node)) {
        if (!is_enter(node) && !is_exit(*before)) take(before);
      }
      for (ir::Node* after : successors(node)) {
        if (!is_exit(node) && !is_enter(*after)) take(after);
      }
      if (back_edges_.contains(&node)) take(&back_edges_.at(&node)->producer());
    }
    std::ranges::sort(nodes, {}, &ir::Node::id);
    return nodes;
  }

  /// The frame around this one must not take them for its own.
  static void retire_borders(const ir::Nodes& nodes) {
    for (ir::Node* node : nodes) {
      if (!is_enter(*node) && !is_exit(*node)) continue;
      node->origin = std::make_shared<const std::string>(node->describe());
      node->op = "Identity";
    }
  }

  ir::Graph& graph_;
  BackEdges back_edges_;
  /// How many frames lie around a node. Enters and Exits count as inside theirs.
  std::unordered_map<const ir::Node*, size_t> depths_;
  /// By depth, less one.
  std::vector<ir::Nodes> enters_;
};

}  // namespace

void fold_loops(ir::Graph& graph) { Loops(graph).fold(); }

}  // namespace regraft::tf
