#include "train/scores.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>

#include "api/training.h"
#include "ir/order.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "ops/shape.h"

namespace regraft::train {
namespace {

using namespace ops;

bool is_scalar(Tensor x) { return x.has_rank() && x.rank() == 0; }
bool is_constant(Tensor x) { return x->producer().role == ir::Role::constant; }

/// The sum that a scalar is made from, by copies, casts and ops of these kinds with a constant. Null if there is none.
Tensor sum_behind(Tensor x, std::initializer_list<const OpDef*> through) {
  while (is_scalar(x)) {
    const ir::Node& node = x->producer();
    // A sum that waits for a rank has only the name.
    if (!node.dialect && node.op == sum_op.name) return x;
    if (!node.is(identity_op) && !node.is(cast_op) && std::ranges::count(through, node.def) == 0) break;
    Tensors operands = node.inputs();
    std::erase_if(operands, is_constant);
    if (operands.size() != 1) break;
    x = operands[0];
  }
  return {};
}

/// With `guarded`, the count may have been kept from zero.
std::optional<Ratio> as_ratio(Tensor x, bool guarded = true) {
  while (const ir::Node* copy = x->produced_by(identity_op)) x = copy->input(0);
  const ir::Node* node = x->produced_by(divide_op);
  if (!node || !is_float(x.dtype()) || !sum_behind(node->input(0), {&negative_op, &multiply_op})) return std::nullopt;
  const Tensor divisor = node->input(1);
  const Tensor count = guarded ? sum_behind(divisor, {&maximum_op, &add_op, &clip_op}) : sum_behind(divisor, {});
  return count ? std::optional(Ratio{node->input(0), count, divisor}) : std::nullopt;
}

bool depends_on(Tensor x, const Tensors& inputs) {
  const ir::Nodes nodes = ir::ancestors({&x->producer()});
  return std::ranges::any_of(inputs, [&](Tensor input) { return std::ranges::count(nodes, &input->producer()) > 0; });
}

/// The arithmetic on scalars that a score ends in.
struct Formula {
  std::vector<Ratio> ratios;
  /// Its operands, but for the ratios and the constants.
  Tensors means;
};

Formula formula_of(Tensor score, const Tensors& inputs) {
  Formula formula;
  std::unordered_set<Tensor> seen;
  for (Tensors pending = {score}; !pending.empty();) {
    const Tensor x = pending.back();
    pending.pop_back();
    if (!seen.insert(x).second || is_constant(x)) continue;
    const ir::Node& node = x->producer();
    const std::optional<Ratio> ratio = as_ratio(x);
    if (ratio && depends_on(ratio->total, inputs) && depends_on(ratio->count, inputs)) {
      formula.ratios.push_back(*ratio);
    } else if (is_scalar(x) && node.def && (node.def->kind == OpKind::elementwise || node.is(identity_op))) {
      pending.insert(pending.end(), node.inputs().begin(), node.inputs().end());
    } else {
      formula.means.push_back(x);
    }
  }
  return formula;
}

}  // namespace

ScoreTerms::ScoreTerms(NamedTensors scored, Tensor penalty, const Tensors& inputs) : scored_(std::move(scored)) {
  const auto add_operand = [&](Tensor term, bool is_sum) {
    if (std::ranges::count(terms_, term) > 0) return;
    terms_.push_back(term);
    is_sum_.push_back(is_sum);
  };
  std::vector<Fetch> combined;
  Tensors whole;
  for (const auto& [name, score] : scored_) {
    const Formula formula = formula_of(score, inputs);
    if (has_ratio_.empty()) loss_ratios_ = formula.ratios;
    has_ratio_.push_back(!formula.ratios.empty());
    if (formula.ratios.empty()) {
      whole.push_back(score);
      continue;
    }
    combined.emplace_back(score);
    for (const Ratio& ratio : formula.ratios) {
      add_operand(ratio.total, true);
      add_operand(ratio.count, true);
    }
    for (const Tensor mean : formula.means) add_operand(mean, false);
  }
  if (!combined.empty()) combine_ = scored_[0].second.graph().compile(combined, terms_);
  operand_count_ = terms_.size();
  terms_.insert(terms_.end(), whole.begin(), whole.end());
  if (penalty) terms_.push_back(penalty);
  is_sum_.resize(terms_.size());
}

Array ScoreTerms::contribution(const std::vector<Array>& values, double share) const {
  std::vector<double> added(terms_.size());
  for (size_t i = 0; i < added.size() && share > 0; ++i) {
    const std::vector<double> elements = values[i].to_doubles();
    added[i] = std::reduce(elements.begin(), elements.end()) / static_cast<double>(elements.size());
    if (!is_sum_[i]) added[i] *= share;
  }
  return Array(added);
}

Scores ScoreTerms::scores(const std::vector<double>& totals) const {
  std::vector<Array> operands;
  for (size_t i = 0; i < operand_count_; ++i) {
    const DType dtype = terms_[i].dtype();
    operands.push_back(Array::scalar(is_float(dtype) ? totals[i] : std::round(totals[i])).cast(dtype));
  }
  const std::vector<Array> combined = combine_ ? (*combine_)(operands, 0) : std::vector<Array>();
  auto next_combined = combined.begin();
  size_t next_whole = operand_count_;
  Scores scores;
  for (size_t i = 0; i < scored_.size(); ++i)
    scores.emplace_back(scored_[i].first, has_ratio_[i] ? (next_combined++)->to_doubles()[0] : totals[next_whole++]);
  if (next_whole < totals.size()) scores[0].second += totals[next_whole];
  return scores;
}

}  // namespace regraft::train

regraft::Tensor regraft::losses::with_ratio_exposed(Tensor loss) {
  using namespace train;
  ir::Graph& graph = graph_of(loss);
  const std::shared_ptr<ir::Graph> lowered = try_lower(graph, {loss});
  if (!lowered || !as_ratio(lowered->results()[0], false)) return loss;
  const auto part = [&](const char* name, Tensor Ratio::*member) {
    return sum(defer(graph, name, {loss}, loss->type(), [member](ir::Graph& target, const Tensors& in) {
      const std::optional<Ratio> ratio = as_ratio(in[0], false);
      if (!ratio) unsupported("the loss is a ratio of two sums for some shapes only");
      return to_tensor(target, (*ratio).*member, in[0].dtype());
    }));
  };
  return part("total", &Ratio::total) / part("count", &Ratio::count);
}
