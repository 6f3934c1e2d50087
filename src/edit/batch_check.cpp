#include "edit/batch_check.h"

#include <algorithm>
#include <utility>

#include "api/named.h"
#include "autodiff/dependence.h"
#include "ir/copy.h"
#include "ops/shape.h"
#include "passes/lower.h"
#include "runtime/iteration_limit.h"
#include "verify/compare.h"
#include "verify/observe.h"
#include "verify/samples.h"

namespace regraft {
namespace {

using namespace diffing;

/// Another batch size takes other kernels, whose rounding a quantised model amplifies. Mixing shows as more than this
/// share of the difference between two examples.
constexpr double kNoise = 0.02;

const Array& feed_for(Tensor tensor, const Feeds& feeds) {
  return std::ranges::find(feeds, tensor, &Feeds::value_type::first)->second;
}

/// `size` examples from two batches, in which each example is `rows` rows along `axis`. It starts with the last of the
/// first batch, so that even two have new neighbours.
Array examples_of(const Array& first, const Array& second, int axis, int64_t rows, int64_t size) {
  const int64_t batch = first.shape()[axis] / rows;
  Shape positions;
  for (int64_t row = 0; row < size * rows; ++row) positions.push_back((row + (batch - 1) * rows) % (2 * batch * rows));
  return taken_from({first, second}, axis, positions);
}

[[noreturn]] void fail_for_mixing(const std::string& output, const std::string& where) {
  fail(
      "the output {} would mix the examples of a batch{}; run the model on batches of its own size, or export it "
      "again with a dynamic batch",
      quote(output), where);
}

/// The graph of one output in core ops, or null if it cannot be lowered.
std::shared_ptr<ir::Graph> lowered_output(const Graph& graph, Tensor output) {
  const Tensors inputs = values_of(graph.inputs());
  std::vector<Facts> facts;
  for (const Tensor input : inputs) facts.push_back(facts_for(input->declared));
  try {
    const std::shared_ptr<ir::Graph> snapshot = ir::snapshot(*graph.operator->(), inputs, {output}, {});
    restructure(*snapshot);
    return lower(*snapshot, facts).graph;
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

void refuse_reductions_over(const Dim& batch, const Graph& graph) {
  const auto is_batched = [&](Tensor x) {
    const auto has_batch = [&](const Dim& size) { return !size.is_static() && size / batch * batch == size; };
    return x.has_rank() && std::ranges::any_of(x->type().dims(), has_batch);
  };
  // Sizes that only a run will tell may hold the batch too.
  const auto is_reduced = [](Tensor x) { return is_float(x.dtype()) && x->type().is_static(); };
  for (const auto& [name, output] : graph.outputs()) {
    const std::shared_ptr<ir::Graph> lowered = lowered_output(graph, output);
    if (!lowered || !lowered->results()[0]) continue;
    const ir::Nodes nodes = ancestors_of(lowered->results());
    TensorSet needed{lowered->results()[0]};
    spread_backwards(nodes, needed, Edges::elements);
    for (const ir::Node* node : nodes) {
      if (node->def->kind == OpKind::structural || !needed.contains(node->output())) continue;
      if (is_reduced(node->output()) && std::ranges::any_of(node->inputs(), is_batched))
        fail_for_mixing(name, ", in " + node->describe());
    }
  }
}

BatchCheck::BatchCheck(Graph graph, Tensors batched, int64_t old_size)
    : graph_(std::move(graph)), batched_(std::move(batched)), old_size_(old_size), outputs_(graph_.outputs()) {
  std::vector<OpenInput> open;
  std::vector<OpenInput> examples;
  for (const auto& [name, input] : graph_.inputs()) {
    open.push_back({input, input->declared});
    if (std::ranges::count(batched_, input) > 0) examples.push_back(open.back());
  }
  try {
    const Tensors outputs = values_of(outputs_);
    const Feeds first = with_samples(graph_, outputs, {}, open);
    Feeds others = first;
    std::erase_if(others, [&](const auto& feed) { return std::ranges::count(batched_, feed.first) > 0; });
    for (OpenInput& each : examples) each.type = Type::of(feed_for(each.tensor, first));
    const Feeds second = with_samples(graph_, outputs, others, examples, /*seed=*/1);
    samples_ = {{first, observe(graph_, outputs, first)}, {second, observe(graph_, outputs, second)}};
    std::ranges::transform(samples_[0].results, observe(graph_, outputs, first), std::back_inserter(is_random_),
                           std::not_equal_to());
  } catch (const Error&) {
    samples_.clear();
  }
}

std::optional<Error> BatchCheck::failure_at(int64_t size) const {
  if (samples_.empty()) return std::nullopt;
  Feeds feeds = samples_[0].feeds;
  for (auto& [input, array] : feeds) {
    if (std::ranges::count(batched_, input) > 0)
      array = examples_of(array, feed_for(input, samples_[1].feeds), 0, array.shape()[0] / old_size_, size);
  }
  std::vector<Array> results;
  try {
    const IterationLimit limit(kMostIterations);
    results = observe(graph_, values_of(outputs_), feeds);
  } catch (const Error& error) {
    return error;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!keeps_examples_apart(i, results[i], size)) fail_for_mixing(outputs_[i].first, "");
  }
  return std::nullopt;
}

bool BatchCheck::keeps_examples_apart(size_t output, const Array& result, int64_t size) const {
  const Array& first = samples_[0].results[output];
  const Array& second = samples_[1].results[output];
  // Its size depends on the data, so its rows cannot be told apart.
  if (first.shape() != second.shape()) return true;
  // It does not depend on the examples, or it has summed them up all along, as a loss does.
  if (result.shape() == first.shape()) return old_size_ > 1 || first == second;
  const double spread = compare({.value = first, .other_value = second}, {}, false).error;
  const bool has_batch_axis = std::ranges::count(first.shape(), old_size_) > 0;
  for (int axis = 0; axis < first.rank(); ++axis) {
    const int64_t rows = first.shape()[axis] / old_size_;
    if (rows == 0 || rows * old_size_ != first.shape()[axis] || (rows > 1 && has_batch_axis)) continue;
    const Comparison pair{
        .value = examples_of(first, second, axis, rows, size), .other_value = result, .is_random = is_random_[output]};
    if (!compare(pair, {.atol = kNoise * spread}, false).differs()) return true;
  }
  return false;
}

}  // namespace regraft
