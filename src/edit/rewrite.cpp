// Replacing a formula wherever a graph computes it.
//
// A function of tensors can only be built once its operands have types, and those are what is being looked for. So it
// is built on made-up types to propose operands, and again on the types of each proposal to confirm that.
#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "edit/bodies.h"
#include "edit/calls.h"
#include "edit/core_view.h"
#include "edit/kinds.h"
#include "edit/matching.h"
#include "edit/transaction.h"
#include "ir/order.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/shape.h"
#include "passes/patterns.h"
#include "regraft/message.h"

namespace regraft {
namespace {

/// A user's function, built for whatever types it is asked about.
class Patterns {
 public:
  explicit Patterns(const TensorFunction& function) : function_(function) {
    const auto all = [&](int rank) { return std::vector<Kind>(function.arity, {DType::float32, rank}); };
    for (const int rank : {2, 4, 3, 1, 5}) sketch(all(rank));
    for (size_t i = 0; i < function.arity; ++i) {
      for (const Kind& kind : {Kind{DType::boolean, 2}, {DType::int64, 2}, {DType::float32, 1}}) {
        std::vector<Kind> kinds = all(2);
        kinds[i] = kind;
        sketch(kinds);
      }
    }
    // A convolution with its bias.
    std::vector<Kind> layer = all(4);
    layer.back().rank = 1;
    sketch(layer);
    for (size_t trial = 0; sketches_.empty() && trial < kMostTrials && sketch_mixed(trial); ++trial) {
    }
    if (sketches_.empty()) throw first_error_->within("the pattern cannot be built");
  }

  /// One for each way in which the function's ops depend on its types.
  const std::vector<Pattern>& sketches() const { return sketches_; }

  bool convolves() const { return convolves_; }

  /// Null if the function does not take them.
  const Pattern* for_operands(const Tensors& operands) {
    Types types;
    std::string key;
    for (const Tensor operand : operands) key += to_string(types.emplace_back(operand->type()));
    if (std::ranges::any_of(types, &Type::is_list)) return nullptr;
    const auto [entry, is_new] = exact_.try_emplace(key);
    if (is_new) entry->second = build(types);
    return entry->second ? &*entry->second : nullptr;
  }

 private:
  struct Kind {
    DType dtype;
    int rank;
  };

  static constexpr size_t kMostTrials = 4096;

  std::optional<Pattern> build(const Types& types) {
    try {
      Pattern pattern(function_, types);
      const Tensor result = plain(pattern.graph->results()[0]);
      const ir::Nodes nodes = ir::ancestors_of({result});
      if (result->producer().role != ir::Role::computed) fail("it computes nothing");
      if (std::ranges::count(nodes, ir::Role::input, &ir::Node::role) < std::ssize(types))
        fail("it does not use all its arguments");
      return pattern;
    } catch (const Error& error) {
      if (!first_error_) first_error_ = error;
      return std::nullopt;
    }
  }

  /// Sizes are symbols, unless the function wants numbers.
  void sketch(const std::vector<Kind>& kinds) {
    constexpr int kDivisibleSize = 24;
    for (const Dim& size : {Dim::unknown(), Dim(kDivisibleSize)}) {
      Types types;
      for (const auto& [dtype, rank] : kinds) types.push_back({dtype, Dims(rank, size)});
      std::optional<Pattern> pattern = build(types);
      if (!pattern) continue;
      std::string spelling;
      for (const ir::Node* node : ir::ancestors_of(pattern->graph->results())) {
        spelling += node->op + ' ';
        convolves_ |= node->is(ops::conv_op);
      }
      if (spellings_.insert(spelling).second) sketches_.push_back(std::move(*pattern));
      return;
    }
  }

  /// Returns false once all mixtures have been tried.
  bool sketch_mixed(size_t trial) {
    constexpr Kind kKinds[] = {{DType::float32, 1}, {DType::float32, 4}, {DType::float32, 3}, {DType::float32, 2},
                               {DType::int64, 1},   {DType::int64, 2},   {DType::boolean, 2}, {DType::float32, 0}};
    std::vector<Kind> kinds(function_.arity);
    for (auto kind = kinds.rbegin(); kind != kinds.rend(); ++kind, trial /= std::size(kKinds))
      *kind = kKinds[trial % std::size(kKinds)];
    if (trial == 0) sketch(kinds);
    return trial == 0;
  }

  const TensorFunction& function_;
  std::vector<Pattern> sketches_;
  std::set<std::string> spellings_;
  std::map<std::string, std::optional<Pattern>> exact_;
  std::optional<Error> first_error_;
  bool convolves_ = false;
};

/// Rewrites one graph or draft, in one transaction.
class Rewriter {
 public:
  Rewriter(ir::Graph& graph, Patterns& patterns, const TensorFunction& replacement)
      : graph_(graph), patterns_(patterns), replacement_(replacement), edit_(graph) {}

  /// Builds the replacements, and returns how many.
  int64_t run() {
    for (const ir::Node* node : view_.add_all()) {
      for (const ir::Node* part : view_.parts_of(*node)) {
        if (std::ranges::any_of(part->outputs(), [&](Tensor root) { return rewrite_at(root, *node); })) break;
      }
    }
    return count_;
  }

  void commit() {
    edit_.commit("cannot rewrite the graph");
    std::ranges::copy(graph_.nodes(first_new_), std::back_inserter(leftovers_));
    std::erase_if(leftovers_,
                  [](const ir::Node* node) { return node->role == ir::Role::input || changes_state(*node); });
    remove_unused(graph_, leftovers_);
    hand_on_names();
  }

 private:
  /// Whether a node is a linear layer or has an activation, whose parts users think of as ops of their own.
  bool can_split(const ir::Node& node) const {
    const ir::Nodes parts = view_.parts_of(node);
    const auto is_product = [](const ir::Node* part) { return part->is(ops::matmul_op) || part->is(ops::conv_op); };
    const Tensor result = plain(view_.value_of(node.output()));
    return node.output_count() == 1 && (std::ranges::count_if(parts, is_product) == 1 ||
                                        result->produced_by(ops::relu_op) || result->produced_by(ops::clip_op));
  }

  /// Whether the value is a tensor of the graph, or can be made one.
  bool can_expose(Tensor value) const {
    const ir::Node& part = value->producer();
    if (view_.tensor_of(value) || value->known()) return true;
    const ir::Node* origin = view_.origin_of(part);
    const bool is_cheap = !is_float(value.dtype()) || only_moves(part) || part.is(ops::cast_op);
    return (part.def->kind != OpKind::structural || part.is(ops::identity_op)) &&
           (is_cheap || (origin && can_split(*origin))) &&
           std::ranges::all_of(part.inputs(), [&](Tensor operand) { return can_expose(operand); });
  }

  /// The outputs of the node that follow from `root`, if they can be built again around another value.
  Tensors outputs_after(Tensor root, const ir::Node& node) const {
    if (const Tensor tensor = view_.tensor_of(root)) return {tensor};
    if (node.output_count() != 1 || only_moves(root->producer())) return {};
    const Tensor result = view_.value_of(node.output());
    std::unordered_set<Tensor> later{root};
    for (const ir::Node* part : view_.parts_of(node)) {
      if (std::ranges::none_of(part->inputs(), [&](Tensor operand) { return later.contains(operand); })) continue;
      const auto is_at_hand = [&](Tensor operand) { return later.contains(operand) || can_expose(operand); };
      if (!part->regions.empty() || !(only_moves(*part) || part->is(ops::shape_of_op) || can_split(node)) ||
          (part->def->kind == OpKind::structural && !part->is(ops::identity_op)) ||
          !std::ranges::all_of(part->inputs(), is_at_hand))
        return {};
      for (const Tensor output : part->outputs()) later.insert(output);
    }
    return later.contains(result) ? node.outputs() : Tensors();
  }

  /// The value as a tensor of the graph. `built` holds those that have been made, or that stand for others.
  Tensor expose(Tensor value, ir::TensorMap& built) {
    if (const auto found = built.find(value); found != built.end()) return found->second;
    if (const Tensor tensor = view_.tensor_of(value)) return replaced_.contains(tensor) ? replaced_.at(tensor) : tensor;
    return rebuild(value, built);
  }

  Tensor rebuild(Tensor value, ir::TensorMap& built) {
    const ir::Node& part = value->producer();
    if (value->known()) return built[value] = constant(graph_, value->known());
    if (part.is(ops::identity_op)) return expose(part.input(value->index()), built);
    Tensors operands;
    for (const Tensor operand : part.inputs()) operands.push_back(expose(operand, built));
    const Tensors results = emit_many(graph_, *part.def, operands, part.params);
    for (const Tensor output : part.outputs()) built[output] = results[output->index()];
    return built[value];
  }

  bool rewrite_at(Tensor root, const ir::Node& node) {
    if (root->known()) return false;
    if (search(root, {root, {}}, node)) return true;
    const bool may_follow_convolution = patterns_.convolves() && !only_moves(root->producer());
    const Transposed inner = may_follow_convolution ? channels_first(root, matcher_.walls) : Transposed();
    return inner.value && search(root, inner, node);
  }

  /// `root` is `as` once that is transposed.
  bool search(Tensor root, const Transposed& as, const ir::Node& node) {
    std::vector<Tensors> tried;
    const auto try_operands = [&](Tensors operands) {
      // A weight is of more use than a copy of it.
      for (Tensor& operand : operands) {
        const Tensor original = plain(operand, matcher_.walls);
        if (original->producer().cell || !view_.tensor_of(operand)) operand = original;
      }
      if (std::ranges::count(tried, operands) > 0) return false;
      tried.push_back(operands);
      // The 1 of a reciprocal is no factor of the user's.
      const auto is_fit = [&](Tensor x) { return can_expose(x) && (view_.tensor_of(x) || number_in(x) != 1); };
      if (!std::ranges::all_of(operands, is_fit)) return false;
      const Pattern* pattern = patterns_.for_operands(operands);
      return pattern && matcher_.confirm(*pattern, as.value, operands) && replace(root, as, node, operands);
    };
    return std::ranges::any_of(patterns_.sketches(),
                               [&](const Pattern& sketch) { return matcher_.propose(sketch, as.value, try_operands); });
  }

  bool replace(Tensor root, const Transposed& as, const ir::Node& node, const Tensors& operands) {
    const Tensors outputs = outputs_after(root, node);
    if (outputs.empty()) return false;
    const Tensor old = outputs[0];
    const size_t first = graph_.id_limit();
    Tensors arguments;
    Tensor made = build_in(graph_, [&] {
      ir::TensorMap built;
      for (const Tensor operand : operands) arguments.push_back(expose(operand, built));
      Tensor result = replacement_.call(arguments);
      if (!result) return result;
      result = visible_from(graph_, result);
      if (!compatible(result->type(), as.value->type())) {
        fail(result.dtype() == root.dtype() ? Error::Kind::invalid : Error::Kind::dtype,
             "cannot rewrite {}: the pattern gives {} there, and the replacement {}", node.describe(), as.value->type(),
             result->type());
      }
      if (!as.order.empty()) result = ops::transpose(result, as.order);
      built[root] = result;
      return view_.tensor_of(root) ? result : rebuild(view_.value_of(old), built);
    });
    if (!made) return false;
    // The replacement may use any tensor of the graph.
    const NodeSet upstream = upstream_of(made, node, old);
    edit_.reroute(old, made, [&](const ir::Node& reader, size_t) { return !upstream.contains(&reader); });
    replaced_[old] = made;
    if (static_cast<size_t>(made->producer().id()) >= first && made->producer().role == ir::Role::computed)
      heirs_.emplace_back(old, made);
    matcher_.walls.insert(view_.value_of(old));
    leave(old->producer());
    ++count_;
    return true;
  }

  /// Marks for removal all that may have served only this node.
  void leave(ir::Node& last) {
    for (ir::Nodes pending{&last}; !pending.empty();) {
      ir::Node* node = pending.back();
      pending.pop_back();
      if (!left_.insert(node).second) continue;
      leftovers_.push_back(node);
      std::ranges::copy(predecessors(*node), std::back_inserter(pending));
    }
  }

  void hand_on_names() {
    for (const auto& [old, made] : heirs_) {
      if (!old->producer().removed() || made->producer().removed()) continue;
      graph_.set_name(made, old->name());
      if (made->index() == 0 && !graph_.find_node(old->producer().name()))
        graph_.set_name(made->producer(), old->producer().name());
    }
    publish(graph_);
  }

  ir::Graph& graph_;
  Patterns& patterns_;
  const TensorFunction& replacement_;
  Transaction edit_;
  size_t first_new_ = graph_.id_limit();
  CoreView view_{graph_, CoreView::Purpose::rewriting};
  Matcher matcher_;
  ir::TensorMap replaced_;
  std::vector<std::pair<Tensor, Tensor>> heirs_;
  ir::Nodes leftovers_;
  NodeSet left_;
  int64_t count_ = 0;
};

}  // namespace

int64_t Graph::rewrite(const TensorFunction& pattern, const TensorFunction& replacement) {
  check_editable(*graph_);
  if (pattern.arity == 0 || pattern.arity != replacement.arity)
    fail("the pattern takes {} tensors and the replacement {}; both must take the same, and at least one",
         pattern.arity, replacement.arity);
  Patterns patterns(pattern);
  open_calls(*graph_);
  // The bodies that a replacement brings along are not searched.
  std::vector<ir::Graph*> graphs;
  for_each_graph(*graph_, [&](ir::Graph& graph) { graphs.push_back(&graph); });
  const BulkEdit bulk(*graph_);
  // None is committed before all are built, since the replacement may throw.
  std::list<Rewriter> rewriters;
  int64_t count = 0;
  for (auto graph = graphs.rbegin(); graph != graphs.rend(); ++graph) {
    const int64_t own = rewriters.emplace_back(**graph, patterns, replacement).run();
    if (own == 0) rewriters.pop_back();
    count += own;
  }
  for (Rewriter& rewriter : rewriters) rewriter.commit();
  return count;
}

}  // namespace regraft
