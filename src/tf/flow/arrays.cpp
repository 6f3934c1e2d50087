#include <map>
#include <unordered_map>

#include "tf/flow/passes.h"
#include "tf/nodes.h"

namespace regraft::tf {
namespace {

bool is_push(const ir::Node& node) { return is_op(node, {"StackPush", "StackPushV2"}) && node.inputs().size() == 2; }
bool is_pop(const ir::Node& node) { return is_op(node, {"StackPop", "StackPopV2"}) && node.inputs().size() == 1; }

bool is_gradient_lookup(const ir::Node& node) {
  return is_op(node, {"TensorArrayGradV2", "TensorArrayGradV3"}) && !node.inputs().empty();
}

/// As `original_of`, but also through the Switches that lead into branches.
Tensor definition_of(Tensor tensor) {
  for (tensor = original_of(tensor); is_switch(tensor->producer()) && !tensor->producer().inputs().empty();) {
    tensor = original_of(tensor->producer().input(0));
  }
  return tensor;
}

class Arrays {
 public:
  explicit Arrays(ir::Graph& graph) : graph_(graph) {}

  void link() {
    const ir::Nodes nodes = graph_.nodes();
    for (const ir::Node* node : nodes) {
      if (is_push(*node)) pushed_[definition_of(node->input(0))].push_back(definition_of(node->input(1)));
    }
    for (ir::Node* node : nodes) {
      if (is_push(*node) || is_pop(*node)) mark_stack_of_sizes(*node);
      if (!is_tf(*node) || !node->op.starts_with("TensorArray") || node->inputs().empty()) continue;
      const ir::Node& array = creator_of(handle_of(node->input(0)));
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
  /// The tensor that first stands for the array in the frame that uses it.
  Tensor handle_of(Tensor tensor) {
    tensor = definition_of(tensor);
    ir::Node& lookup = tensor->producer();
    if (!is_gradient_lookup(lookup) || tensor->index() != 0) return tensor;
    const Tensor forward = handle_of(lookup.input(0));
    Tensor& gradient = gradient_arrays_[forward][attribute_or(lookup, "source", std::string())];
    if (!gradient) gradient = add_gradient_array(forward);
    gradients_.emplace_back(&lookup, gradient);
    return gradient;
  }

  /// The backward pass of an outer loop pops the handles of the arrays that its trips made.
  const ir::Node& creator_of(Tensor handle) {
    if (!is_pop(handle->producer())) return handle->producer();
    const Tensors& pushed = pushed_[definition_of(handle->producer().input(0))];
    return pushed.empty() ? handle->producer() : pushed.front()->producer();
  }

  /// TensorFlow makes it on first use. This one is made as often as the forward array's handle is.
  Tensor add_gradient_array(Tensor forward) {
    const ir::Node& like = creator_of(forward);
    ir::Node& array =
        graph_.add({.op = "TensorArrayV3", .dialect = forward->producer().dialect, .attrs = like.attrs}, {}, 1);
    array.attrs[kOnGradientArray] = true;
    array.origin = std::make_shared<const std::string>(like.describe());
    array.add_control_input(forward->producer());
    return array.output();
  }

  void mark_stack_of_sizes(ir::Node& user) {
    const Tensors& pushed = pushed_[definition_of(user.input(0))];
    if (pushed.size() != 1) return;
    const ir::Node& source = pushed[0]->producer();
    if (is_op(source, {"Shape", "ShapeN", "VariableShape"})) user.attrs[kRankOfSizes] = int64_t{1};
    if (is_op(source, {"Size", "Rank"})) user.attrs[kRankOfSizes] = int64_t{0};
  }

  ir::Graph& graph_;
  /// What each stack is given.
  std::unordered_map<Tensor, Tensors> pushed_;
  /// By forward array, and by the name of the call to `tf.gradients`.
  std::unordered_map<Tensor, std::map<std::string, Tensor>> gradient_arrays_;
  std::vector<std::pair<ir::Node*, Tensor>> gradients_;
};

}  // namespace

void link_arrays(ir::Graph& graph) { Arrays(graph).link(); }

}  // namespace regraft::tf
