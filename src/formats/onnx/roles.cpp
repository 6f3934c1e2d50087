#include "formats/onnx/roles.h"

#include <algorithm>
#include <unordered_set>

#include "array/arrangement.h"
#include "formats/fixed_values.h"
#include "formats/onnx/coefficients.h"
#include "formats/onnx/dialect.h"
#include "formats/onnx/dtypes.h"
#include "formats/onnx/lower/table.h"
#include "formats/onnx/properties.h"
#include "formats/onnx/pytorch.h"
#include "ir/order.h"
#include "ir/queries.h"

namespace regraft::onnx {
namespace {

constexpr std::string_view kRoleKey = "regraft.role";
constexpr std::string_view kFixedKey = "regraft.fixed_statistics";
constexpr std::string_view kLostTermsKey = "regraft.lost_terms";
constexpr std::string_view kArrangementKey = "regraft.arrangement";

/// How a stored tensor, or what is computed from stored tensors alone, meets the data. Later ones outrank earlier ones.
enum class Use : uint8_t {
  /// No gradient leads to it from an output.
  none,
  /// A bound, an initial state, a table of angles.
  setting,
  /// Arithmetic: a bias, a scale or a position embedding, but perhaps a mask or a mean.
  operand,
  /// Added straight to the result of a product.
  bias,
  /// Its rows are looked up.
  table,
  /// Where an op takes its weights.
  parameter,
  /// The running mean or variance of a batch normalisation.
  statistic,
};

using Uses = std::vector<Use>;

bool is_any_of(const ir::Node& node, std::initializer_list<std::string_view> ops) {
  return std::ranges::any_of(ops, [&](std::string_view op) { return is_standard(node, op); });
}

bool reads(const ir::Node& node, std::initializer_list<std::string_view> ops) {
  return std::ranges::any_of(node.inputs(), [&](Tensor x) { return x && is_any_of(x->producer(), ops); });
}

/// PyTorch spells one as an InstanceNormalization with ones and zeros, between two reshapes.
bool is_group_normalization(const ir::Node& node) {
  if (!is_standard(node, "InstanceNormalization") || !reads(node, {"Reshape"})) return false;
  return std::ranges::all_of(node.output()->users(),
                             [](const ir::Node* user) { return is_standard(*user, "Reshape"); }) &&
         !node.output()->users().empty();
}

bool passes_gradient(const ir::Node& node, size_t input) {
  if (!node.input(input)) return false;
  if (const auto* to = find_attribute<int64_t>(node, "to"); to && !is_float(dtype_of_code(*to))) return false;
  // A gradient does reach the scales of a quantisation, but they were measured and not trained.
  if (input > 0 && is_any_of(node, {"QuantizeLinear", "DequantizeLinear"})) return false;
  return node.dialect->differentiable(node, input);
}

Use use_by(const ir::Node& node, size_t input) {
  // An embedding. A vector is more likely a table of values, such as a schedule or the leaves of a tree.
  if (is_standard(node, "Gather"))
    return node.input(0)->declared.shape.value_or(Dims()).size() == 1 ? Use::setting : Use::table;
  const Lowering* lowering = find_lowering(node);
  if (!lowering) return Use::operand;
  if (is_group_normalization(node)) return Use::setting;
  if (lowering->parameters.contains(input)) return Use::parameter;
  if (reads(node, {"DynamicQuantizeLinear"})) return Use::setting;
  if (is_standard(node, "BatchNormalization") && input >= 3) return Use::statistic;
  if (is_standard(node, "Add") && reads(node, {"MatMul", "Gemm", "Conv"})) return Use::bias;
  return is_any_of(node, {"Add", "Sub", "Mul", "Div", "Sum", "Concat"}) ? Use::operand : Use::setting;
}

/// The uses of every tensor in a graph.
class UseAnalysis {
 public:
  /// `stored` says which parameters are computed from stored tensors alone.
  UseAnalysis(const ir::Graph& graph, const std::vector<bool>& stored, const Tensors& results) {
    const ir::Nodes nodes = ir::ancestors(graph.nodes());
    for (size_t i = 0; i < stored.size(); ++i) {
      if (stored[i]) stored_.insert(graph.parameters()[i]);
    }
    for (const ir::Node* node : nodes) {
      if (!is_stored(*node)) continue;
      for (const Tensor output : node->outputs()) stored_.insert(output);
    }
    for (const Tensor result : results) uses_[result] = Use::setting;
    std::for_each(nodes.rbegin(), nodes.rend(), [&](const ir::Node* node) { pass_back(*node); });
  }

  Use use_of(Tensor tensor) const {
    const auto found = uses_.find(tensor);
    return found == uses_.end() ? Use::none : found->second;
  }

 private:
  /// A shape from the data, as in expanding a class token to the batch, does not count.
  bool is_stored(const ir::Node& node) const {
    if (node.role == ir::Role::input || !node.regions.empty()) return false;
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      if (passes_gradient(node, i) && !stored_.contains(node.input(i))) return false;
    }
    // An embedding is looked up by the data, and what is made from a shape or a comparison is data too.
    if (is_standard(node, "Gather")) return node.inputs().size() == 2 && stored_.contains(node.input(1));
    return node.inputs().empty() || stored_.contains(node.input(0));
  }

  void pass_back(const ir::Node& node) {
    Use of_outputs = Use::none;
    for (const Tensor output : node.outputs()) of_outputs = std::max(of_outputs, use_of(output));
    if (of_outputs == Use::none) return;
    const Uses inside = uses_in_regions(node);
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      if (!passes_gradient(node, i)) continue;
      Use use = stored_.contains(node.output()) ? of_outputs : use_by(node, i);
      if (!node.regions.empty()) use = inside[i];
      Use& recorded = uses_[node.input(i)];
      recorded = std::max(recorded, use);
    }
  }

  /// The arguments of a call are its first parameters, and captures are the last. The rest are initial values.
  Uses uses_in_regions(const ir::Node& node) const {
    const size_t inputs = node.inputs().size();
    Uses uses(node.regions.empty() ? 0 : inputs, Use::setting);
    for (const ir::Region& region : node.regions) {
      const Tensors& parameters = region.graph->parameters();
      const size_t count = record_of(node)->is_call ? inputs : node.captures;
      const size_t first_input = inputs - count;
      const size_t first_parameter = record_of(node)->is_call ? 0 : parameters.size() - count;
      std::vector<bool> stored(parameters.size());
      for (size_t i = 0; i < count; ++i) stored[first_parameter + i] = stored_.contains(node.input(first_input + i));
      const UseAnalysis inner(*region.graph, stored, region.graph->results());
      for (size_t i = 0; i < count; ++i) {
        uses[first_input + i] = std::max(uses[first_input + i], inner.use_of(parameters[first_parameter + i]));
      }
    }
    return uses;
  }

  std::unordered_set<Tensor> stored_;
  std::unordered_map<Tensor, Use> uses_;
};

Arithmetic arithmetic_of(const ir::Node& node) {
  if (is_standard(node, "Add")) return Arithmetic::add;
  if (is_standard(node, "Sub")) return Arithmetic::subtract;
  if (is_standard(node, "Mul")) return Arithmetic::multiply;
  if (is_any_of(node, {"Pow", "Exp", "Abs", "Sigmoid", "Tanh", "Relu", "Softplus", "Erf", "Sin", "Cos", "ReduceL2",
                       "ReduceSumSquare"}))
    return Arithmetic::nonlinear;
  return is_standard(node, "Div") ? Arithmetic::divide : Arithmetic::other;
}

std::optional<ir::Role> recorded_role(const ir::Node& leaf) {
  const proto::TensorProto* tensor = record_of(leaf)->initializer;
  return tensor ? role_for_word(property(tensor->metadata_props(), kRoleKey)) : std::nullopt;
}

/// All that is known of a graph's stored tensors.
class RoleInference {
 public:
  RoleInference(const ir::Graph& graph, const Tensors& outputs) : uses_(graph, {}, outputs), program_(graph) {
    const ir::Nodes nodes = ir::ancestors(graph.nodes());
    has_initializers_ = std::ranges::any_of(nodes, [](const ir::Node* node) {
      return node->op == kInitializerOp && is_float(node->output()->declared.dtype);
    });
    // Without a layer to prepare the input for, the arithmetic is the model.
    const auto is_of_layer = [&](const ir::Node* node) {
      return node->cell && uses_.use_of(node->output()) > Use::bias;
    };
    const bool has_layer = std::ranges::any_of(nodes, is_of_layer);
    const auto is_of_pipeline = [&](const ir::Node* node) {
      return has_layer ? record_of(*node) && model_of(*node).producer_name() == "skl2onnx" : is_estimator(*node);
    };
    if (std::ranges::any_of(nodes, is_of_pipeline)) {
      // The arithmetic around an estimator, or around scikit-learn's layers, is that of its pipeline's scalers.
      normalizers_.insert(nodes.begin(), nodes.end());
    } else if (has_layer) {
      normalizers_ = input_normalizers(nodes, arithmetic_of);
    }
  }

  ir::Role role_of(const ir::Node& leaf) const {
    const Array value = leaf.cell->read();
    if (!is_float(value.dtype()) || value.size() == 0) return ir::Role::constant;
    if (const std::optional<ir::Role> recorded = recorded_role(leaf)) return *recorded;
    const Use use = uses_.use_of(leaf.output());
    if (use == Use::statistic && value.rank() > 0) return ir::Role::state;
    // Exporters that have initializers keep the weights there, and use Constant nodes for literals.
    if (has_initializers_ && leaf.op != kInitializerOp) return ir::Role::constant;
    return is_weight(leaf, value, use) ? ir::Role::weight : ir::Role::constant;
  }

 private:
  bool is_weight(const ir::Node& leaf, const Array& value, Use use) const {
    const Argument::Kind kind = kind_of(leaf.output());
    if (use < Use::operand || kind == Argument::Kind::buffer || kind == Argument::Kind::absent) return false;
    if (use != Use::parameter && is_sinusoidal(value)) return false;
    const bool is_statistic = use == Use::operand && is_named_as_statistic(leaf.output()->name());
    const bool normalizes = use == Use::operand && normalizers_.contains(&leaf);
    // A model may keep the mean of its inputs as a parameter that takes no gradient.
    if (kind == Argument::Kind::parameter) return !is_statistic || !normalizes;
    if (value.rank() == 0 || is_statistic || normalizes) return false;
    return use > Use::bias || ((use == Use::bias || value.size() > 1) && !is_mask(value));
  }

  /// What PyTorch had, if it says.
  Argument::Kind kind_of(Tensor stored) const {
    if (!program_.is_known()) return Argument::Kind::unknown;
    const Argument::Kind kind = program_.named(stored->name()).kind;
    if (kind != Argument::Kind::unknown || stored->users().empty()) return kind;
    const ir::Node& user = *stored->users().front();
    return program_.argument(user, std::ranges::find(user.inputs(), stored) - user.inputs().begin()).kind;
  }

  UseAnalysis uses_;
  ExportedProgram program_;
  bool has_initializers_;
  std::unordered_set<const ir::Node*> normalizers_;
};

}  // namespace

void assign_roles(const ir::Graph& graph) {
  Tensors outputs;
  for (const auto& [name, tensor] : graph.outputs) outputs.push_back(tensor);
  const RoleInference inference(graph, outputs);
  for (ir::Node* node : graph.nodes()) {
    if (!node->cell) continue;
    node->role = inference.role_of(*node);
    const proto::TensorProto* tensor = record_of(*node)->node ? nullptr : record_of(*node)->initializer;
    if (!tensor) continue;
    if (!property(tensor->metadata_props(), kFixedKey).empty()) node->attrs[ops::kMomentumAttribute] = 1.0;
    if (!property(tensor->metadata_props(), kLostTermsKey).empty()) node->attrs[ops::kLostTermsAttribute] = true;
    if (const std::string_view steps = property(tensor->metadata_props(), kArrangementKey); !steps.empty())
      node->attrs[kArrangementAttribute] = std::string(steps);
  }
}

void record_role(const ir::Node& leaf, proto::TensorProto& tensor) {
  Properties& properties = *tensor.mutable_metadata_props();
  if (const std::string word = word_for_role(leaf); !word.empty()) add_property(properties, kRoleKey, word);
  // Any other momentum is an attribute of its node.
  if (ops::recorded_momentum(leaf) == 1) add_property(properties, kFixedKey, "1");
  if (leaf.attrs.contains(ops::kLostTermsAttribute)) add_property(properties, kLostTermsKey, "1");
  if (const auto* steps = find_attribute<std::string>(leaf, kArrangementAttribute))
    add_property(properties, kArrangementKey, *steps);
}

}  // namespace regraft::onnx
