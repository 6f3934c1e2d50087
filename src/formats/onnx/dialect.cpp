#include "formats/onnx/dialect.h"

#include <algorithm>

#include "formats/onnx/lower/table.h"
#include "formats/onnx/schema.pb.h"
#include "ir/queries.h"
#include "ir/registry.h"

namespace regraft::onnx {
namespace {

/// A call may leave off trailing inputs.
Tensors inline_call(const ir::Node& call, Tensors arguments, Lowerer& lowerer) {
  arguments.resize(std::max(arguments.size(), call.region().parameters().size()));
  return lowerer.inline_region(call.region(), arguments);
}

constexpr std::pair<std::string_view, NodeKind> kOnnxKinds[] = {
    {"Add", NodeKind::add},    {"Sub", NodeKind::subtract}, {"Mul", NodeKind::multiply},
    {"Div", NodeKind::divide}, {"Relu", NodeKind::relu},    {"Reshape", NodeKind::reshape},
};

constexpr std::string_view kWeightTransforms[] = {"Cast", "Identity", "Neg",       "Pow",      "Reciprocal",
                                                  "Sqrt", "Squeeze",  "Transpose", "Unsqueeze"};

}  // namespace

Tensors OnnxDialect::lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const {
  if (const std::optional<std::string> reason = obstacle(node)) unsupported("{}", *reason);
  if (record_of(node)->is_call) return inline_call(node, inputs, lowerer);
  if (const auto registered = find_registered(node, record_of(node)->domain))
    return (*registered)(node, inputs, lowerer);
  const OnnxNode view(node, inputs, lowerer);
  Tensors outputs = find_lowering(node)->lower(view);
  view.check_all_was_read();
  return outputs;
}

std::optional<std::string> OnnxDialect::obstacle(const ir::Node& node) const {
  const Record& record = *record_of(node);
  if (!record.obstacle.empty()) return record.obstacle;
  if (node.role != ir::Role::computed || record.is_call || find_registered(node, record.domain)) return std::nullopt;
  for (const char* strings : {"cats_strings", "keys_strings", "values_strings"}) {
    if (node.attrs.contains(strings))
      return "strings are not supported; feed or replace its outputs, or fetch its inputs";
  }
  if (find_lowering(node)) return std::nullopt;
  const std::string domain = quote(record.domain.empty() ? "ai.onnx" : record.domain);
  if (record.opset == 0) return text("the model does not import an opset of this op's domain, {}", domain);
  return text("this op is not supported in opset {} of {}; feed or replace its outputs, or register it", record.opset,
              domain);
}

bool OnnxDialect::differentiable(const ir::Node& node, size_t input) const {
  const Lowering* lowering = find_lowering(node);
  return !lowering || lowering->differentiable.contains(input) || find_registered(node, record_of(node)->domain);
}

bool OnnxDialect::passes_straight_through(const ir::Node& node, size_t input) const {
  const auto is_one_of = [](const ir::Node& candidate, std::initializer_list<std::string_view> ops) {
    return std::ranges::count(ops, candidate.op) > 0;
  };
  const Tensor levels = node.input(input);
  if (!levels || levels->index() != 0) return false;
  const bool is_reader = is_one_of(node, {"MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "QAttention"})
                             ? input < 2
                             : input == 0 && is_one_of(node, {"DequantizeLinear", "Cast"});
  return is_reader &&
         is_one_of(levels->producer(), {"QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"});
}

bool OnnxDialect::has_own_mode(const ir::Node& node) const {
  const auto trains = [](const ir::Region& branch) {
    return std::ranges::any_of(branch.graph->nodes(), [](const ir::Node* inner) {
      return is_standard(*inner, "BatchNormalization") && inner->output_count() > 1;
    });
  };
  return is_standard(node, "If") && std::ranges::count_if(node.regions, trains) == 1;
}

NodeKind OnnxDialect::kind_of(const ir::Node& node) const {
  const Record& record = *record_of(node);
  if (record.is_call) return record.obstacle.empty() ? NodeKind::call : NodeKind::other;
  if (!record.domain.empty()) return NodeKind::other;
  for (const auto& [op, kind] : kOnnxKinds) {
    // Early opsets align operands by an attribute.
    if (node.op == op) return node.attrs.contains("axis") ? NodeKind::weight_transform : kind;
  }
  return std::ranges::count(kWeightTransforms, node.op) > 0 ? NodeKind::weight_transform : NodeKind::other;
}

std::optional<LinearLayer> OnnxDialect::as_linear(const ir::Node& node) const {
  const auto integer = [&](const char* name, int64_t fallback) { return attribute_or(node, name, fallback); };
  if (is_standard(node, "MatMul")) return LinearLayer::of_matmul(node.input(1), false);
  if (is_standard(node, "Conv")) return LinearLayer{0, 1, 1, true};
  if (is_standard(node, "ConvTranspose") && integer("group", 1) == 1) return LinearLayer{1, 0, 1, true};
  if (is_standard(node, "Gemm") && record_of(node)->opset >= 7 && attribute_or(node, "beta", 1.0) == 1 &&
      integer("transA", 0) == 0) {
    return LinearLayer::of_matmul(node.input(1), integer("transB", 0) != 0, true);
  }
  return {};
}

std::optional<BatchNormLayer> OnnxDialect::as_batch_norm(const ir::Node& node) const {
  if (!is_standard(node, "BatchNormalization") || node.inputs().size() != 5 || node.output_count() != 1) return {};
  if (attribute_or(node, "training_mode", int64_t{0}) != 0 || attribute_or(node, "spatial", int64_t{1}) != 1) return {};
  return BatchNormLayer{
      node.input(1), node.input(2), node.input(3), node.input(4), attribute_or(node, "epsilon", 1e-5), 1};
}

void OnnxDialect::adapt_attributes(const ir::Node& node, Attributes& attrs) const {
  if (record_of(node)->is_call)
    unsupported("{} calls a function, whose body has its attributes built in; replace its outputs", node.describe());
  for (auto& [name, value] : attrs) {
    if (const bool* flag = std::get_if<bool>(&value)) value = int64_t{*flag};
  }
}

std::optional<int64_t> OnnxDialect::concatenation_axis(const ir::Node& node) const {
  return is_standard(node, "Concat") ? std::optional(attribute_or(node, "axis", int64_t{1})) : std::nullopt;
}

std::optional<ir::Operation> OnnxDialect::with_bias(const ir::Node& product) const {
  const auto is_matrix = [](Tensor x) { return x && x.dtype() == DType::float32 && x.has_rank() && x.rank() == 2; };
  if (!is_standard(product, "MatMul") || record_of(product)->opset < 7 ||
      !std::ranges::all_of(product.inputs(), is_matrix))
    return {};
  // The writer starts from a node's message.
  const auto parts =
      std::make_shared<std::pair<Record, proto::NodeProto>>(*record_of(product), *record_of(product)->node);
  parts->second.set_op_type("Gemm");
  parts->first.node = &parts->second;
  return ir::Operation{
      .op = "Gemm", .dialect = product.dialect, .extra = std::shared_ptr<const void>(parts, &parts->first)};
}

std::vector<std::pair<Tensor, double>> OnnxDialect::momenta_of(const ir::Node& node) const {
  if (!is_standard(node, "BatchNormalization") || node.inputs().size() < 4 || !node.input(3)) return {};
  const double* momentum = find_attribute<double>(node, "momentum");
  if (!momentum) return {};
  return {{node.input(3), *momentum}};
}

}  // namespace regraft::onnx
