#pragma once

#include <optional>
#include <vector>

#include "api/function.h"
#include "regraft/train.h"
#include "train/batches.h"
#include "train/team.h"

// Running a batch, on one process or shared among several.
namespace regraft::train {

/// Computes tensors from some examples of a dataset.
class BatchFunction {
 public:
  BatchFunction(const Graph& graph, const std::vector<Fetch>& fetches, const Dataset& data, const Feeds& feeds,
                const RunOptions& options);

  std::vector<Array> operator()(const Examples& examples, int64_t key);

 private:
  const Dataset& data_;
  const Feeds& feeds_;
  Function::Impl function_;
};

class Stepper {
 public:
  /// `scored` is the loss and the metrics.
  Stepper(Node step, NamedTensors scored, const Dataset& data, const FitOptions& options, const Team& team);

  /// Updates the variables from a batch, of which this process computes its share, and says how that went.
  Report run(const Examples& batch, int64_t key);

 private:
  std::vector<Array> run_in_team(const Examples& batch, int64_t key);

  NamedTensors scored_;
  const Team& team_;
  /// The learning rate and the gradients, if an optimizer made the step.
  Tensors ingredients_;
  /// The scores and the rate. Alone, it updates too; in a team, it gives the gradients for `update_`.
  std::optional<BatchFunction> pass_;
  std::optional<Function> update_;
  std::vector<std::shared_ptr<Cell>> float_variables_;
};

class Validator {
 public:
  Validator(NamedTensors scored, const Dataset& data, Examples examples, BatchSize size_for_each,
            const FitOptions& options, const Team& team);

  Scores run(int64_t key);

 private:
  NamedTensors scored_;
  Examples examples_;
  BatchSize size_;
  const Team& team_;
  BatchFunction pass_;
};

}  // namespace regraft::train
