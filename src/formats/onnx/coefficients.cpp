#include "formats/onnx/coefficients.h"

#include <algorithm>

#include "formats/lowering.h"
#include "formats/onnx/dtypes.h"
#include "formats/onnx/record.h"
#include "ir/emit.h"
#include "ir/order.h"
#include "ir/queries.h"

namespace regraft::onnx {
namespace {

struct Coefficients {
  std::string_view op;
  /// In the order of their inputs.
  std::string_view trained;
  std::string_view fixed = {};
};

constexpr Coefficients kCoefficients[] = {
    {"LinearClassifier", "coefficients intercepts"},
    {"LinearRegressor", "coefficients intercepts"},
    {"SVMClassifier", "coefficients rho", "support_vectors"},
    {"SVMRegressor", "coefficients rho", "support_vectors"},
    {"Scaler", "", "offset scale"},
    {"TreeEnsemble", "leaf_weights"},
    {"TreeEnsembleClassifier", "class_weights base_values"},
    {"TreeEnsembleRegressor", "target_weights base_values"},
};

const Coefficients* coefficients_of(const ir::Node& node) {
  const auto* found = std::ranges::find(kCoefficients, node.op, &Coefficients::op);
  return found != std::end(kCoefficients) && is_classical(node, node.op) ? found : nullptr;
}

std::vector<std::string_view> attributes_by_slot(const ir::Node& node) {
  const Coefficients* row = coefficients_of(node);
  if (!row) return {};
  std::vector<std::string_view> names = split_words(row->trained);
  std::ranges::copy(split_words(row->fixed), std::back_inserter(names));
  return names;
}

std::string spelling_in(const Attributes& attrs, std::string_view attribute) {
  const std::string as_tensor = std::string(attribute) + "_as_tensor";
  return attrs.contains(as_tensor) ? as_tensor : std::string(attribute);
}

/// How many rows a list has, if it is a matrix. Otherwise 0.
int64_t rows_of(const ir::Node& node, std::string_view attribute) {
  const Shape per_class = attribute_or(node, "vectors_per_class", Shape());
  if (attribute == "support_vectors") {
    uint64_t count = attribute_or(node, "n_supports", int64_t{0});
    for (const int64_t each : per_class) count += each;
    return static_cast<int64_t>(count);
  }
  if (attribute != "coefficients" || node.op == "SVMRegressor") return 0;
  if (node.op == "LinearRegressor") return attribute_or(node, "targets", int64_t{1});
  if (!per_class.empty()) return std::ssize(per_class) - 1;
  return node.op == "LinearClassifier" ? floats_among(record_of(node)->attrs, "intercepts").size() : 0;
}

/// The leaves of a random forest hold the shares of the classes, which a gradient step would not keep summing to 1.
bool holds_shares(const ir::Node& node) {
  return node.op == "TreeEnsembleClassifier" && attribute_or(node, "post_transform", std::string("NONE")) == "NONE" &&
         has_only_positive_votes(node);
}

/// The leaves of an isolation forest hold their own numbers, which are looked up next.
bool holds_indices(const ir::Node& node) {
  if (node.output_count() != 1 || ir::is_declared_output(node.output()) || node.output()->users().empty()) return false;
  return std::ranges::all_of(node.output()->users(), [](const ir::Node* user) {
    return is_standard(*user, "Cast") && is_integer(dtype_of_code(attribute_or(*user, "to", int64_t{0})));
  });
}

bool is_nowhere_negative(const Array& values) {
  return !values || std::ranges::none_of(values.to_doubles(), [](double value) { return value < 0; });
}

}  // namespace

bool is_classical(const ir::Node& node, std::string_view op) {
  const Record* record = record_of(node);
  return node.op == op && record && record->domain == "ai.onnx.ml" && !record->is_call;
}

bool is_estimator(const ir::Node& node) {
  const Coefficients* row = coefficients_of(node);
  return row && !row->trained.empty();
}

size_t slot_of_coefficients(const ir::Node& node, std::string_view attribute) {
  const std::vector<std::string_view> names = attributes_by_slot(node);
  return 1 + (std::ranges::find(names, attribute) - names.begin());
}

Array floats_among(const Attributes& attrs, std::string_view attribute) {
  const auto found = attrs.find(spelling_in(attrs, attribute));
  if (found == attrs.end()) return {};
  if (const auto* list = std::get_if<std::vector<double>>(&found->second)) return Array(*list).cast(DType::float32);
  const auto* tensor = std::get_if<Array>(&found->second);
  return tensor && is_float(tensor->dtype()) ? *tensor : Array();
}

bool has_only_positive_votes(const ir::Node& node) {
  return is_nowhere_negative(floats_among(record_of(node)->attrs, "class_weights"));
}

void lift_coefficients(ir::Graph& graph) {
  for (ir::Node* node : graph.nodes()) {
    if (!coefficients_of(*node) || node->inputs().size() != 1) continue;
    const bool is_fixed = holds_shares(*node) || holds_indices(*node);
    const size_t trained = is_fixed ? 0 : split_words(coefficients_of(*node)->trained).size();
    for (const std::string_view attribute : attributes_by_slot(*node)) {
      Array value = floats_among(node->attrs, attribute);
      if (value.size() == 0) continue;
      if (const int64_t rows = rows_of(*node, attribute); rows > 0 && value.size() % rows == 0)
        value = value.reshaped({rows, value.size() / rows});
      const size_t slot = slot_of_coefficients(*node, attribute);
      const OpDef& op = slot <= trained ? variable_op : constant_op;
      ir::Node& leaf = graph.add({.op = std::string(op.name),
                                  .def = &op,
                                  .role = slot <= trained ? ir::Role::weight : ir::Role::constant,
                                  .cell = std::make_shared<Cell>(value)},
                                 {}, 1);
      leaf.output()->declared = Type::of(value);
      graph.name_after(leaf, text("{}.{}", node->name(), attribute));
      while (node->inputs().size() < slot) node->add_input({});
      node->add_input(leaf.output());
      node->attrs.erase(spelling_in(node->attrs, attribute));
    }
  }
}

bool can_stay_classical(const ir::Node& node, bool has_step) {
  // To regraft's own ops, the maps are a matrix.
  if (is_classical(node, "ZipMap") && node.output_count() > 0) {
    return std::ranges::none_of(ir::nodes_behind(node.graph().outputs), [&](const ir::Node* other) {
      return !record_of(*other) && std::ranges::count(other->inputs(), node.output()) > 0;
    });
  }
  const std::vector<std::string_view> names = attributes_by_slot(node);
  for (size_t slot = 1; slot <= names.size() && slot < node.inputs().size(); ++slot) {
    if (!node.input(slot)) continue;
    const ir::Node& leaf = node.input(slot)->producer();
    if (!leaf.cell || (has_step && leaf.role != ir::Role::constant)) return false;
    if (names[slot - 1] == "class_weights" && is_nowhere_negative(leaf.cell->read()) != has_only_positive_votes(node))
      return false;
  }
  return true;
}

void embed_coefficients(ir::Graph& prepared) {
  for (ir::Node* node : prepared.nodes()) {
    const std::vector<std::string_view> names = attributes_by_slot(*node);
    while (node->inputs().size() > 1 && node->inputs().size() <= names.size() + 1) {
      const size_t slot = node->inputs().size() - 1;
      const Tensor stored = node->input(slot);
      node->erase_input(slot);
      if (!stored) continue;
      const Array value = stored->producer().cell->read();
      const Attributes& as_read = record_of(*node)->attrs;
      const std::string name = spelling_in(as_read, names[slot - 1]);
      const bool is_tensor = as_read.contains(name) && std::holds_alternative<Array>(as_read.at(name));
      node->attrs[name] = is_tensor ? Attribute(value.reshaped({value.size()})) : value.to_doubles();
      if (stored->users().empty() && !ir::is_declared_output(stored)) prepared.remove(stored->producer());
    }
  }
  prepared.remove_aliases([](Tensor tensor) { return tensor->producer().removed(); });
}

}  // namespace regraft::onnx
