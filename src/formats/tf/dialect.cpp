#include "formats/tf/dialect.h"

#include "formats/tf/flow/passes.h"
#include "formats/tf/import.h"
#include "formats/tf/lower/derivatives.h"
#include "formats/tf/lower/keras_layers.h"
#include "formats/tf/lower/table.h"
#include "formats/tf/nodes.h"
#include "formats/tf/tables.h"
#include "formats/tf/training.h"
#include "formats/tf/training_function.h"
#include "ir/registry.h"

namespace regraft::tf {
namespace {

/// Why the functions that a node names are not all there as its regions.
std::optional<std::string> missing_function(const ir::Node& node) {
  size_t named = 0;
  for (const char* name : {"f", "body", "cond", "then_branch", "else_branch"}) named += node.attrs.count(name);
  named += attribute_or(node, "branches", std::vector<std::string>()).size();
  if (node.regions.size() >= named) return std::nullopt;
  return "a function that it uses is missing from the file, or calls itself";
}

/// Whether an AsString gives what `fingerprint_decimal` hashes.
bool spells_plain_integers(const ir::Node& node) {
  const DType dtype = attribute_or(node, "T", DType::unknown);
  return is_integer(dtype) && dtype != DType::uint64 && attribute_or(node, "width", int64_t{-1}) <= 0;
}

Tensors in_known_order(const ir::Node& node, Tensors outputs) {
  if (outputs.size() > 1 && node.attrs.contains(kOutputsByName)) {
    unsupported("a function reads its outputs by name, and the file does not say their order; load the SavedModel");
  }
  return outputs;
}

constexpr std::pair<std::string_view, NodeKind> kTfKinds[] = {
    {"Add AddV2", NodeKind::add},
    {"Sub", NodeKind::subtract},
    {"Mul", NodeKind::multiply},
    {"Div RealDiv", NodeKind::divide},
    {"Relu", NodeKind::relu},
    {"Relu6", NodeKind::relu6},
    {"Reshape", NodeKind::reshape},
    {"Cast ExpandDims Identity Neg Pow ReadVariableOp Reciprocal Rsqrt Sqrt Squeeze Transpose",
     NodeKind::weight_transform},
};

bool has_channels_first(const ir::Node& node) {
  return attribute_or(node, "data_format", std::string()).starts_with("NC");
}

}  // namespace

Tensors TfDialect::lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const {
  if (const std::optional<std::string> reason = obstacle(node)) unsupported("{}", *reason);
  if (calls_saved_function(node)) return lower_saved_function(node, inputs, lowerer);
  if (is_call(node)) {
    const Tensors layer = lower_marked_layer(node, inputs);
    return layer.empty() ? lowerer.inline_region(node.region(), inputs) : layer;
  }
  if (const auto registered = find_registered(node)) return in_known_order(node, (*registered)(node, inputs, lowerer));
  Tensors outputs = lowerer.mode() ? lower_for_training(node, inputs, lowerer) : Tensors{};
  if (outputs.empty()) outputs = find_lowering(node.op)->lower(TfNode(node, inputs, lowerer));
  // `gradient_override_map` leaves this on an op such as Round, to pass gradients straight through it.
  if (attribute_or(node, "_gradient_op_type", std::string()) == "Identity" && inputs.size() == 1 &&
      outputs.size() == 1) {
    outputs[0] = straight_through(outputs[0], ops::cast(inputs[0], outputs[0].dtype()));
  }
  return outputs;
}

std::optional<std::string> TfDialect::obstacle(const ir::Node& node) const {
  if (node.role != ir::Role::computed || is_call(node) || find_registered(node)) return std::nullopt;
  if (is_variable(node)) return "this variable has no value; load the model with the option 'checkpoint'";
  if (!find_lowering(node.op)) return "this op is not supported; feed or replace its outputs, or register it";
  if (is_table(node)) return why_unfilled(node);
  if (node.op == "AsString" && !spells_plain_integers(node))
    return "only plain integers can be spelt, for a hash; feed or replace the numbers that are made of its strings";
  return missing_function(node);
}

bool TfDialect::differentiable(const ir::Node& node, size_t input) const {
  const Lowering* row = find_lowering(node.op);
  return row == nullptr || row->differentiable.contains(input) || find_registered(node);
}

bool TfDialect::has_own_mode(const ir::Node& node) const { return spells_out_training(node); }

void TfDialect::restructure(ir::Graph& snapshot) const {
  fold_control_flow(snapshot);
  thread_state(snapshot);
}

void TfDialect::rescope(ir::Node& node, const std::string& prefix) const {
  for (const char* name : {"frame_name", "shared_name"}) {
    const std::string old = attribute_or(node, name, std::string());
    if (!old.empty()) node.attrs[name] = prefix + old;
  }
  constexpr std::string_view kColocation = "loc:@";
  if (const auto* old = find_attribute<std::vector<std::string>>(node, "_class")) {
    std::vector<std::string> groups = *old;
    for (std::string& group : groups) {
      if (group.starts_with(kColocation)) group.insert(kColocation.size(), prefix);
    }
    node.attrs["_class"] = groups;
  }
}

NodeKind TfDialect::kind_of(const ir::Node& node) const {
  if (is_call(node)) return NodeKind::call;
  if (is_variable(node)) return NodeKind::variable;
  if (is_enter(node)) return NodeKind::enter_loop;
  if (is_exit(node)) return NodeKind::exit_loop;
  if (is_next_iteration(node)) return NodeKind::next_iteration;
  if (is_switch(node)) return NodeKind::switch_branch;
  if (is_merge(node)) return NodeKind::merge_branches;
  if (node.op.starts_with("TensorArray") || node.op.starts_with("Stack")) return NodeKind::list_resource;
  if (node.op == "BiasAdd")
    return has_channels_first(node) ? NodeKind::add_to_first_channels : NodeKind::add_to_last_channels;
  for (const auto& [ops, kind] : kTfKinds) {
    if (has_word(ops, node.op)) return kind;
  }
  return NodeKind::other;
}

std::optional<LinearLayer> TfDialect::as_linear(const ir::Node& node) const {
  if (is_op(node, "MatMul") && !attribute_or(node, "transpose_a", false))
    return LinearLayer::of_matmul(node.input(1), attribute_or(node, "transpose_b", false));
  if (!is_op(node, {"Conv2D", "Conv3D", "DepthwiseConv2dNative"})) return {};
  // The output channels of a depthwise filter run along its last two axes together.
  const int last = node.input(1).rank() - 1;
  return LinearLayer{last, last - 1, has_channels_first(node) ? 1 : -1};
}

std::vector<ops::Product> TfDialect::products_of(const ir::Node& node) const {
  const auto flag = [&](const char* name) { return attribute_or(node, name, false); };
  if (is_op(node, "MatMul")) return ops::matmul_products(node, flag("transpose_a"), flag("transpose_b"));
  if (is_op(node, {"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"}))
    return ops::matmul_products(node, flag("adj_x"), flag("adj_y"));
  if (is_op(node, "Einsum")) return ops::einsum_products(node, attribute_or(node, "equation", std::string()));
  return {};
}

std::optional<BatchNormLayer> TfDialect::as_batch_norm(const ir::Node& node) const {
  if (is_op(node, "BatchNormWithGlobalNormalization") && node.inputs().size() == 5) {
    const Tensor scale = attribute_or(node, "scale_after_normalization", false) ? node.input(4) : Tensor();
    return BatchNormLayer{
        scale, node.input(3), node.input(1), node.input(2), attribute_or(node, "variance_epsilon", 0.0), -1};
  }
  if (!is_op(node, {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}) || node.inputs().size() != 5) return {};
  if (attribute_or(node, "is_training", true)) return {};
  return BatchNormLayer{node.input(1),
                        node.input(2),
                        node.input(3),
                        node.input(4),
                        attribute_or(node, "epsilon", 1e-4),
                        has_channels_first(node) ? 1 : -1};
}

bool TfDialect::moves_pixels(const ir::Node& node) const {
  if (!is_op(node, "BatchToSpaceND") || node.inputs().size() != 3 || !node.input(0).has_rank()) return false;
  const Array& block = node.input(1)->known();
  return block && block.size() < node.input(0).rank() - 1;
}

std::optional<int64_t> TfDialect::concatenation_axis(const ir::Node& node) const {
  if (!is_op(node, {"Concat", "ConcatV2"}) || node.inputs().empty()) return {};
  const Array& axis = (node.op == "Concat" ? node.inputs().front() : node.inputs().back())->known();
  return axis && axis.size() == 1 ? std::optional(axis.to_integers()[0]) : std::nullopt;
}

size_t TfDialect::updated_inputs(const ir::Node& node) const { return tf::updated_inputs(node); }

void TfDialect::restate_shapes(ir::Node& node) const {
  node.attrs.erase("_output_shapes");
  if (node.role == ir::Role::input && node.output_count() == 1) node.attrs["shape"] = node.output()->declared.shape;
}

ops::TrainingTerms TfDialect::terms_of(const ir::Node& node) const { return training_terms(node); }

std::vector<std::pair<Tensor, double>> TfDialect::momenta_of(const ir::Node& node) const { return saved_momenta(node); }

}  // namespace regraft::tf
