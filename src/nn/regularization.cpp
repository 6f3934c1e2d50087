#include "nn/regularization.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "array/arrangement.h"
#include "ir/calls.h"
#include "ir/order.h"
#include "nn/added_losses.h"
#include "ops/elementwise.h"
#include "ops/operands.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

using Term = TrainingTerms::Term;

/// Keras's `epsilon()`.
constexpr double kEpsilon = 1e-7;

double number(const Formula& formula, const std::string& option) {
  if (const auto entry = formula.options.find(option); entry != formula.options.end()) {
    if (const auto* real = std::get_if<double>(&entry->second)) return *real;
    if (const auto* whole = std::get_if<int64_t>(&entry->second)) return static_cast<double>(*whole);
  }
  fail("{} needs a number as its option {}", formula.name, quote(option));
}

/// Without an axis, that of all elements together.
Tensor norms_of(Tensor weight, const Formula& constraint) {
  const auto entry = constraint.options.find("axis");
  if (entry == constraint.options.end()) return norm(weight);
  if (const auto* axis = std::get_if<int64_t>(&entry->second)) return norm(weight, {*axis}, keep_dims);
  if (const auto* axes = std::get_if<Axes>(&entry->second)) return norm(weight, *axes, keep_dims);
  fail("{} needs integers as its option 'axis'", constraint.name);
}

/// The mean absolute cosine between two rows, or two columns.
Tensor correlation(Tensor x, const Formula& regularizer) {
  if (x.rank() != 2) fail("{} needs a matrix, got {}", regularizer.name, x->type());
  const auto mode = regularizer.options.find("mode");
  if (mode != regularizer.options.end() && mode->second == Attribute(std::string("columns"))) x = swapaxes(x, 0, 1);
  const Tensor rows = x / maximum(norm(x, {1}, keep_dims), kEpsilon);
  const Tensor count = cast(dim_of(x, 0), x.dtype());
  return sum(abs(triu(matmul(rows, swapaxes(rows, 0, 1)), 1))) / (count * (count - 1) / 2);
}

const TrainingRules* rules_of(const ir::Node& node) {
  const ir::Operation* call = ir::opened_call(node);
  return dynamic_cast<const TrainingRules*>((call ? call->dialect : node.dialect).get());
}

/// The stored tensors that `subject` stands for: itself, unless an edit has put something in between.
Tensors stored_behind(Tensor subject) {
  if (subject->producer().cell) return {subject};
  Tensors found;
  for (const ir::Node* node : ir::ancestors({&subject->producer()})) {
    if (node->cell && node->output()->type().shape == subject->type().shape) found.push_back(node->output());
  }
  return found;
}

/// The terms of some nodes, and of the models that were grafted into their loops and branches.
TrainingTerms collect(const ir::Nodes& nodes) {
  TrainingTerms all;
  for (const ir::Node* node : nodes) {
    const auto add = [&](const TrainingTerms& terms, const std::function<Term(Term)>& adapt) {
      for (const Term& term : terms.weight_penalties) all.weight_penalties.push_back(adapt(term));
      for (const Term& term : terms.activity_penalties) all.activity_penalties.push_back(adapt(term));
      for (const Term& term : terms.constraints) all.constraints.push_back(adapt(term));
    };
    if (const TrainingRules* rules = rules_of(*node)) {
      add(rules->terms_of(*node), [node](Term term) -> Term {
        return {term.subject, [node, apply = std::move(term.apply)](Tensor x) {
                  try {
                    if (&graph_of(x) != &x->graph())
                      unsupported("an activity regulariser is not supported inside a loop or a branch");
                    return apply(x);
                  } catch (const Error& error) {
                    throw error.within(node->describe());
                  }
                }};
      });
    }
    for (size_t i = 0; !node->dialect && i < node->regions.size(); ++i) {
      const Tensors& parameters = node->region(i).parameters();
      add(collect(ir::live_nodes(node->region(i))), [&](Term term) {
        while (term.subject->produced_by(identity_op)) term.subject = term.subject->producer().input(0);
        const auto from_end = parameters.end() - std::ranges::find(parameters, term.subject);
        if (from_end > 0 && from_end <= node->captures) term.subject = node->inputs().end()[-from_end];
        return term;
      });
    }
  }
  return all;
}

/// Those before the loss, and before those that its model adds.
ir::Nodes nodes_with_terms(Tensor loss) {
  const ir::Nodes added = added_losses(loss);
  ir::Nodes ends = added;
  ends.push_back(&loss->producer());
  ir::Nodes nodes = nodes_before(ends);
  std::erase_if(nodes, [&](const ir::Node* node) { return adds_loss(*node) && std::ranges::count(added, node) == 0; });
  return nodes;
}

}  // namespace

Tensor penalty(Tensor x, const Formula& regularizer) {
  x = widened(x);
  const auto l1 = [&] { return number(regularizer, "l1") * sum(abs(x)); };
  const auto l2 = [&] { return number(regularizer, "l2") * sum(square(x)); };
  if (regularizer.name == "L1") return l1();
  if (regularizer.name == "L2") return l2();
  if (regularizer.name == "L1L2") return l1() + l2();
  if (regularizer.name == "OrthogonalRegularizer") return number(regularizer, "factor") * correlation(x, regularizer);
  unsupported("the regulariser {} is not one of Keras's own, and its code is not in the file", quote(regularizer.name));
}

Tensor activity_penalty(Tensor x, const Formula& regularizer) {
  const Tensor total = penalty(x, regularizer);
  return x.has_rank() && x.rank() == 0 ? total : total / cast(maximum(dim_of(x, 0), 1), total.dtype());
}

Tensor constrain(Tensor weight, const Formula& constraint) {
  weight = widened(weight);
  if (constraint.name == "NonNeg") return relu(weight);
  if (constraint.name == "UnitNorm") return weight / (kEpsilon + norms_of(weight, constraint));
  if (constraint.name != "MaxNorm" && constraint.name != "MinMaxNorm")
    unsupported("the constraint {} is not supported", quote(constraint.name));
  const bool is_range = constraint.name == "MinMaxNorm";
  const Tensor norms = norms_of(weight, constraint);
  const Tensor bounded = clip(norms, is_range ? number(constraint, "min_value") : 0, number(constraint, "max_value"));
  const double rate = is_range ? number(constraint, "rate") : 1;
  return weight * ((rate * bounded + (1 - rate) * norms) / (kEpsilon + norms));
}

Tensor penalty_of(Tensor loss, const Tensors& weights) {
  const TrainingTerms terms = collect(nodes_with_terms(loss));
  Tensor total;
  const auto add = [&](Tensor term) { total = total ? total + widened(term) : widened(term); };
  std::unordered_set<Tensor> uncounted(weights.begin(), weights.end());
  for (const auto& [subject, apply] : terms.weight_penalties) {
    for (const Tensor weight : stored_behind(subject)) {
      if (uncounted.erase(weight) > 0) add(apply(weight));
    }
  }
  for (const auto& [subject, apply] : terms.activity_penalties) add(apply(subject));
  return total;
}

std::unordered_map<Tensor, std::function<Tensor(Tensor)>> constraints_in(const ir::Graph& graph) {
  std::unordered_map<Tensor, std::function<Tensor(Tensor)>> constraints;
  for (const auto& [subject, apply] : collect(graph.nodes()).constraints) {
    for (const Tensor weight : stored_behind(subject)) constraints.emplace(weight, apply);
  }
  return constraints;
}

std::unordered_map<const Cell*, Attributes> attributes_for_conversion(const ir::Graph& graph) {
  std::unordered_map<const Cell*, Attributes> all;
  for (const ir::Node* node : graph.nodes()) {
    for (const char* name : {kMomentumAttribute, kLostTermsAttribute, kArrangementAttribute}) {
      if (node->cell && node->attrs.contains(name)) all[node->cell.get()].emplace(name, node->attrs.at(name));
    }
    const TrainingRules* rules = rules_of(*node);
    if (!rules || !node->dialect) continue;
    for (const auto& [mean, momentum] : rules->momenta_of(*node)) {
      if (const Cell* cell = mean->producer().cell.get()) all[cell][kMomentumAttribute] = momentum;
    }
    const TrainingTerms terms = rules->terms_of(*node);
    if (terms.weight_penalties.empty() && terms.activity_penalties.empty() && terms.constraints.empty()) continue;
    Tensors affected = node->cell ? node->outputs() : node->inputs();
    for (const ir::Node* earlier : adds_loss(*node) ? nodes_before({&node->input(0)->producer()}) : ir::Nodes()) {
      if (earlier->cell) affected.push_back(earlier->output());
    }
    for (const Tensor stored : affected) {
      if (stored && stored->producer().role == ir::Role::weight)
        all[stored->producer().cell.get()][kLostTermsAttribute] = true;
    }
  }
  return all;
}

std::optional<double> recorded_momentum(const ir::Node& leaf) {
  const auto found = leaf.attrs.find(kMomentumAttribute);
  const double* momentum = found == leaf.attrs.end() ? nullptr : std::get_if<double>(&found->second);
  return momentum ? std::optional(*momentum) : std::nullopt;
}

Tensor mask_of(Tensor output) {
  const ir::Node& node = output->producer();
  if (node.is(identity_op) || node.is(cast_op) || ir::opened_call(node)) return mask_of(node.input(output->index()));
  const TrainingRules* rules = rules_of(node);
  return rules && node.role == ir::Role::computed ? rules->mask_of(output) : Tensor();
}

}  // namespace regraft::ops
