#include "passes/fuse.h"

#include <algorithm>
#include <deque>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "array/index_math.h"
#include "base/interrupt.h"
#include "ir/order.h"
#include "ops/reduction.h"
#include "ops/shape.h"
#include "ops/slicing.h"
#include "ops/state.h"
#include "passes/patterns.h"

namespace regraft {
namespace {

constexpr size_t kLongestRematerialization = 8;
// Shorter rows do not fill the vectors, and longer ones do not fit the cache.
constexpr int64_t kShortestReducedRow = 16;
constexpr int64_t kLongestReducedRow = 8192;

bool is_fusable(const ir::Node& node) {
  return node.def && node.def->kind == OpKind::elementwise && node.output()->type().is_static() &&
         all_static(node.inputs());
}

bool has_static_rows(const Type& x) {
  return (x.dtype == DType::float32 || x.dtype == DType::float64) && x.is_static() && x.rank() > 0;
}

bool reduces_rows(const ir::Node& node) {
  if (!node.is(ops::sum_op) && !node.is(ops::max_op)) return false;
  const Type& x = node.input(0)->type();
  return has_static_rows(x) && node.params.as<ops::Reduce>() == ops::Reduce{{x.rank() - 1}, true} &&
         x.dim(-1).size() >= kShortestReducedRow && x.dim(-1).size() <= kLongestReducedRow;
}

bool is_only_instruction(const ir::Node& node) { return node.is(sum_chunks_op) || node.is(sum_bands_op); }

bool feeds_only_its_loop(Tensor value) {
  return std::ranges::all_of(
      value->users(), [&](const ir::Node* user) { return is_fusable(*user) && same_shape(user->output(), value); });
}

/// Whether a value has to be in memory whatever is fused, because some other kind of op writes or reads it.
bool is_materialized(Tensor value) { return !is_fusable(value->producer()) || !feeds_only_its_loop(value); }

/// Sums the rows first, in the loop that makes them, so that the terms need no memory. Returns null if that cannot pay.
Tensor sum_rows_first(const ir::Node& node) {
  if (reduces_rows(node)) return {};
  const Tensor x = node.input(0);
  const auto& how = node.params.as<ops::Reduce>();
  if (!has_static_rows(x->type()) || std::ranges::count(how.axes, x.rank() - 1) == 0) return {};
  Shape shape = x->type().static_shape();
  if (shape.back() < 4 * kShortestReducedRow || element_count(shape) <= kLongestReducedRow) return {};
  if (!is_fusable(x->producer()) || x->users().size() > 1) return {};
  if (shape.back() <= kChunkOfRow) return emit(ops::sum_op, {ops::sum(x, {-1}, ops::keep_dims)}, how);
  shape.back() = divide_up(shape.back(), kChunkOfRow);
  const ir::Node& chunks = emit_typed(node.graph(), {.def = &sum_chunks_op}, {x}, {{Type::of(x.dtype(), shape)}});
  return emit(ops::sum_op, {chunks.output()}, how);
}

/// The same for a sum of all rows, as the gradient of a scale is.
Tensor sum_bands_first(const ir::Node& node) {
  constexpr int64_t kRowsInBand = 32;
  // Threads take whole bands.
  constexpr int64_t kBandsUnit = 16;
  const Tensor x = node.input(0);
  if (!has_static_rows(x->type()) || !is_fusable(x->producer()) || x->users().size() > 1) return {};
  const Shape shape = x->type().static_shape();
  const int64_t columns = shape.back();
  if (columns < kShortestReducedRow || columns > kLongestReducedRow ||
      node.output()->type().element_count() != columns ||
      std::ranges::count(node.params.as<ops::Reduce>().axes, x.rank() - 1) > 0)
    return {};
  const int64_t rows = element_count(shape) / columns;
  if (rows < 8 * kBandsUnit || rows * columns <= kLongestReducedRow) return {};
  const int64_t rows_in_band = std::max(kRowsInBand, 8 * kChunkOfRow / columns);
  const Type bands = Type::of(x.dtype(), Shape{round_up(divide_up(rows, rows_in_band), kBandsUnit), columns});
  const Tensor total = ops::sum(emit_typed(node.graph(), {.def = &sum_bands_op}, {x}, {{bands}}).output(), {0});
  return ops::reshape(total, node.output()->type().static_shape());
}

/// Moves a reshape that cuts rows into shorter ones ahead of the ops that shift and scale those rows. They can then
/// share a loop with its readers, as the two halves of a group norm do.
class RowCutter {
 public:
  RowCutter(const ir::Node& reshape, IsCheap is_cheap)
      : from_(reshape.input(0)->type().static_shape()),
        to_(reshape.output()->type().static_shape()),
        per_row_(to_),
        is_cheap_(is_cheap) {
    for (size_t axis = to_.size(); axis-- > 0 && from_.back() % (length_ * to_[axis]) == 0;)
      length_ *= std::exchange(per_row_[axis], 1);
  }

  bool can_pass(Tensor value) const {
    const ir::Node& node = value->producer();
    const auto is_per_row = [](Tensor x) { return x.rank() > 0 && x->type().dim(-1) == 1; };
    return length_ >= kShortestReducedRow / 2 && is_fusable(node) && is_cheap_(*node.def) &&
           node.inputs().size() == 2 && same_shape(node.input(0), value) && is_per_row(node.input(1));
  }

  Tensor cut(Tensor value, size_t depth = kLongestRematerialization) const {
    if (depth == 0 || !can_pass(value)) return ops::reshape(value, to_);
    const ir::Node& node = value->producer();
    Shape pieces = from_;
    pieces.back() /= length_;
    const Tensor rows = cut(node.input(0), depth - 1);
    return emit(*node.def, {rows, ops::reshape(ops::broadcast_to(node.input(1), pieces), per_row_)}, node.params);
  }

 private:
  Shape from_;
  Shape to_;
  Shape per_row_;
  int64_t length_ = 1;
  IsCheap is_cheap_;
};

Tensor cut_rows_first(const ir::Node& node, IsCheap is_cheap) {
  if (!node.is(ops::reshape_op) || !node.output()->type().is_static() || !has_static_rows(node.input(0)->type()))
    return {};
  if (node.output()->type().element_count().size() <= kLongestReducedRow || !feeds_only_its_loop(node.output()))
    return {};
  const RowCutter cutter(node, is_cheap);
  return cutter.can_pass(node.input(0)) ? cutter.cut(node.input(0)) : Tensor();
}

void expose_fusions(ir::Graph& graph, IsCheap is_cheap) {
  for (const ir::Node* node : ir::live_nodes(graph)) {
    const CursorScope beside(*node);
    Tensor same = node->is(ops::sum_op) ? sum_rows_first(*node) : cut_rows_first(*node, is_cheap);
    if (!same && node->is(ops::sum_op)) same = sum_bands_first(*node);
    if (same) ir::replace_uses(node->output(), same);
  }
  ir::remove_dead_nodes(graph);
}

struct FusionGroup {
  Shape shape;
  bool has_reduction = false;
  /// Its tiles are then parts of rows, which a reduction cannot work with.
  bool sums_chunks = false;
  ir::Nodes members = {};
  bool open = true;

  /// Whether its members can share a loop with those of `other`, which compute an operand of theirs.
  bool can_follow(const FusionGroup& other) const {
    const bool is_per_row = other.has_reduction && !has_reduction && shape.size() == other.shape.size() &&
                            shape.back() == 1 && std::equal(shape.begin(), shape.end() - 1, other.shape.begin());
    if ((sums_chunks && other.has_reduction) || (has_reduction && other.sums_chunks)) return false;
    return (shape == other.shape || is_per_row) && members.size() + other.members.size() < kLargestFusion;
  }
};

/// Groups nodes as they come in the schedule. A group runs where its last member stood, so it can grow until a node
/// outside it reads one of its values. That rule alone rules out cycles.
class FusionPlanner {
 public:
  explicit FusionPlanner(IsCheap is_cheap) : is_cheap_(is_cheap) {}

  void visit(ir::Node& node) {
    if (is_fusable(node)) {
      for (size_t i = 0; i < node.inputs().size(); ++i) {
        const Tensor input = node.input(i);
        if (is_in_closed_group(input) && same_shape(input, node.output()) && is_worth_rematerializing(input)) {
          node.set_input(i, rematerialize(input, node));
        }
      }
    }
    join_or_close(node);
  }

  const std::deque<FusionGroup>& groups() const { return groups_; }

 private:
  FusionGroup* group_of(Tensor value) const {
    const auto found = group_of_.find(value);
    return found == group_of_.end() ? nullptr : found->second;
  }

  bool is_in_closed_group(Tensor value) const { return group_of(value) && !group_of(value)->open; }

  void join_or_close(ir::Node& node) {
    FusionGroup* own = nullptr;
    if (is_fusable(node)) own = &groups_.emplace_back(FusionGroup{node.output()->type().static_shape()});
    if (reduces_rows(node) || node.is(sum_bands_op))
      own = &groups_.emplace_back(FusionGroup{node.input(0)->type().static_shape(), true});
    if (node.is(sum_chunks_op))
      own = &groups_.emplace_back(FusionGroup{node.input(0)->type().static_shape(), false, true});
    for (const Tensor input : node.inputs()) {
      FusionGroup* other = group_of(input);
      if (!other || other == own) continue;
      other->open &= own && own->can_follow(*other);
      if (!other->open) continue;
      own->shape = other->shape;
      own->has_reduction |= other->has_reduction;
      own->sums_chunks |= other->sums_chunks;
      for (ir::Node* member : std::exchange(other->members, {})) add(*member, *own);
    }
    if (own) add(node, *own);
  }

  void add(ir::Node& node, FusionGroup& group) {
    group.members.push_back(&node);
    group_of_[node.output()] = &group;
  }

  /// True if a few cheap ops give the value from one stored tensor of its size. A backward pass then reads that tensor
  /// alone, and not each step of an activation function.
  bool is_worth_rematerializing(Tensor value) const {
    std::unordered_set<Tensor> steps;
    std::unordered_set<Tensor> sources;
    for (Tensors pending{value}; !pending.empty();) {
      const Tensor next = pending.back();
      pending.pop_back();
      if (!same_shape(next, value)) continue;
      if (is_materialized(next) || !is_cheap_(*next->producer().def)) {
        // A dropout's mask takes less memory than the random floats behind it.
        if (!is_materialized(next) && size_of(next.dtype()) > size_of(value.dtype())) return false;
        sources.insert(next);
      } else if (steps.insert(next).second) {
        std::ranges::copy(next->producer().inputs(), std::back_inserter(pending));
      }
      if (sources.size() > 1 || steps.size() > kLongestRematerialization) return false;
    }
    return !steps.empty();
  }

  Tensor rematerialize(Tensor value, const ir::Node& reader) {
    if (!same_shape(value, reader.output()) || is_materialized(value) || !is_cheap_(*value->producer().def))
      return value;
    if (const Tensor copy = latest_copy_[value]; copy && !is_in_closed_group(copy)) return copy;
    const ir::Node& original = value->producer();
    Tensors inputs;
    for (const Tensor input : original.inputs()) inputs.push_back(rematerialize(input, reader));
    const CursorScope beside(reader);
    ir::Node& copy = emit_typed(reader.graph(), original, inputs, {value->facts()});
    join_or_close(copy);
    return latest_copy_[value] = copy.output();
  }

  IsCheap is_cheap_;
  std::deque<FusionGroup> groups_;
  std::unordered_map<Tensor, FusionGroup*> group_of_;
  std::unordered_map<Tensor, Tensor> latest_copy_;
};

/// The tensor to read for an input, and where in it. That is what the input is sliced from, if the slice has long rows
/// and is not so small that keeping its source would waste memory.
std::pair<Tensor, Fused::Window> window_for(Tensor input) {
  constexpr int64_t kShortestRow = 32;
  constexpr int64_t kSmallestShare = 8;
  Fused::Window window{input->type().static_shape()};
  const ir::Node* slice = input->produced_by(ops::slice_op);
  if (!slice || !slice->input(0)->type().is_static() || !slice->input(1)->known()) return {input, window};
  const Shape whole = slice->input(0)->type().static_shape();
  const auto& [axes, steps] = slice->params.as<ops::Slicing>();
  if (steps != Shape(steps.size(), 1) || window.shape.back() < kShortestRow ||
      element_count(window.shape) * kSmallestShare < element_count(whole) ||
      !std::ranges::all_of(input->users(), [](const ir::Node* user) { return is_fusable(*user); }))
    return {input, window};
  const Shape starts = slice->input(1)->known().to_integers();
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t start = ops::resolve_slice(whole[axes[i]], starts[i], ops::kPastEnd, 1).start.size();
    window.offset += start * element_count({whole.begin() + axes[i] + 1, whole.end()});
  }
  return {slice->input(0), window};
}

void replace_by_fused_node(ir::Nodes members, const Shape& shape) {
  std::erase_if(members, [](const ir::Node* member) { return member->removed(); });

  const std::unordered_set<const ir::Node*> inside(members.begin(), members.end());
  std::unordered_map<Tensor, int> number_of;
  Tensors inputs;
  for (const ir::Node* member : members) {
    for (const Tensor input : member->inputs()) {
      if (!inside.contains(&input->producer()) && number_of.emplace(input, inputs.size()).second)
        inputs.push_back(input);
    }
  }

  Fused fused{shape};
  const Tensors read = inputs;
  for (Tensor& input : inputs) std::tie(input, fused.windows.emplace_back()) = window_for(input);
  if (members.empty() || (members.size() == 1 && inputs == read && !is_only_instruction(*members[0]))) return;
  Tensors escaping;
  for (const ir::Node* member : members) {
    const Tensor output = member->output();
    Fused::Instruction& instruction = fused.instructions.emplace_back(
        Fused::Instruction{member->def, output.dtype(), {}, output->type().static_shape() != shape});
    for (const Tensor input : member->inputs()) instruction.operands.push_back(number_of.at(input));
    number_of.emplace(output, number_of.size());
    if (std::ranges::all_of(output->users(), [&](const ir::Node* user) { return inside.contains(user); })) continue;
    fused.outputs.push_back(number_of.at(output));
    escaping.push_back(output);
  }

  std::vector<Facts> facts;
  for (const Tensor output : escaping) facts.push_back({output->type()});
  const CursorScope beside(*members.back());
  const ir::Node& node = emit_typed(members.back()->graph(), {.def = &fused_op, .params = fused}, inputs, facts);
  for (size_t i = 0; i < escaping.size(); ++i) ir::replace_uses(escaping[i], node.output(i));
}

}  // namespace

// Only made with static types, which are set directly, so they need no type rule.
constinit const OpDef fused_op{.name = "fused"};
constinit const OpDef sum_chunks_op{.name = "sum_chunks"};
constinit const OpDef sum_bands_op{.name = "sum_bands"};

Attributes Fused::describe() const {
  std::vector<std::string> names;
  for (const Instruction& instruction : instructions) names.emplace_back(instruction.op->name);
  return {{"ops", names}};
}

void fuse_elementwise(ir::Graph& graph, IsCheap is_cheap) {
  expose_fusions(graph, is_cheap);
  FusionPlanner planner(is_cheap);
  for (ir::Node* node : ir::live_nodes(graph)) {
    for (const ir::Region& region : node->regions) fuse_elementwise(*region.graph, is_cheap);
    check_interrupt();
    // Variables change at the end of the run, so an assignment need not close a group.
    if (!node->is(ops::assign_op)) planner.visit(*node);
  }
  ir::remove_dead_nodes(graph);
  for (const FusionGroup& group : planner.groups()) replace_by_fused_node(group.members, group.shape);
  ir::remove_dead_nodes(graph);
}

}  // namespace regraft
