#include "train/stepper.h"

#include <algorithm>
#include <numeric>

#include "api/training.h"
#include "core/training.h"

namespace regraft::train {
namespace {

Tensors inputs_of(const Dataset& data, const Feeds& feeds) {
  Tensors inputs = data.inputs;
  for (const auto& [input, value] : feeds) inputs.push_back(input);
  return inputs;
}

std::vector<Fetch> fetches_of(const NamedTensors& scored) {
  std::vector<Fetch> fetches;
  for (const auto& [name, tensor] : scored) fetches.emplace_back(tensor);
  return fetches;
}

double mean_of(const Array& array) {
  const std::vector<double> values = array.to_doubles();
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

/// The step that an optimizer made, if `step` is or stands for one.
const ir::Node* optimizers_step(const ir::Node& step) {
  if (!step.is(ops::step_op)) return nullptr;
  if (!step.params.as<ops::Step>().only_groups) return &step;
  return step.control_inputs().size() == 1 ? optimizers_step(*step.control_inputs()[0]) : nullptr;
}

RunOptions for_inference(RunOptions options) {
  options.training = false;
  options.keep.clear();
  return options;
}

}  // namespace

BatchFunction::BatchFunction(const Graph& graph, const std::vector<Fetch>& fetches, const Dataset& data,
                             const Feeds& feeds, const RunOptions& options)
    : data_(data), feeds_(feeds), function_(*graph.operator->(), fetches, inputs_of(data, feeds), options) {}

std::vector<Array> BatchFunction::operator()(const Examples& examples, int64_t key) {
  std::vector<Array> arguments = data_.load(examples);
  if (arguments.size() != data_.inputs.size())
    fail("the dataset has {} inputs, but loaded {} arrays", data_.inputs.size(), arguments.size());
  for (const auto& [input, value] : feeds_) arguments.push_back(value);
  return function_.call(arguments, [key] { return key; });
}

Stepper::Stepper(Node step, NamedTensors scored, const Dataset& data, const FitOptions& options, const Team& team)
    : scored_(std::move(scored)), team_(team) {
  const Graph graph = step.graph();
  const ir::Node* own = optimizers_step(*step.operator->());
  if (own) ingredients_ = own->inputs();
  std::vector<Fetch> fetches = fetches_of(scored_);
  RunOptions run = options.run;
  if (team.size() == 1) {
    if (own) fetches.emplace_back(ingredients_[0]);
    fetches.emplace_back(step);
  } else {
    if (!own) unsupported("a step from a file cannot be shared among processes; make one with an optimizer");
    fetches.insert(fetches.end(), ingredients_.begin(), ingredients_.end());
    run.training |= own->params.as<ops::Step>().training;
    update_ = graph.compile({step}, ingredients_);
    for (const auto& [name, variable] : variables_of(*graph.operator->())) {
      if (is_float(variable.dtype())) float_variables_.push_back(variable->producer().cell);
    }
  }
  pass_.emplace(graph, fetches, data, options.feeds, run);
}

Report Stepper::run(const Examples& batch, int64_t key) {
  const std::vector<Array> results = update_ ? run_in_team(batch, key) : (*pass_)(batch, key);
  Report report;
  for (size_t i = 0; i < scored_.size(); ++i) report.training.emplace_back(scored_[i].first, mean_of(results[i]));
  if (!ingredients_.empty()) report.learning_rate = mean_of(results[scored_.size()]);
  return report;
}

std::vector<Array> Stepper::run_in_team(const Examples& batch, int64_t key) {
  const auto border = [&](int rank) { return batch.begin() + std::ssize(batch) * rank / team_.size(); };
  const Examples share(border(team_.rank()), border(team_.rank() + 1));
  std::vector<uint64_t> versions;
  for (const auto& cell : float_variables_) versions.push_back(cell->version());

  // A short batch may leave a process without examples. It then runs one that counts for nothing.
  std::vector<Array> results = (*pass_)(share.empty() ? Examples{batch[0]} : share, key);
  for (size_t i = 0; i < scored_.size(); ++i) results[i] = Array::scalar(mean_of(results[i]));
  const auto fetched = std::ssize(results);

  // The pass may have moved batch statistics, each process by its own share.
  std::vector<Cell*> moved;
  for (size_t i = 0; i < versions.size(); ++i) {
    if (float_variables_[i]->version() != versions[i])
      results.push_back(moved.emplace_back(&*float_variables_[i])->read());
  }
  team_.weighted_sum(results, static_cast<double>(share.size()) / static_cast<double>(batch.size()));
  for (size_t i = 0; i < moved.size(); ++i) moved[i]->write(results[fetched + i]);
  (*update_)({results.begin() + std::ssize(scored_), results.begin() + fetched});
  return results;
}

Validator::Validator(NamedTensors scored, const Dataset& data, Examples examples, BatchSize size_for_each,
                     const FitOptions& options, const Team& team)
    : scored_(std::move(scored)),
      examples_(std::move(examples)),
      size_(size_for_each),
      team_(team),
      pass_(scored_[0].second.graph(), fetches_of(scored_), data, options.feeds, for_inference(options.run)) {
  if (size_.batches_in(std::ssize(examples_)) == 0)
    fail("the {} examples for validation do not fill the model's fixed batch of {}", examples_.size(), size_.examples);
}

Scores Validator::run(int64_t key) {
  // The last total counts the examples.
  std::vector<double> totals(scored_.size() + 1);
  for (int64_t batch = team_.rank(); batch < size_.batches_in(std::ssize(examples_)); batch += team_.size()) {
    const int64_t first = batch * size_.examples;
    const int64_t count = std::min(size_.examples, std::ssize(examples_) - first);
    const std::vector<Array> results =
        pass_({examples_.begin() + first, examples_.begin() + first + count}, key ^ batch);
    for (size_t i = 0; i < scored_.size(); ++i) totals[i] += mean_of(results[i]) * static_cast<double>(count);
    totals.back() += static_cast<double>(count);
  }
  std::vector<Array> shared = {Array(totals)};
  team_.weighted_sum(shared, 1);
  totals = shared[0].to_doubles();
  Scores scores;
  for (size_t i = 0; i < scored_.size(); ++i) scores.emplace_back(scored_[i].first, totals[i] / totals.back());
  return scores;
}

}  // namespace regraft::train
