#pragma once

#include <optional>
#include <string>
#include <vector>

#include "regraft/error.h"
#include "regraft/graph.h"

namespace regraft {

/// Tells whether a new batch size mixes examples. An exporter can write the old size into any op, in ways that no rule
/// would list, so this runs the model before and after.
class BatchCheck {
 public:
  /// Runs the graph as it is. One that does not run on generated inputs cannot be checked, and passes.
  BatchCheck(Graph graph, Tensors batched, int64_t old_size);

  /// Runs the graph on the same examples in a batch of `size`, and throws if any has another result.
  /// Returns why it does not run at that size, if it does not.
  std::optional<Error> failure_at(int64_t size) const;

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

/// Throws if an output follows from a float that is reduced over the batch, whose size is the symbol `batch`. Whether
/// that shows in a result may depend on the data, as with a threshold on a maximum.
void refuse_reductions_over(const Dim& batch, const Graph& graph);

}  // namespace regraft
