#include "train/stepper.h"

#include <algorithm>
#include <functional>

#include "api/training.h"
#include "ir/order.h"
#include "ops/training.h"
#include "passes/prune.h"
#include "train/step.h"

namespace regraft::train {
namespace {

std::vector<Fetch> as_fetches(const Tensors& tensors) { return {tensors.begin(), tensors.end()}; }

Tensor penalty_in(Node step) {
  ir::Node* own = optimizers_step(*step.operator->());
  return own ? optim::penalty_of(Node(own)) : Tensor();
}

/// Whether it can be computed ahead of a step, and has no gradient. A layer's mask does not need the layer's weights.
bool needs_no_variable(Tensor x) {
  const auto holds_none = [](const ir::Nodes& nodes) {
    return std::ranges::none_of(nodes,
                                [](const ir::Node* node) { return node->cell && node->role != ir::Role::constant; });
  };
  if (holds_none(ir::ancestors({&x->producer()}))) return true;
  const std::shared_ptr<ir::Graph> lowered = try_lower(graph_of(x), {x});
  if (!lowered) return false;
  prune(*lowered);
  return holds_none(ir::live_nodes(*lowered));
}

RunOptions for_inference(RunOptions options) {
  options.training = false;
  options.keep.clear();
  return options;
}

}  // namespace

ir::Node* optimizers_step(ir::Node& step) {
  if (!step.is(ops::step_op)) return nullptr;
  if (!step.params.as<ops::Step>().only_groups) return &step;
  return step.control_inputs().size() == 1 ? optimizers_step(*step.control_inputs()[0]) : nullptr;
}

Tensors Loader::inputs() const {
  Tensors inputs = data_.inputs;
  for (const auto& [input, value] : feeds_) inputs.push_back(input);
  return inputs;
}

std::vector<Array> Loader::operator()(const Examples& examples) const {
  std::vector<Array> arguments = data_.load(examples);
  if (arguments.size() != data_.inputs.size())
    fail("the dataset has {} inputs, but loaded {} arrays", data_.inputs.size(), arguments.size());
  for (const auto& [input, value] : feeds_) arguments.push_back(value);
  return arguments;
}

Stepper::Stepper(Node step, const NamedTensors& scored, const Dataset& data, const FitOptions& options,
                 const ProcessGroup& group)
    : group_(group),
      load_(data, options.feeds),
      scores_(scored, penalty_in(step), group.size() == 1 ? Tensors() : data.inputs) {
  const Graph graph = step.graph();
  const ir::Node* own = optimizers_step(*step.operator->());
  if (own) rate_and_gradients_ = own->inputs();
  std::vector<Fetch> fetches = as_fetches(scores_.terms());
  Tensors inputs = load_.inputs();
  RunOptions run = options.run;
  if (group.size() == 1) {
    if (own) fetches.emplace_back(rate_and_gradients_[0]);
    fetches.emplace_back(step);
  } else {
    if (!own) unsupported("a step from a file cannot be shared among processes; make one with an optimizer");
    fetches.insert(fetches.end(), rate_and_gradients_.begin(), rate_and_gradients_.end());
    run.training |= own->params.as<ops::Step>().training;
    update_ = graph.compile({step}, rate_and_gradients_);
    for (const auto& [name, variable] : variables_of(*graph.operator->())) {
      if (is_inexact(variable.dtype())) float_variables_.push_back(variable->producer().cell);
    }
    prepare_divisors(graph, inputs);
  }
  pass_ = graph.compile(fetches, inputs, run);
}

/// Adds to `inputs` the divisors of the loss, which must be those of the whole batch for the gradients to be.
void Stepper::prepare_divisors(const Graph& graph, Tensors& inputs) {
  Tensors counts;
  Tensors divisors;
  for (const Ratio& ratio : scores_.loss_ratios()) {
    if (std::ranges::count(divisors, ratio.divisor) > 0 || !needs_no_variable(ratio.count)) continue;
    divisors.push_back(ratio.divisor);
    if (std::ranges::count(counts, ratio.count) == 0) counts.push_back(ratio.count);
  }
  if (counts.empty()) return;
  count_ = graph.compile(as_fetches(counts), inputs);
  divide_ = graph.compile(as_fetches(divisors), counts);
  inputs.insert(inputs.end(), divisors.begin(), divisors.end());
}

/// This process's part of each divisor. The gradients are then weighted by the same share, which cancels it.
std::vector<Array> Stepper::shared_divisors(const std::vector<Array>& arguments, double share, int64_t key) const {
  if (!count_) return {};
  std::vector<Array> counts = (*count_)(arguments, key);
  std::vector<Array> totals;
  for (const Array& count : counts) totals.push_back(count.cast(DType::float64));
  group_.weighted_sum(totals, share > 0 ? 1 : 0);
  for (size_t i = 0; i < counts.size(); ++i) counts[i] = totals[i].cast(counts[i].dtype());
  std::vector<Array> divisors = (*divide_)(counts, key);
  for (Array& divisor : divisors) divisor = Array::scalar(share > 0 ? divisor.to_doubles()[0] * share : 1);
  return divisors;
}

Report Stepper::run(const Examples& batch, int64_t key) {
  if (update_) return run_in_group(batch, key);
  const std::vector<Array> results = (*pass_)(load_(batch), key);
  Report report{.training = scores_.scores(scores_.contribution(results, 1).to_doubles())};
  if (!rate_and_gradients_.empty()) report.learning_rate = results[scores_.terms().size()].to_doubles()[0];
  return report;
}

Report Stepper::run_in_group(const Examples& batch, int64_t key) {
  const auto border = [&](int rank) { return batch.begin() + std::ssize(batch) * rank / group_.size(); };
  const Examples own(border(group_.rank()), border(group_.rank() + 1));
  const double share = static_cast<double>(own.size()) / static_cast<double>(batch.size());
  std::vector<uint64_t> versions;
  for (const auto& cell : float_variables_) versions.push_back(cell->version());

  // A short batch may leave a process without examples. It then runs one that counts for nothing.
  std::vector<Array> arguments = load_(own.empty() ? Examples{batch[0]} : own);
  for (const Array& divisor : shared_divisors(arguments, share, key)) arguments.push_back(divisor);
  std::vector<Array> results = (*pass_)(arguments, key);
  std::vector<Array> terms = {scores_.contribution(results, share)};
  group_.weighted_sum(terms, 1);
  results.erase(results.begin(), results.begin() + std::ssize(scores_.terms()));

  // The pass may have moved batch statistics, each process by its own share.
  std::vector<Cell*> moved;
  for (size_t i = 0; i < versions.size(); ++i) {
    if (float_variables_[i]->version() != versions[i])
      results.push_back(moved.emplace_back(&*float_variables_[i])->read());
  }
  group_.weighted_sum(results, share);
  for (size_t i = 0; i < moved.size(); ++i) moved[i]->write(results[rate_and_gradients_.size() + i]);
  results.resize(rate_and_gradients_.size());
  (*update_)(results);
  return {.training = scores_.scores(terms[0].to_doubles()), .learning_rate = results[0].to_doubles()[0]};
}

Validator::Validator(Node step, const NamedTensors& scored, const Dataset& data, Examples examples,
                     BatchSize size_for_each, const FitOptions& options, const ProcessGroup& group)
    : examples_(std::move(examples)),
      size_(size_for_each),
      group_(group),
      load_(data, options.feeds),
      scores_(scored, penalty_in(step), data.inputs),
      pass_(step.graph().compile(as_fetches(scores_.terms()), load_.inputs(), for_inference(options.run))) {
  const int64_t batches = size_.batches_in(std::ssize(examples_));
  if (batches == 0)
    fail("the {} examples for validation do not fill the model's fixed batch of {}", examples_.size(), size_.examples);
  if (size_.is_fixed) examples_.resize(batches * size_.examples);
}

Scores Validator::run(int64_t key) {
  const int64_t size = std::ssize(examples_);
  std::vector<double> totals(scores_.terms().size());
  for (int64_t batch = group_.rank(); batch < size_.batches_in(size); batch += group_.size()) {
    const auto first = examples_.begin() + batch * size_.examples;
    const int64_t count = std::min(size_.examples, examples_.end() - first);
    const std::vector<Array> results = pass_(load_({first, first + count}), key ^ batch);
    const Array added = scores_.contribution(results, static_cast<double>(count) / static_cast<double>(size));
    std::ranges::transform(totals, added.values<double>(), totals.begin(), std::plus());
  }
  std::vector<Array> shared = {Array(totals)};
  group_.weighted_sum(shared, 1);
  return scores_.scores(shared[0].to_doubles());
}

}  // namespace regraft::train
