// What the options of a layer ask of training.
#include <algorithm>
#include <unordered_set>

#include "formats/keras/dialect.h"

namespace regraft::keras {
namespace {

using ops::Formula;
using Term = ops::TrainingTerms::Term;

constexpr std::string_view kActivity = "activity_regularizer";

/// The regulariser or constraint that an option names, with its own options.
std::optional<Formula> formula_in(const ir::Node& node, const std::string& option) {
  if (!node.attrs.contains(option)) return std::nullopt;
  Formula formula{config_of(node).word(option)};
  for (const auto& [name, value] : node.attrs) {
    if (name.starts_with(option + "/")) formula.options[name.substr(option.size() + 1)] = value;
  }
  return formula;
}

/// Adds the way around a formula that regraft lacks to the error.
Term term_for(Tensor subject, const std::string& option, std::function<Tensor(Tensor)> apply) {
  return {subject, [option, apply = std::move(apply)](Tensor x) {
            try {
              return apply(x);
            } catch (const Error& error) {
              if (error.kind() != Error::Kind::unsupported) throw;
              unsupported("{}; to train without it, remove the attribute {}", error.what(), quote(option));
            }
          }};
}

/// What the options for a weight start with: "cell/recurrent" for "cell/recurrent_kernel", "bias" for "query/bias".
std::string stem_of(const ir::Node& node, const std::string& weight) {
  const size_t start = weight.rfind('/') + 1;
  std::string name = weight.substr(start);
  if (name.starts_with("lora_")) name = name.substr(5, name.size() - 7);
  if (node.op.starts_with("DepthwiseConv") && name == "kernel") return "depthwise";
  if (name.ends_with("_kernel")) name.resize(name.rfind('_'));
  return start > 0 && node.attrs.contains(weight.substr(0, start - 1)) ? weight.substr(0, start) + name : name;
}

void add_weight_terms(const ir::Node& node, ops::TrainingTerms& terms) {
  const std::vector<std::string>& slots = signature_of(node).slots;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!node.input(i)) continue;
    const std::string stem = stem_of(node, slots[i]);
    if (const std::optional<Formula> formula = formula_in(node, stem + "_regularizer")) {
      terms.weight_penalties.push_back(
          term_for(node.input(i), stem + "_regularizer", [formula](Tensor x) { return ops::penalty(x, *formula); }));
    }
    if (const std::optional<Formula> formula = formula_in(node, stem + "_constraint")) {
      terms.constraints.push_back(
          term_for(node.input(i), stem + "_constraint", [formula](Tensor x) { return ops::constrain(x, *formula); }));
    }
  }
}

Term activity_term(const ir::Node& node, Tensor y, const std::string& option, const Formula& formula) {
  const Version version = config_of(node).version();
  const double runs = config_of(node).number("runs", 1);
  const Tensor sequence = input_named(node, "sequence");
  return term_for(y, option, [=](Tensor x) {
    // These releases do not divide by the size of the batch.
    if (version.major == 3 && version < Version{3, 14}) return ops::penalty(x, formula);
    if (!sequence) return runs * ops::activity_penalty(x, formula);
    const Tensor total = ops::penalty(x, formula);
    return total / ops::cast(ops::maximum(ops::dim_of(sequence, 0), 1), total.dtype());
  });
}

void add_activity_terms(const ir::Node& node, ops::TrainingTerms& terms) {
  const Signature& signature = signature_of(node);
  const Config config = config_of(node);
  const std::string own(kActivity);
  std::optional<Formula> formula = formula_in(node, own);
  if (node.op == "ActivityRegularization" && !formula)
    formula = {"L1L2", {{"l1", config.number("l1", 0)}, {"l2", config.number("l2", 0)}}};
  // That of Keras 3 only hands its regulariser to its projections.
  if (node.op == "MultiHeadAttention" && !config.is_keras2()) formula.reset();
  for (size_t i = 0; formula && i < signature.result_count; ++i)
    terms.activity_penalties.push_back(activity_term(node, node.output(i), own, *formula));

  for (size_t i = 0; i < signature.inner_results.size(); ++i) {
    const std::string option = signature.inner_results[i] + own;
    if (const std::optional<Formula> inner = formula_in(node, option))
      terms.activity_penalties.push_back(activity_term(node, node.output(signature.result_count + i), option, *inner));
  }
  for (const auto& [option, value] : node.attrs) {
    if (option == own || !option.ends_with(own)) continue;
    if (std::ranges::count(signature.inner_results, option.substr(0, option.size() - own.size())) > 0) continue;
    terms.activity_penalties.push_back(term_for(node.output(), option, [](Tensor) -> Tensor {
      unsupported("an activity regulariser on a cell or on an activation is not supported");
    }));
  }
}

}  // namespace

bool KerasDialect::adds_loss(const ir::Node& node) const {
  return node.op == "AddLoss" && !node.inputs().empty() && node.input(0);
}

ops::TrainingTerms KerasDialect::terms_of(const ir::Node& node) const {
  ops::TrainingTerms terms;
  if (node.role != ir::Role::computed || signature_of(node).is_function) return terms;
  if (adds_loss(node)) terms.activity_penalties.push_back({node.input(0), [](Tensor x) { return ops::sum(x); }});
  add_weight_terms(node, terms);
  add_activity_terms(node, terms);
  return terms;
}

/// A mask is an edge only where a layer reads it, so this goes back to the last such layer, or the one that made it.
Tensor KerasDialect::mask_of(Tensor output) const {
  std::unordered_set<Tensor> seen;
  for (Tensors pending{output}; !pending.empty();) {
    const Tensor y = pending.back();
    pending.pop_back();
    if (!y || y->producer().role != ir::Role::computed || !seen.insert(y).second) continue;
    const ir::Node& node = y->producer();
    if (!is_keras(node)) {
      // An edit put it between two layers.
      pending.insert(pending.end(), node.inputs().rbegin(), node.inputs().rend());
    } else if (const Signature& signature = signature_of(node); y->index() < static_cast<int>(signature.masked_count)) {
      const Tensor mask = signature.makes_mask ? node.outputs().back() : input_named(node, "mask");
      if (mask) return ops::to_tensor(graph_of(mask), mask, DType::boolean);
      pending.push_back(input_named(node, "x"));
    }
  }
  return {};
}

}  // namespace regraft::keras
