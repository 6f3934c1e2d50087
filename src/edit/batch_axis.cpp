// The graph is lowered with a symbol for the batch. Each constant shape that the symbol meets is restated around it.
#include "edit/batch_axis.h"

#include <algorithm>

#include "array/atoms.h"
#include "edit/core_view.h"
#include "edit/kinds.h"
#include "ir/edit_rules.h"
#include "ops/shape.h"

namespace regraft {
namespace {

class BatchFollower {
 public:
  BatchFollower(ir::Graph& graph, const Tensors& inputs) : graph_(graph), old_size_(inputs[0]->declared.dim(0).size()) {
    for (const ir::Node* node : in_order(graph)) {
      if (node->output_count() == 1 && std::ranges::count(inputs, node->output()) > 0) {
        start_at(node->output());
        continue;
      }
      const auto is_fed = [&](Tensor input) { return input && fed_apart_.contains(&input->producer()); };
      if (node->role == ir::Role::input || std::ranges::any_of(node->inputs(), is_fed)) fed_apart_.insert(node);
      if (restate(*node)) continue;
      if (!repeat_operands(*node)) view_.add(*node);
      carry_strides(*node);
    }
  }

  BatchPlan plan;

 private:
  void start_at(Tensor input) {
    Type type = input->type();
    if (type.shape && !type.shape->empty() && type.dim(0) == old_size_) (*type.shape)[0] = batch_;
    view_.bind(input, stand_in(view_.graph(), {type}));
  }

  /// The one axis whose size is a multiple of the batch's.
  std::optional<int> batch_axis(Tensor tensor) const {
    const Tensor value = tensor ? view_.value_of(tensor) : Tensor();
    if (!value || !value.has_rank() || value->type().is_list()) return {};
    const auto holds_batch = [&](const Dim& size) { return !size.is_static() && (size / batch_).is_static(); };
    const Dims& sizes = value->type().dims();
    if (std::ranges::count_if(sizes, holds_batch) != 1) return {};
    return static_cast<int>(std::ranges::find_if(sizes, holds_batch) - sizes.begin());
  }

  /// An axis that holds more than the batch keeps its order through any op but a reshape.
  void carry_strides(const ir::Node& node) {
    for (const Tensor output : node.outputs()) {
      const std::optional<int> axis = batch_axis(output);
      for (const Tensor input : axis ? node.inputs() : Tensors()) {
        if (input && strides_.contains(input) &&
            view_.value_of(input)->type().dim(*batch_axis(input)) == view_.value_of(output)->type().dim(*axis))
          strides_.emplace(output, strides_.at(input));
      }
    }
  }

  /// How many elements lie between one example and the next. Nothing unless all other sizes are static.
  std::optional<int64_t> elements_between_examples(Tensor tensor, int axis) const {
    const Dims& sizes = view_.value_of(tensor)->type().dims();
    if (std::ranges::count_if(sizes, &Dim::is_static) != std::ssize(sizes) - 1) return {};
    int64_t count = strides_.contains(tensor) ? strides_.at(tensor) : 1;
    for (size_t later = axis + 1; later < sizes.size(); ++later) count *= sizes[later].size();
    return count;
  }

  /// A batch of one may lie at the end of an axis, at the start of the next, or in any axis of size 1 between them. One
  /// of those is the likeliest. Failing that it is the outer part of an axis, as with the heads of attention, unless
  /// that is the last, which holds features.
  std::optional<size_t> choose_axis(const Shape& to, int64_t stride) const {
    std::vector<size_t> fitting;
    for (size_t axis = 0; axis < to.size(); ++axis) {
      const int64_t inner = element_count({to.begin() + static_cast<ptrdiff_t>(axis) + 1, to.end()});
      if (stride % inner == 0 && (to[axis] * inner) % (stride * old_size_) == 0) fitting.push_back(axis);
    }
    if (fitting.empty()) return {};
    const auto own = std::ranges::find_if(fitting, [&](size_t axis) { return to[axis] == old_size_; });
    if (own != fitting.end() && (*own + 1 < to.size() || fitting.size() == 1)) return *own;
    // The first axis is then meant for the batch, but its elements do not come first.
    if (own == fitting.end() && to[0] == old_size_ && to.size() == 2) return {};
    return fitting.back() + 1 == to.size() ? fitting.front() : fitting.back();
  }

  bool restate(const ir::Node& node) {
    if (kind_of(node) != NodeKind::reshape || node.inputs().size() != 2 || !node.input(1)) return false;
    const std::optional<int> from = batch_axis(node.input(0));
    const Tensor shape = view_.value_of(node.input(1));
    if (!from || !shape || !node.output()->type().is_static() || node.output()->type().element_count() == 0)
      return false;
    const std::optional<int64_t> stride = elements_between_examples(node.input(0), *from);
    Shape sizes = node.output()->type().static_shape();
    std::optional<size_t> axis = stride ? choose_axis(sizes, *stride) : std::nullopt;
    if (!axis) return false;
    plan.reached.insert(&node);

    Tensors operands{view_.value_of(node.input(0)), shape};
    const Shape to = sizes;
    sizes[*axis] = -1;
    if (shape->known()) {
      const Tensors as_is = view_.try_out(node, operands);
      operands[1] = constant(view_.graph(), Array(sizes).cast(shape.dtype()));
      const Tensors restated = view_.try_out(node, operands);
      const bool is_right = !as_is.empty() && !restated.empty() && as_is[0].shape() == restated[0].shape();
      if (!is_right) plan.shapes.emplace_back(graph_.find_node(node.name()), sizes);
    }
    const Tensors results = view_.try_out(node, operands);
    if (results.empty()) return false;
    view_.bind(node.output(), results[0]);
    if (const std::optional<int> now = batch_axis(node.output()))
      strides_[node.output()] = std::max<int64_t>(*stride / element_count({to.begin() + *now + 1, to.end()}), 1);
    return true;
  }

  /// A concatenation does not broadcast what has one example.
  bool repeat_operands(const ir::Node& node) {
    const EditRules* rules = EditRules::of(node);
    const std::optional<int64_t> joined = rules ? rules->concatenation_axis(node) : std::nullopt;
    const Tensors& inputs = node.inputs();
    const auto like = std::ranges::find_if(inputs, [&](Tensor x) { return batch_axis(x).has_value(); });
    if (old_size_ != 1 || !joined || like == inputs.end()) return false;
    const int axis = *batch_axis(*like);
    if (*joined == axis || *joined == axis - like->rank()) return false;
    Tensors operands;
    std::vector<BatchPlan::Repeat> repeats;
    for (const Tensor input : inputs) {
      Tensor& value = operands.emplace_back(input ? view_.value_of(input) : input);
      if (!value || !value.has_rank() || value.rank() != like->rank() || value->type().dim(axis) != 1) continue;
      if (fed_apart_.contains(&input->producer())) return false;
      value = repeated_along(axis, value, view_.value_of(*like));
      repeats.push_back(
          {graph_.find_node(node.name()), operands.size() - 1, static_cast<size_t>(like - inputs.begin()), axis});
    }
    const Tensors results = repeats.empty() ? Tensors() : view_.try_out(node, operands);
    if (results.empty()) return false;
    view_.bind(node.output(), results[0]);
    std::ranges::copy(repeats, std::back_inserter(plan.repeats));
    return true;
  }

  ir::Graph& graph_;
  int64_t old_size_;
  Dim batch_ = Atoms::fresh();
  CoreView view_{graph_, CoreView::Purpose::inference};
  /// What follows from the other inputs.
  NodeSet fed_apart_;
  /// For a tensor whose axis holds more than the batch: how many places along it lie between two examples.
  std::unordered_map<Tensor, int64_t> strides_;
};

}  // namespace

BatchPlan follow_batch(ir::Graph& graph, const Tensors& inputs) {
  return inputs[0]->declared.dim(0) == 0 ? BatchPlan() : BatchFollower(graph, inputs).plan;
}

Tensor repeated_along(int axis, Tensor x, Tensor like) {
  return ops::broadcast_to(
      x, {ops::dims_between(x, 0, axis), ops::dims_of(like, {axis}), ops::dims_between(x, axis + 1, x.rank())});
}

}  // namespace regraft
