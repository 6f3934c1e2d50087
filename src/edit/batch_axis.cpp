// The graph is lowered with a symbol for the batch. Each constant shape that the symbol meets is restated around it.
#include "edit/batch_axis.h"

#include <algorithm>
#include <map>

#include "array/atoms.h"
#include "edit/core_view.h"
#include "edit/kinds.h"
#include "ops/all.h"

namespace regraft {
namespace {

/// Enough that the new size is unlikely to be another axis's.
constexpr int64_t kMoreExamples = 22;
/// Of ops between a stored value and its reader.
constexpr int kLongestChain = 6;

bool is_array(Tensor value) { return value && value.has_rank() && !value->type().is_list(); }

bool has_equal_slices(const Array& array, int axis) {
  const Shape& shape = array.shape();
  const auto inner = static_cast<size_t>(element_count({shape.begin() + axis + 1, shape.end()}));
  const std::vector<double> numbers = array.view_as_real().to_doubles();
  if (std::ssize(numbers) != array.size()) return false;
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (i / inner % shape[axis] > 0 && numbers[i] != numbers[i - inner]) return false;
  }
  return true;
}

/// Whether a core value is known to be the same all along an axis.
bool is_uniform(Tensor value, int axis, int depth = 0) {
  if (axis < 0 || value->type().dim(axis) == 1) return true;
  const ir::Node& part = value->producer();
  if (value->known() || part.cell) return has_equal_slices(value->known() ? value->known() : part.cell->read(), axis);
  const auto is_uniform_there = [&](Tensor x) {
    return is_array(x) && is_uniform(x, axis - value.rank() + x.rank(), depth + 1);
  };
  if (depth == kLongestChain) return false;
  if (part.is(ops::identity_op)) return is_uniform_there(part.input(value->index()));
  if (part.is(ops::broadcast_to_op) || part.is(ops::slice_op)) return is_uniform_there(part.input(0));
  return part.def->kind == OpKind::elementwise && std::ranges::all_of(part.inputs(), is_uniform_there);
}

class BatchFollower {
 public:
  BatchFollower(ir::Graph& graph, const Tensors& inputs, bool may_move)
      : graph_(graph), old_size_(inputs[0]->declared.dim(0).size()), may_move_(may_move && old_size_ == 1) {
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

  bool holds_batch(const Dim& size) const { return !size.is_static() && (size / batch_).is_static(); }

  /// Whether the batch is among a core value's sizes, or among its elements if it is a shape.
  bool follows_batch(Tensor value) const {
    const auto is_batched = [&](const Dim& size) { return holds_batch(size); };
    return is_array(value) && (std::ranges::any_of(value->type().dims(), is_batched) ||
                               std::ranges::any_of(value->facts().elements.value_or(Dims()), is_batched));
  }

  /// The one axis whose size is a multiple of the batch's.
  std::optional<int> batch_axis(Tensor tensor) const {
    const Tensor value = tensor ? view_.value_of(tensor) : Tensor();
    if (!is_array(value)) return {};
    const auto is_batched = [&](const Dim& size) { return holds_batch(size); };
    const Dims& sizes = value->type().dims();
    if (std::ranges::count_if(sizes, is_batched) != 1) return {};
    return static_cast<int>(std::ranges::find_if(sizes, is_batched) - sizes.begin());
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

  /// Simplifiers and converters make a reshape of a transpose that only moves an axis of size 1. This puts that back
  /// into `operand`, for the first such axis that the batch can be brought to, and returns the axis.
  std::optional<size_t> move_batch(const ir::Node& reshape, const Shape& to, int64_t& stride, Tensor& operand) {
    for (size_t axis = 0; axis + 1 < to.size(); ++axis) {
      const int64_t inner = element_count({to.begin() + static_cast<ptrdiff_t>(axis) + 1, to.end()});
      const auto [near, far] = std::minmax({inner, stride});
      if (to[axis] != 1 || far % near != 0) continue;
      Shape sizes{element_count(to) / far, -1, far / near, near};
      if (stride == near) std::swap(sizes[1], sizes[2]);
      operand = moved(plan.moves.emplace_back(BatchPlan::Move{graph_.find_node(reshape.name()), sizes}), operand);
      stride = inner;
      return axis;
    }
    return {};
  }

  bool restate(const ir::Node& node) {
    if (kind_of(node) != NodeKind::reshape || node.inputs().size() != 2 || !node.input(1)) return false;
    const std::optional<int> from = batch_axis(node.input(0));
    const Tensor shape = view_.value_of(node.input(1));
    if (!from || !shape || !node.output()->type().is_static() || node.output()->type().element_count() == 0)
      return false;
    std::optional<int64_t> stride = elements_between_examples(node.input(0), *from);
    Shape sizes = node.output()->type().static_shape();
    if (!stride) return false;
    std::optional<size_t> axis = choose_axis(sizes, *stride);
    Tensors operands{view_.value_of(node.input(0)), shape};
    if (may_move_ && shape->known() && (!axis || sizes[*axis] != 1)) {
      if (const std::optional<size_t> own = move_batch(node, sizes, *stride, operands[0])) axis = own;
    }
    if (!axis) return false;
    plan.reached.insert(&node);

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

  /// Whether the node takes these operands at another batch size. With a symbol, that would be left to a run.
  bool takes_another_batch(const ir::Node& node, Tensors operands) {
    const auto resize = [&](Dims& sizes) {
      for (Dim& size : sizes) size = holds_batch(size) ? size / batch_ * (old_size_ + kMoreExamples) : size;
    };
    for (Tensor& value : operands) {
      if (!follows_batch(value)) continue;
      Facts facts = value->facts();
      resize(*facts.type.shape);
      if (facts.elements) resize(*facts.elements);
      value = stand_in(view_.graph(), facts);
    }
    return !view_.try_out(node, operands).empty();
  }

  /// A class token or an initial state is stored once for each example, and most ops do not broadcast it.
  bool repeat_operands(const ir::Node& node) {
    const Tensors& inputs = node.inputs();
    Tensors values;
    for (const Tensor input : inputs) {
      if (!values.emplace_back(input ? view_.value_of(input) : input) && input) return false;
    }
    if (std::ranges::none_of(values, [&](Tensor x) { return follows_batch(x); })) return false;
    const auto like = std::ranges::find_if(inputs, [&](Tensor x) { return batch_axis(x).has_value(); });
    const BatchPlan::Source source =
        like == inputs.end() ? BatchPlan::Source()
                             : BatchPlan::Source{static_cast<size_t>(like - inputs.begin()), *batch_axis(*like)};
    const Dim rows = source.input ? values[*source.input]->type().dim(source.axis) / batch_ * old_size_ : old_size_;

    std::map<int, std::vector<BatchPlan::Repeat>> by_axis;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensor value = values[i];
      if (!is_array(value) || follows_batch(value) || fed_apart_.contains(&inputs[i]->producer())) continue;
      for (int axis = 0; axis < value.rank(); ++axis) {
        if (value->type().dim(axis) == rows && is_uniform(value, axis))
          by_axis[axis].push_back({graph_.find_node(node.name()), i, axis, source});
      }
    }
    if (by_axis.empty() || takes_another_batch(node, values)) return false;
    for (const auto& [axis, repeats] : by_axis) {
      Tensors operands = values;
      for (const BatchPlan::Repeat& repeat : repeats) operands[repeat.input] = repeated(repeat, values);
      const Tensors results = takes_another_batch(node, operands) ? view_.try_out(node, operands) : Tensors();
      if (results.empty()) continue;
      for (const Tensor output : node.outputs()) view_.bind(output, results[output->index()]);
      std::ranges::copy(repeats, std::back_inserter(plan.repeats));
      return true;
    }
    return false;
  }

  ir::Graph& graph_;
  int64_t old_size_;
  bool may_move_;
  Dim batch_ = Atoms::fresh();
  CoreView view_{graph_, CoreView::Purpose::inference};
  /// What follows from the other inputs.
  NodeSet fed_apart_;
  /// For a tensor whose axis holds more than the batch: how many places along it lie between two examples.
  std::unordered_map<Tensor, int64_t> strides_;
};

}  // namespace

BatchPlan follow_batch(ir::Graph& graph, const Tensors& inputs, bool may_move) {
  return inputs[0]->declared.dim(0) == 0 ? BatchPlan() : BatchFollower(graph, inputs, may_move).plan;
}

Tensor moved(const BatchPlan::Move& move, Tensor x) { return ops::swapaxes(ops::reshape(x, move.sizes), 1, 2); }

Tensor repeated(const BatchPlan::Repeat& repeat, const Tensors& operands) {
  const int axis = repeat.axis;
  Tensor x = operands[repeat.input];
  if (!x.has_rank() || x->type().dim(axis) != 1) x = ops::take(x, Array(Shape{0}), axis);
  if (!repeat.source.input) return x;
  const Tensor size = ops::dims_of(operands[*repeat.source.input], {repeat.source.axis});
  return ops::broadcast_to(x, {ops::dims_between(x, 0, axis), size, ops::dims_between(x, axis + 1, x.rank())});
}

}  // namespace regraft
