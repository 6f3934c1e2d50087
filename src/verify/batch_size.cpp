// Whether a new batch size mixes examples. An exporter can write the old size into any op, in ways that no rule would
// list, so this runs the model before and after.
#include <algorithm>
#include <utility>

#include "regraft/named.h"
#include "verify/compare.h"
#include "verify/samples.h"

namespace regraft {
namespace {

using namespace verify;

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

class BatchCheck {
 public:
  /// Runs the graph as it is. One that does not run on generated inputs cannot be checked, and passes.
  BatchCheck(Graph graph, Tensors batched, int64_t old_size);

  /// A BatchTrial on the same examples, which throws if any has another result.
  std::optional<Error> operator()(int64_t size) const;

 private:
  struct Sample {
    Feeds feeds;
    std::vector<Array> results;
  };

  bool keeps_examples_apart(size_t output, const Array& result, int64_t size) const;

  Graph graph_;
  Tensors batched_;
  int64_t old_size_;
  NamedTensors outputs_;
  /// Two batches of the old size, which differ only in the batched inputs.
  std::vector<Sample> samples_;
  std::vector<bool> is_random_;
};

BatchCheck::BatchCheck(Graph graph, Tensors batched, int64_t old_size)
    : graph_(std::move(graph)), batched_(std::move(batched)), old_size_(old_size), outputs_(graph_.outputs()) {
  std::vector<OpenInput> open;
  std::vector<OpenInput> examples;
  for (const auto& [name, input] : graph_.inputs()) {
    open.push_back({input, input.shape()});
    if (std::ranges::count(batched_, input) > 0) examples.push_back(open.back());
  }
  try {
    const Tensors outputs = values_of(outputs_);
    const Feeds first = with_samples(graph_, outputs, {}, open);
    Feeds others = first;
    std::erase_if(others, [&](const auto& feed) { return std::ranges::count(batched_, feed.first) > 0; });
    for (OpenInput& each : examples) {
      const Shape& shape = feed_for(each.tensor, first).shape();
      each.shape = Dims(shape.begin(), shape.end());
    }
    const Feeds second = with_samples(graph_, outputs, others, examples, /*seed=*/1);
    samples_ = {{first, dry_run(graph_, outputs, first)}, {second, dry_run(graph_, outputs, second)}};
    std::ranges::transform(samples_[0].results, dry_run(graph_, outputs, first), std::back_inserter(is_random_),
                           std::not_equal_to());
  } catch (const Error&) {
    samples_.clear();
  }
}

std::optional<Error> BatchCheck::operator()(int64_t size) const {
  if (samples_.empty()) return std::nullopt;
  Feeds feeds = samples_[0].feeds;
  for (auto& [input, array] : feeds) {
    if (std::ranges::count(batched_, input) > 0)
      array = examples_of(array, feed_for(input, samples_[1].feeds), 0, array.shape()[0] / old_size_, size);
  }
  std::vector<Array> results;
  try {
    results = dry_run(graph_, values_of(outputs_), feeds, kBounded);
  } catch (const Error& error) {
    return error;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!keeps_examples_apart(i, results[i], size)) throw mixing_error(outputs_[i].first);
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

}  // namespace

void Graph::set_batch_size(const Dim& size, const Tensors& inputs) {
  resize_batch(*this, size, inputs, [&](const Tensors& batched, int64_t old_size) -> BatchTrial {
    return BatchCheck(*this, batched, old_size);
  });
}

}  // namespace regraft
