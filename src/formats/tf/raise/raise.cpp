#include "formats/tf/raise/raise.h"

#include <unordered_map>

#include "formats/tf/raise/lists.h"
#include "formats/tf/raise/table.h"
#include "ir/order.h"
#include "passes/layout.h"

namespace regraft::tf {
namespace {

using namespace ops;

DType widened(DType dtype, Kernels kernels) {
  if (kernels == Kernels::all) return dtype;
  if (dtype == DType::boolean) return DType::int32;
  if (kernels == Kernels::numbers) return dtype;
  if (is_unsigned(dtype)) return promote(dtype, DType::int32);
  return kernels == Kernels::wide ? promote(dtype, is_float(dtype) ? DType::float32 : DType::int32) : dtype;
}

Tensors compute_in(DType dtype, const ir::Node& node) {
  Tensors inputs = node.inputs();
  for (Tensor& input : inputs) {
    if (input.dtype() == node.input(0).dtype()) input = cast(input, dtype);
  }
  Tensors outputs = emit_many(node.graph().root(), *node.def, inputs, node.params);
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = to_tensor(node.graph(), outputs[i], node.output(i).dtype());
  return outputs;
}

/// The rewrite that applies some families of raisings, and decomposes the composites that stay.
class Raiser {
 public:
  Raiser(std::initializer_list<Raisings> families) {
    for (const Raisings family : families) {
      for (const Raising& row : family) rows_.emplace(row.op, &row);
    }
  }

  bool covers(const ir::Node& node) const { return rows_.contains(node.def); }

  Tensors operator()(const ir::Node& node) const {
    const size_t first_new = node.graph().id_limit();
    Tensors outputs = covers(node) ? apply(*rows_.at(node.def), node) : Tensors{};
    if (outputs.empty() || !outputs[0]) outputs = decompose(node);
    // Nothing is inferred for a standard op, and later raisings rely on knowing which sizes agree.
    for (size_t i = 0; i < outputs.size(); ++i) {
      const bool is_new = static_cast<size_t>(outputs[i]->producer().id()) >= first_new;
      if (is_new && !outputs[i]->known()) outputs[i]->set_facts(node.output(i)->facts());
    }
    return outputs;
  }

 private:
  static Tensors apply(const Raising& row, const ir::Node& node) {
    const DType dtype = widened(node.input(0).dtype(), row.kernels);
    if (dtype != node.input(0).dtype()) return compute_in(dtype, node);
    if (const auto* op = std::get_if<0>(&row.how)) return {broadcasting(node, std::string(*op), node.inputs())};
    if (const auto* function = std::get_if<1>(&row.how)) return {(*function)(node)};
    return std::get<2>(row.how)(node);
  }

  std::unordered_map<const OpDef*, const Raising*> rows_;
};

/// Makes all regions read one key, so that a backward pass draws the numbers that the forward pass drew.
void share_run_key(ir::Graph& graph, Tensor key) {
  for (ir::Node* node : graph.nodes()) {
    if (node->is(run_key_op)) ir::replace_uses(node->output(), key);
    if (node->regions.empty()) continue;
    node->add_input(key);
    ++node->captures;
    for (const ir::Region& region : node->regions)
      share_run_key(*region.graph, region.graph->add_parameter(key->facts()));
  }
}

Tensor random_run_key(ir::Graph& graph) {
  const Tensors inputs{narrow(graph, Array(Shape{})), to_indices(graph, INT64_MIN), to_indices(graph, INT64_MAX)};
  return standard("RandomUniformInt", inputs, Type::of(DType::int64, {}), {{"Tout", DType::int64}});
}

Raiser early_raiser() { return {convolution_raisings(), pooling_raisings(), composite_raisings()}; }
Raiser late_raiser() {
  return {elementwise_raisings(), complex_raisings(), movement_raisings(), indexing_raisings(), reduction_raisings()};
}

}  // namespace

void put_channels_last(ir::Graph& lowered) {
  const Raiser early = early_raiser();
  const Raiser late = late_raiser();
  simplify(lowered, [&](const ir::Node& node) { return late.covers(node) ? Tensors{} : early(node); });
  assign_layouts(lowered, [](const ir::Node&, Layouts&) { return false; });
  simplify(lowered);
  simplify(lowered, fuse_batch_normalization);
}

void raise_ops(ir::Graph& lowered, const Rewrite& structure) {
  const Raiser early = early_raiser();
  const Raiser late = late_raiser();
  share_run_key(lowered, random_run_key(lowered));
  simplify(lowered, [&](const ir::Node& node) -> Tensors {
    if (node.is(standard_op)) return {};
    if (node.def->kind == OpKind::structural) return structure ? structure(node) : Tensors{};
    Tensors outputs = late.covers(node) ? late(node) : early(node);
    if (outputs.empty()) unsupported("the op {} cannot be written for TensorFlow", node.op);
    return outputs;
  });
}

void raise_all(ir::Graph& lowered) {
  expand_splices(lowered);
  raise_ops(lowered, raise_list_op);
}

}  // namespace regraft::tf
