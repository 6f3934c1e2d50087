// What stops a graph's outputs. Only lowering can tell: an op that has a row may refuse a dtype or an attribute, and
// one that has none may lie in a branch that is never taken.
#include <algorithm>
#include <unordered_set>

#include "api/strings.h"
#include "ir/order.h"
#include "passes/cases.h"
#include "regraft/graph.h"
#include "regraft/named.h"

namespace regraft {
namespace {

/// Lowers a snapshot as far as it can be, and notes what fails for reasons of its own.
class ObstacleSurvey : public CaseLowering {
 public:
  ObstacleSurvey(const ir::Graph& source, ir::Graph& scratch)
      : CaseLowering(scratch, {}, ops::Coincidences::ignored), source_(source) {}

  std::vector<Obstacle> run(const ir::Graph& snapshot) && {
    ir::TensorMap mapping;
    for (const Tensor input : snapshot.parameters()) mapping[input] = stand_in(input->source->declared);
    for (ir::Node* node : ir::live_nodes(snapshot)) {
      if (node->role != ir::Role::input) {
        survey(*node, mapping);
      } else if (holds_strings(node->output()->source) && !node->output()->users().empty()) {
        add(*node, advice_on_inputs());
      } else if (!mapping.contains(node->output())) {
        mapping[node->output()] = stand_in(node->output()->declared);
      }
    }
    return std::move(found_);
  }

 private:
  /// Names the numbers to feed in place of strings.
  const std::string& advice_on_inputs() {
    if (input_advice_.empty()) {
      Tensors numbers = values_of(source_.outputs);
      std::erase_if(numbers, holds_strings);
      input_advice_ = advice_on_strings(source_, numbers, {})
                          .value_or("it takes strings, which cannot be fed; feed the numbers that are made of them");
    }
    return input_advice_;
  }

  void survey(ir::Node& node, ir::TensorMap& mapping) {
    refusal_.reset();
    const auto is_there = [&](Tensor input) { return !input || mapping[input]; };
    // Each input without a rank multiplies the cases to try.
    const auto lacks_rank = [&](Tensor input) { return input && !mapping[input].has_rank(); };
    const bool is_lowered = std::ranges::all_of(node.inputs(), is_there) &&
                            (!node.regions.empty() || std::ranges::count_if(node.inputs(), lacks_rank) <= 2) &&
                            try_lowering(node, mapping);
    if (is_lowered && !refusal_) return;
    const size_t known = found_.size();
    add_missing_ops(node, node, "");
    if (refusal_ && found_.size() == known) add(node, *refusal_);
    if (is_lowered) return;
    for (const Tensor output : node.outputs()) mapping[output] = stand_in(output->declared);
  }

  bool try_lowering(ir::Node& node, ir::TensorMap& mapping) {
    try {
      lower_nodes({&node}, mapping);
      return true;
    } catch (const Error& error) {
      // A run knows all ranks, and the values of small inputs.
      const auto has_rank = [&](Tensor input) { return !input || mapping[input].has_rank(); };
      if (error.kind() != Error::Kind::needs_constant && std::ranges::all_of(node.inputs(), has_rank))
        refusal_ = error.what();
      return false;
    }
  }

  /// A branch keeps an error to itself until it is taken.
  void lower_node(const ir::Node& node, ir::TensorMap& mapping) override {
    try {
      Lowering::lower_node(node, mapping);
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::unsupported && !refusal_) refusal_ = error.what();
      throw;
    }
  }

  /// Null if nothing can be built on a value of this type.
  Tensor stand_in(const Type& type) {
    if (type.dtype == DType::unknown || type.dtype == DType::string) return {};
    return emit_typed(graph(), {.def = &ir::input_op}, {}, {facts_for(type)}).output();
  }

  /// `node` is `outer`, or lies at `place` within it.
  void add_missing_ops(const ir::Node& outer, const ir::Node& node, const std::string& place) {
    const bool is_of_a_file = node.dialect && node.role == ir::Role::computed;
    if (const auto reason = is_of_a_file ? node.dialect->obstacle(node) : std::nullopt) {
      // The nodes of a TensorFlow 1 loop are the user's own, though they are in a region by now.
      const bool is_users_own = node.output_count() > 0 && node.output()->source;
      return is_users_own ? add(node, *reason) : add(outer, place + *reason);
    }
    for (const ir::Region& region : node.regions) {
      if (!surveyed_.insert(region.graph.get()).second) continue;
      for (const ir::Node* inner : ir::live_nodes(*region.graph)) {
        add_missing_ops(outer, *inner,
                        text("{}in its {}, node {} ({}): ", place, region.name, quote(inner->name()), inner->op));
      }
    }
  }

  void add(const ir::Node& node, std::string reason) {
    if (const std::string own = node.describe() + ": "; reason.starts_with(own)) reason.erase(0, own.size());
    ir::Node* original = source_.find_node(node.name());
    for (const Tensor output : node.outputs()) {
      if (!original && output->source) original = &output->source->producer();
    }
    if (original) found_.push_back({Node(original), std::move(reason)});
  }

  const ir::Graph& source_;
  std::vector<Obstacle> found_;
  std::string input_advice_;
  /// Why the node at hand fails.
  std::optional<std::string> refusal_;
  std::unordered_set<const ir::Graph*> surveyed_;
};

std::shared_ptr<ir::Graph> snapshot_of_outputs(const ir::Graph& graph) {
  Tensors feeds = values_of(graph.inputs);
  std::ranges::sort(feeds, {}, [](Tensor feed) { return std::pair(feed->producer().id(), feed->index()); });
  feeds.erase(std::unique(feeds.begin(), feeds.end()), feeds.end());
  return ir::snapshot(graph, feeds, values_of(graph.outputs), graph.outputs.empty() ? graph.nodes() : ir::Nodes());
}

}  // namespace

std::vector<Obstacle> Graph::obstacles() const {
  std::shared_ptr<ir::Graph> snapshot = snapshot_of_outputs(*graph_);
  try {
    restructure(*snapshot);
  } catch (const Error&) {
    // The nodes of the faulty loop or branch then fail one by one.
    snapshot = snapshot_of_outputs(*graph_);
  }
  ir::Graph scratch(graph_->evaluator(), ir::Graph::Stage::lowered);
  std::vector<Obstacle> found = ObstacleSurvey(*graph_, scratch).run(*snapshot);
  for (const auto& [name, output] : graph_->outputs) {
    if (output.dtype() == DType::string && found.empty())
      found.push_back({output.node(),
                       advice_on_strings(*graph_, {output}, {}).value_or("it gives strings, which no array can hold")});
  }
  return found;
}

}  // namespace regraft
