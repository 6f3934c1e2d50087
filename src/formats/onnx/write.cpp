#include "formats/onnx/write.h"

#include <algorithm>

#include "autodiff/gradient.h"
#include "formats/export.h"
#include "formats/onnx/coefficients.h"
#include "formats/onnx/merged.h"
#include "formats/onnx/raise/raise.h"
#include "formats/onnx/write/graph.h"
#include "formats/onnx/write/sources.h"
#include "formats/onnx/write/training.h"
#include "formats/selection.h"
#include "ir/queries.h"

namespace regraft::onnx {
namespace {

constexpr int kOldestOpset = 9;
constexpr int kDefaultOpset = 18;
/// The newest that onnxruntime accepts.
constexpr int kNewestOpset = 28;

/// A model from ONNX keeps its opset, also with a few ops added, but not with a backward pass or another format's
/// model.
int default_opset(const ir::Graph& graph, int own) {
  bool is_as_read = true;
  bool is_mostly_as_read = own >= kOldestOpset;
  for (const ir::Node* node : ir::nodes_behind(graph.outputs)) {
    const Record* record = record_of(*node);
    if (node->role != ir::Role::computed || (record && (!record->domain.empty() || record->opset == own))) continue;
    is_as_read = false;
    if (node->is(gradient_op) || (node->dialect && !record)) is_mostly_as_read = false;
  }
  return own > 0 && (is_as_read || is_mostly_as_read) ? own : std::max(own, kDefaultOpset);
}

/// Lowering takes an optional for a list, and the file would then give a sequence in its place.
void check_optional_outputs(const ir::Graph& selected, const proto::GraphProto& written) {
  for (const auto& [key, output] : selected.outputs) {
    if (!is_optional(recorded_container(output))) continue;
    const auto declared = std::ranges::find(written.output(), key, &proto::ValueInfoProto::name);
    if (declared != written.output().end() && declared->type().has_optional_type()) continue;
    unsupported("{}: an optional output can only come from nodes that are saved as they were loaded; leave {} out",
                output->producer().describe(), quote(key));
  }
}

ExportedModel build_at(ir::Graph& graph, const SaveOptions& options, const Sources& sources, raising::Target& target,
                       bool has_step) {
  const ExportTarget steps{
      .keeps = [&](const ir::Node& node) { return can_stay_classical(node, has_step) && sources.keeps(node, target); },
      .optimize = [&](ir::Graph& lowered) { raise_layers(lowered, target); },
      .raise = [&](ir::Graph& lowered) { raise_the_rest(lowered, target); },
      .needs_ranks = true,
      .has_cases = true,
      .has_complex = false,
  };
  const std::shared_ptr<ir::Graph> prepared = prepare_export(graph, options, steps);
  embed_coefficients(*prepared);
  store_as_exported(*prepared, has_step);
  ExportedModel exported = sources.start_model(*prepared, target.opset);
  write_graph(*prepared, !options.inputs, target, exported);
  return exported;
}

ExportedModel build_model(const SaveRequest& request) {
  ir::Graph& graph = request.graph;
  const SaveOptions& options = request.options;
  const std::optional<Graph> step = request.step ? std::optional(request.step()) : std::nullopt;
  const std::shared_ptr<ir::Graph> selected = select_for_saving(graph, options);
  const Sources sources(*selected);
  const int opset = options.opset.value_or(default_opset(*selected, sources.opset()));
  if ((opset < kOldestOpset || opset > kNewestOpset) && (opset != sources.opset() || opset == 0)) {
    fail("the opset must be from {} to {}, but is {}", kOldestOpset, kNewestOpset, opset);
  }
  const auto build = [&](raising::Target& target) {
    ExportedModel exported = build_at(graph, options, sources, target, step.has_value());
    if (target.needed_opset == 0) check_optional_outputs(*selected, exported.model->graph());
    if (step) {
      add_training_info(exported, build_at(*step->operator->(), {}, sources, target, true), graph, options);
    } else {
      exported.model->clear_training_info();
    }
    return exported;
  };
  raising::Target target = target_at(opset);
  ExportedModel exported = build(target);
  const std::string obstacle = target.obstacle;
  // The opset decides which nodes are kept and how the others are raised, so a higher one may end other needs too.
  while (target.needed_opset > 0) {
    target = target_at(std::max(target.needed_opset, options.opset ? 0 : kDefaultOpset));
    exported = build(target);
  }
  if (options.opset && target.opset != opset)
    unsupported("{}; the lowest opset that can hold this graph is {}", obstacle, target.opset);
  return exported;
}

}  // namespace

void write(const SaveRequest& request, const std::string& path) { store(build_model(request), path); }
void encode(const SaveRequest& request, const ByteSink& sink) { serialize(build_model(request), sink); }

}  // namespace regraft::onnx
