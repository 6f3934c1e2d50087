#include "passes/lower.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "autodiff/dependence.h"
#include "autodiff/gradient.h"
#include "base/limits.h"
#include "ir/order.h"
#include "ops/builder.h"
#include "ops/training.h"
#include "passes/pipeline.h"

namespace regraft {
namespace {

class Lowering : public Lowerer {
 public:
  explicit Lowering(ir::Graph& target, const LowerOptions& options = {}) : target_(target), options_(options) {}

  ir::Graph& graph() const override { return target_; }
  Tensor lowered(Tensor earlier) const override { return scope_.mapping->at(earlier); }
  bool training() const override { return options_.training && !scope_.has_own_mode; }
  const TrainingMode* mode() const override { return options_.training.get(); }
  void note(const std::string& text) override {
    if (options_.note) options_.note(text);
  }

  Tensors inline_region(const ir::Graph& region, const Tensors& arguments) override {
    if (arguments.size() != region.parameters().size()) {
      fail("a subgraph or function has {} inputs, but is given {}", region.parameters().size(), arguments.size());
    }
    check_nesting(depth(), "subgraphs and functions");
    const ir::Nodes nodes = ir::live_nodes(region);
    // A loop's body is built more than once to find its types, so the work can double with each level of nesting.
    if (depth() > 0) check_node_count(inlined_ += std::max(std::ssize(nodes), kLeastRegionSize));
    const Nesting nesting(gradient_targets_, nodes);
    ir::TensorMap mapping;
    for (size_t i = 0; i < arguments.size(); ++i) bind(region.parameters()[i], arguments[i], mapping);
    lower_nodes(nodes, mapping);
    return look_up(region.results(), mapping);
  }

  void lower_nodes(const ir::Nodes& nodes, ir::TensorMap& mapping) {
    for (const ir::Node* node : nodes) {
      if (node->role != ir::Role::input || !mapping.contains(node->output())) lower_node(*node, mapping);
    }
  }

  decltype(Lowered::constants) constants;

 protected:
  virtual void bind(Tensor value, Tensor lowered, ir::TensorMap& mapping) {
    // Lowering may map several tensors to one, and each x of a gradient must collect only its own part.
    const bool is_target = lowered && depth() > 0 && gradient_targets_.back().contains(value);
    mapping[value] = is_target ? ops::identity(lowered) : lowered;
    if (is_target) mapping[value]->producer().op = kGradientTarget;
    if (options_.label_for && lowered && lowered->label.empty() && value->source)
      lowered->label = options_.label_for(value->source);
  }

  virtual void lower_node(const ir::Node& node, ir::TensorMap& mapping) {
    const bool is_source = node.graph().stage() == ir::Graph::Stage::source;
    ir::Graph::Cursor cursor = target_.cursor;
    cursor.origin = is_source ? std::make_shared<const std::string>(node.describe()) : node.origin;
    const CursorScope scope(target_, cursor);
    const ScopeGuard entered(scope_, {&mapping, scope_.has_own_mode || has_own_mode(node)});
    const ir::Node& exit = (cursor.region ? *cursor.region : target_).exit();
    const size_t known_effects = exit.control_inputs().size();
    try {
      const Tensors outputs = build(node, look_up(node.inputs(), mapping));
      for (size_t i = known_effects; i < exit.control_inputs().size(); ++i)
        ops::pass_out_moved_statistics(*exit.control_inputs()[i]);
      for (size_t i = 0; i < node.output_count(); ++i) {
        const Tensor lowered = i < outputs.size() ? outputs[i] : Tensor();
        if (!lowered && !node.output(i)->users().empty()) unsupported("output {} is not supported", i);
        bind(node.output(i), lowered, mapping);
      }
    } catch (const Error& error) {
      // Only the innermost node is named.
      if (!is_source || error.what() == last_message_) throw;
      last_message_ = error.within(*cursor.origin).what();
      throw Error(error.kind(), last_message_);
    }
  }

  virtual Tensors build(const ir::Node& node, const Tensors& inputs) {
    if (node.role == ir::Role::input) fail("this input is needed, but was not fed");
    if (node.role != ir::Role::computed) return {read_stored(node)};
    if (node.dialect) return node.dialect->lower(node, inputs, *this);
    if (node.def->expand) return node.def->expand(node, inputs, *this);
    return emit_many(target_, *node.def, inputs, node.params);
  }

  size_t depth() const { return gradient_targets_.size(); }

 private:
  /// Opening a region costs about as much as lowering this many nodes.
  static constexpr ptrdiff_t kLeastRegionSize = 64;

  /// Lives while the nodes of one region are lowered.
  struct Nesting {
    Nesting(std::vector<TensorSet>& targets, const ir::Nodes& nodes) : stack(targets) {
      TensorSet& xs = stack.emplace_back();
      for (const ir::Node* node : nodes) {
        for (size_t i = 0; node->is(gradient_op) && i < node->inputs().size(); ++i) {
          if (is_gradient_target(*node, i)) xs.insert(node->input(i));
        }
      }
    }
    ~Nesting() { stack.pop_back(); }
    std::vector<TensorSet>& stack;
  };

  /// What holds while one node is lowered.
  struct NodeScope {
    const ir::TensorMap* mapping;
    bool has_own_mode;
  };

  struct ScopeGuard {
    ScopeGuard(NodeScope& scope, NodeScope inner) : current(scope), outer(std::exchange(scope, inner)) {}
    ~ScopeGuard() { current = outer; }
    NodeScope& current;
    NodeScope outer;
  };

  bool has_own_mode(const ir::Node& node) const {
    return training() && node.dialect && !node.regions.empty() && node.dialect->has_own_mode(node);
  }

  static Tensors look_up(const Tensors& values, const ir::TensorMap& mapping) {
    Tensors lowered;
    lowered.reserve(values.size());
    for (const Tensor value : values) {
      const auto found = mapping.find(value);
      if (value && found == mapping.end()) fail("{} depends on itself: the graph has a cycle", quote(value->name()));
      lowered.push_back(value ? found->second : Tensor());
    }
    return lowered;
  }

  Tensor read_stored(const ir::Node& node) {
    if (node.role != ir::Role::constant) return emit_stored(target_, node.cell, node.role);
    if (node.graph().stage() == ir::Graph::Stage::source) constants.emplace_back(node.cell, node.cell->version());
    return constant(target_, node.cell->read());
  }

  ir::Graph& target_;
  LowerOptions options_;
  NodeScope scope_ = {};
  /// What is differentiated against in each region that is being inlined, the innermost last.
  std::vector<TensorSet> gradient_targets_;
  std::string last_message_;
  int64_t inlined_ = 0;
};

/// Lowers only to learn types, which it writes back to the user's graph.
class Inference : public Lowering {
 public:
  explicit Inference(ir::Graph& target) : Lowering(target) {}

  void run(const ir::Graph& snapshot) {
    ir::TensorMap mapping;
    for (const Tensor parameter : snapshot.parameters())
      bind(parameter, stand_in(parameter->source->declared), mapping);
    lower_nodes(ir::ancestors(snapshot.nodes()), mapping);
  }

 private:
  void bind(Tensor value, Tensor lowered, ir::TensorMap& mapping) override {
    mapping[value] = lowered;
    if (lowered && value->source) value->source->set_facts(lowered->facts());
  }

  void lower_node(const ir::Node& node, ir::TensorMap& mapping) override {
    if (depth() > 0) return Lowering::lower_node(node, mapping);
    std::shared_ptr<const Error> cause;
    bool has_inputs = true;
    for (const Tensor input : node.inputs()) {
      if (!input) continue;
      const auto found = mapping.find(input);
      has_inputs &= found != mapping.end() && found->second;
      if (!cause && (found == mapping.end() || !found->second || !found->second.has_rank())) cause = input->failure;
    }
    try {
      if (has_inputs) Lowering::lower_node(node, mapping);
    } catch (const Error& error) {
      has_inputs = false;
      if (!cause) cause = std::make_shared<const Error>(error);
    }
    for (const Tensor output : node.outputs()) {
      if (!has_inputs) bind(output, stand_in(output->declared), mapping);
      if (has_inputs && mapping[output] && mapping[output].has_rank()) continue;
      output->failure = cause;
      if (output->source) output->source->failure = cause;
    }
  }

  Tensors build(const ir::Node& node, const Tensors& inputs) override {
    if (!node.is(gradient_op)) return Lowering::build(node, inputs);
    Tensors gradients;
    for (const Type& type : gradient_types(node, inputs)) gradients.push_back(stand_in(type));
    return gradients;
  }

  /// A value of which only the type is known, or null if not even that.
  Tensor stand_in(const Type& type) {
    if (type.dtype == DType::unknown) return {};
    return emit_typed(graph(), {.def = &ir::input_op}, {}, {facts_for(type)}).output();
  }
};

/// A snapshot of every node: the inputs are fed, and whatever nothing reads is asked for.
std::shared_ptr<ir::Graph> snapshot_of_everything(const ir::Graph& graph) {
  Tensors feeds;
  Tensors fetches;
  ir::Nodes targets;
  for (ir::Node* node : graph.nodes()) {
    const Tensors outputs = node->outputs();
    const bool is_read = std::ranges::any_of(outputs, [](Tensor output) { return !output->users().empty(); });
    if (node->role == ir::Role::input) {
      feeds.push_back(node->output());
    } else if (!is_read && node->control_users().empty()) {
      fetches.insert(fetches.end(), outputs.begin(), outputs.end());
      if (outputs.empty()) targets.push_back(node);
    }
  }
  return ir::snapshot(graph, feeds, fetches, targets);
}

}  // namespace

void restructure(ir::Graph& snapshot) {
  std::set<std::string_view> seen;
  std::vector<std::shared_ptr<const Dialect>> dialects;
  for (std::vector<const ir::Graph*> pending{&snapshot}; !pending.empty();) {
    const ir::Graph& graph = *pending.back();
    pending.pop_back();
    for (const ir::Node* node : graph.nodes()) {
      if (node->dialect && seen.insert(node->dialect->name()).second) dialects.push_back(node->dialect);
      // A model may have been grafted into the body of a user's loop or branch.
      for (size_t i = 0; !node->dialect && i < node->regions.size(); ++i) pending.push_back(&node->region(i));
    }
  }
  for (const auto& dialect : dialects) dialect->restructure(snapshot);
}

Lowered lower(const ir::Graph& snapshot, const std::vector<Facts>& feeds, const LowerOptions& options) {
  auto graph = std::make_shared<ir::Graph>(snapshot.evaluator(), ir::Graph::Stage::lowered);
  for (const Facts& facts : feeds) graph->add_parameter(facts);
  Lowering lowering(*graph, options);
  const auto fill = [&](ir::Graph& empty) {
    for (const Tensor result : lowering.inline_region(snapshot, empty.parameters())) empty.exit().add_input(result);
  };
  run_passes(*graph, {{"lower", fill}});
  return {graph, std::move(lowering.constants)};
}

void infer_facts(ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    for (const Tensor output : node->outputs()) {
      output->set_facts({node->cell ? Type::of(node->cell->read()) : output->declared});
      output->failure = nullptr;
    }
  }
  std::shared_ptr<ir::Graph> snapshot = snapshot_of_everything(graph);
  try {
    restructure(*snapshot);
  } catch (const Error&) {
    // The faulty part may never be run. Everything outside loops and branches can still be typed.
    snapshot = snapshot_of_everything(graph);
  }
  ir::Graph scratch(graph.evaluator(), ir::Graph::Stage::lowered);
  Inference(scratch).run(*snapshot);
}

void replay(ir::Graph& target, const Tensors& wanted, ir::TensorMap& mapping) {
  replay_nodes(target, ancestors_of(wanted), mapping);
}

void replay_nodes(ir::Graph& target, const ir::Nodes& nodes, ir::TensorMap& mapping) {
  Lowering(target).lower_nodes(nodes, mapping);
}

}  // namespace regraft
