#include <map>
#include <unordered_map>

#include "formats/tf/flow/passes.h"
#include "formats/tf/nodes.h"

namespace regraft::tf {
namespace {

bool is_push(const ir::Node& node) { return is_op(node, {"StackPush", "StackPushV2"}) && node.inputs().size() == 2; }
bool is_pop(const ir::Node& node) { return is_op(node, {"StackPop", "StackPopV2"}) && node.inputs().size() == 1; }

bool is_gradient_lookup(const ir::Node& node) {
  return is_op(node, {"TensorArrayGradV2", "TensorArrayGradV3"}) && !node.inputs().empty();
}

class Arrays {
 public:
  explicit Arrays(ir::Graph& graph) : graph_(graph) {}

  void link() {
    const ir::Nodes nodes = graph_.nodes();
    for (const ir::Node* node : nodes) {
      if (is_push(*node)) pushes_[definition_of(node->input(0))].push_back(node);
    }
    for (ir::Node* node : nodes) {
      if (is_push(*node) || is_pop(*node)) mark_stack_of_sizes(*node);
      if (!is_tf(*node) || !node->op.starts_with("TensorArray") || node->inputs().empty()) continue;
      const ir::Node& array = *find_array(node->input(0)).maker;
      for (const char* name : {"dynamic_size", kOnGradientArray}) {
        if (attribute_or(array, name, false)) node->attrs[name] = true;
      }
    }
    for (const auto& [lookup, handle] : gradients_) {
      // The lookup still tells in which frame and branch its users lie.
      for (ir::Node* user : lookup->output()->users()) user->add_control_input(*lookup);
      ir::replace_uses(lookup->output(), handle);
    }
  }

 private:
  struct Found {
    ir::Node* maker;
    /// A node that runs once for each array that the maker makes, in the frames around the user.
    ir::Node* anchor;
  };

  Found find_array(Tensor handle) {
    handle = definition_of(handle);
    ir::Node& node = handle->producer();
    if (is_pop(node)) return find_popped_array(node);
    if (!is_gradient_lookup(node) || handle->index() != 0) return {&node, &node};
    const Found forward = find_array(node.input(0));
    ir::Node*& gradient = gradient_arrays_[{forward.maker, attribute_or(node, "source", std::string())}];
    if (!gradient) gradient = &add_gradient_array(node, forward);
    gradients_.emplace_back(&node, gradient->output());
    return {gradient, gradient};
  }

  /// A backward loop pops the handles that its forward loop pushed, perhaps one handle from several stacks. Its frames
  /// mirror the forward ones, so the anchor lies as many frames out from the pop as the maker does from the push.
  Found find_popped_array(ir::Node& pop) {
    ir::Nodes around_pop;
    const ir::Node* push = only_push(definition_of(pop.input(0), &around_pop));
    if (!push) return {&pop, &pop};
    ir::Nodes around_push;
    ir::Node& maker = definition_of(push->input(1), &around_push)->producer();
    return {&maker, around_push.size() < around_pop.size() ? around_pop[around_push.size()] : &maker};
  }

  /// TensorFlow makes it on first use.
  ir::Node& add_gradient_array(const ir::Node& lookup, const Found& forward) {
    ir::Node& array =
        graph_.add({.op = "TensorArrayV3", .dialect = lookup.dialect, .attrs = forward.maker->attrs}, {}, 1);
    array.attrs[kOnGradientArray] = true;
    array.origin = std::make_shared<const std::string>(forward.maker->describe());
    array.add_control_input(*forward.anchor);
    return array;
  }

  const ir::Node* only_push(Tensor stack) { return pushes_[stack].size() == 1 ? pushes_[stack].front() : nullptr; }

  void mark_stack_of_sizes(ir::Node& user) {
    const ir::Node* push = only_push(definition_of(user.input(0)));
    if (!push) return;
    const ir::Node& source = definition_of(push->input(1))->producer();
    if (is_op(source, {"Shape", "ShapeN", "VariableShape"})) user.attrs[kRankOfSizes] = int64_t{1};
    if (is_op(source, {"Size", "Rank"})) user.attrs[kRankOfSizes] = int64_t{0};
  }

  ir::Graph& graph_;
  std::unordered_map<Tensor, std::vector<const ir::Node*>> pushes_;
  /// By the forward array's maker, and by the name of the call to `tf.gradients`.
  std::map<std::pair<const ir::Node*, std::string>, ir::Node*> gradient_arrays_;
  std::vector<std::pair<ir::Node*, Tensor>> gradients_;
};

}  // namespace

void link_arrays(ir::Graph& graph) { Arrays(graph).link(); }

}  // namespace regraft::tf
