#include "edit/kinds.h"

#include <algorithm>

#include "nn/linear.h"
#include "ops/control_flow.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/shape.h"
#include "ops/state.h"

namespace regraft {
namespace {

constexpr std::pair<const OpDef*, NodeKind> kCoreKinds[] = {
    {&ops::add_op, NodeKind::add},           {&ops::subtract_op, NodeKind::subtract},
    {&ops::multiply_op, NodeKind::multiply}, {&ops::divide_op, NodeKind::divide},
    {&ops::relu_op, NodeKind::relu},         {&ops::reshape_op, NodeKind::reshape},
};

bool has_ranks(const ir::Node& node) {
  const auto has_rank = [](Tensor x) { return x && x.has_rank(); };
  return node.inputs().size() > 1 && node.output_count() > 0 && has_rank(node.output()) && has_rank(node.input(1));
}

template <class Layer>
std::optional<Layer> with_axis_from_start(std::optional<Layer> layer, const ir::Node& node) {
  if (layer && layer->channel_axis < 0) layer->channel_axis += node.output().rank();
  return layer;
}

}  // namespace

NodeKind kind_of(const ir::Node& node) {
  if (node.dialect) return node.dialect->kind_of(node);
  for (const auto& [op, kind] : kCoreKinds) {
    if (node.is(*op)) return kind;
  }
  return NodeKind::other;
}

bool is_kind(const ir::Node& node, std::initializer_list<NodeKind> kinds) {
  return std::ranges::count(kinds, kind_of(node)) > 0;
}

bool is_branch(const ir::Node& node) {
  const auto is_side = [](const ir::Region& region) {
    return region.name.starts_with("then") || region.name.starts_with("else") || region.name == "branches";
  };
  return !node.regions.empty() && !node.inputs().empty() && kind_of(node) != NodeKind::call &&
         std::ranges::all_of(node.regions, is_side);
}

bool has_bodies(const ir::Node& node) {
  if (node.regions.empty()) return false;
  if (!node.dialect) return node.is(ops::if_op) || node.is(ops::while_op);
  return is_branch(node) ||
         (kind_of(node) != NodeKind::call && std::ranges::count(node.regions, "body", &ir::Region::name) > 0);
}

std::string module_name(const ir::Node& node) {
  const ops::LayerRules* rules = ops::LayerRules::of(node);
  return rules ? rules->module_name(node) : "";
}

std::optional<LinearLayer> as_linear(const ir::Node& node) {
  if (!has_ranks(node)) return {};
  if (node.dialect) return with_axis_from_start(node.dialect->as_linear(node), node);
  if (node.is(ops::conv_op)) return LinearLayer{0, 1, 1};
  if (!node.is(ops::matmul_op) || node.params.as<ops::Matmul>().transpose_a) return {};
  return with_axis_from_start(LinearLayer::of_matmul(node.input(1), node.params.as<ops::Matmul>().transpose_b), node);
}

std::optional<BatchNormLayer> as_batch_norm(const ir::Node& node) {
  if (!node.dialect || !has_ranks(node)) return {};
  return with_axis_from_start(node.dialect->as_batch_norm(node), node);
}

bool is_flow_or_state(const ir::Node& node) {
  return changes_state(node) || is_kind(node, {NodeKind::switch_branch, NodeKind::merge_branches, NodeKind::enter_loop,
                                               NodeKind::exit_loop, NodeKind::next_iteration});
}

bool stores_into(const ir::Node& node, size_t input) {
  return node.dialect ? input < node.dialect->updated_inputs(node) : input == 0 && node.is(ops::assign_op);
}

}  // namespace regraft
