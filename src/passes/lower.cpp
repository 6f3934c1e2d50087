#include "passes/lower.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "autodiff/gradient.h"
#include "autodiff/vmap.h"
#include "autodiff/widen.h"
#include "ir/order.h"
#include "ops/builder.h"
#include "passes/pipeline.h"
#include "passes/recognize.h"

namespace regraft {
namespace {

/// Lowers only to learn types, which it writes back to the user's graph.
class Inference : public Lowering {
 public:
  explicit Inference(ir::Graph& target) : Lowering(target) {}

  void run(const ir::Graph& snapshot) {
    ir::TensorMap mapping;
    for (const Tensor parameter : snapshot.parameters()) {
      const Facts& facts = parameter->source->facts();
      const Tensor lowered = facts.known ? constant(graph(), facts.known) : stand_in(facts.type);
      if (lowered && facts.elements) lowered->set_facts(facts);
      bind(parameter, lowered, mapping);
    }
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

/// Recognises layers before anything differentiates them, since a backward pass reads all their inner values.
class RecognizingLowering : public Lowering {
 public:
  RecognizingLowering(ir::Graph& target, const LowerOptions& options)
      : Lowering(target, options), recognizes_(options.recognizes), loops_over_rows_(options.loops_over_rows) {}

 private:
  void lower_node(const ir::Node& node, ir::TensorMap& mapping) override {
    if (recognizes_ && !node.dialect && (node.is(gradient_op) || node.op == kFloat32Derivatives)) {
      ir::Graph& region = graph().cursor.region ? *graph().cursor.region : graph();
      recognize_layers(region, still_to_be_read(node.graph(), mapping, region), true);
    }
    Lowering::lower_node(node, mapping);
  }

  Tensors build(const ir::Node& node, const Tensors& inputs) override {
    if (loops_over_rows_ && node.is(ops::vmap_op)) return ops::expand_vmap_as_loop(node, inputs, *this);
    return Lowering::build(node, inputs);
  }

  /// The values in `region` that stand for one which a node of `source` will read when its turn comes.
  static Tensors still_to_be_read(const ir::Graph& source, const ir::TensorMap& mapping, const ir::Graph& region) {
    Tensors values;
    for (const ir::Node* node : ir::ancestors({&source.exit()})) {
      if (node->output_count() > 0 && mapping.contains(node->output())) continue;
      for (const Tensor input : node->inputs()) {
        const auto found = mapping.find(input);
        if (found != mapping.end() && found->second && &found->second->graph() == &region)
          values.push_back(found->second);
      }
    }
    return values;
  }

  bool recognizes_;
  bool loops_over_rows_;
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
  std::ranges::copy_if(graph.results(), std::back_inserter(fetches),
                       [](Tensor result) { return static_cast<bool>(result); });
  std::ranges::copy(graph.exit().control_inputs(), std::back_inserter(targets));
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
  RecognizingLowering lowering(*graph, options);
  const auto fill = [&](ir::Graph& empty) {
    for (const Tensor result : lowering.inline_region(snapshot, empty.parameters())) empty.exit().add_input(result);
    if (options.recognizes) recognize_layers(empty, empty.results(), false);
  };
  run_passes(*graph, {{"lower", fill}});
  return {graph, std::move(lowering.constants)};
}

void infer_facts(ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    // A body is told what its parameters are.
    if (graph.builder && node->role == ir::Role::input) continue;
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

}  // namespace regraft
