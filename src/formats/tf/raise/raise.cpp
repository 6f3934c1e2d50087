#include "formats/tf/raise/raise.h"

#include "formats/formulas.h"
#include "formats/tf/raise/table.h"
#include "ops/cases.h"
#include "passes/layout.h"
#include "passes/pipeline.h"

namespace regraft::tf {
namespace {

using namespace ops;

Target tensorflow() {
  const auto emit = [](const CoreNode& n, std::string_view op, const Tensors& inputs, Attributes attrs) {
    return n.node().def->kind == OpKind::elementwise ? broadcasting(n, op, inputs)
                                                     : standard(op, inputs, n.type(), std::move(attrs));
  };
  return {"TensorFlow", Dtypes::all(), emit};
}

Tensor random_run_key(ir::Graph& graph) {
  const Tensors inputs{narrow(graph, Array(Shape{})), to_indices(graph, INT64_MIN), to_indices(graph, INT64_MAX)};
  return standard("RandomUniformInt", inputs, Type::of(DType::int64, {}), {{"Tout", DType::int64}});
}

Tensors as_converter_knows(const ir::Node& node) {
  const Tensor whole = regroup_gelu(node);
  return whole ? Tensors{whole} : Tensors{};
}

Raiser early_raiser(Target& target) {
  return {target, {convolution_raisings(), pooling_raisings(), composite_raisings()}};
}
Raiser late_raiser(Target& target) {
  return {target,
          {elementwise_raisings(), complex_raisings(), movement_raisings(), indexing_raisings(), reduction_raisings(),
           list_raisings()}};
}

}  // namespace

void put_channels_last(ir::Graph& lowered) {
  Target target = tensorflow();
  const Raiser early = early_raiser(target);
  const Raiser late = late_raiser(target);
  const auto lay_out = [](ir::Graph& graph) { assign_layouts(graph, [](const ir::Node&, Layouts&) { return false; }); };
  const Pipeline passes{
      rewriting("raise-layers", [&](const ir::Node& node) { return late.covers(node) ? Tensors{} : early(node); }),
      {"layout", lay_out},
      rewriting("simplify"),
      rewriting("fuse-norms", fuse_batch_normalization),
      rewriting("regroup-gelus", as_converter_knows),
  };
  run_passes(lowered, passes);
}

void raise_all(ir::Graph& lowered) {
  Target target = tensorflow();
  const Raiser early = early_raiser(target);
  const Raiser late = late_raiser(target);
  const auto raise = [&](const ir::Node& node) -> Tensors {
    if (late.covers(node)) return late(node);
    if (node.def->kind == OpKind::structural) return {};
    Tensors outputs = early(node);
    if (outputs.empty()) unsupported("the op {} cannot be written for TensorFlow", node.op);
    return outputs;
  };
  const Pipeline passes{
      {"expand-splices", expand_splices},
      {"share-run-key", [](ir::Graph& graph) { share_run_key(graph, random_run_key(graph)); }},
      rewriting("raise", raise),
  };
  run_passes(lowered, passes);
}

}  // namespace regraft::tf
