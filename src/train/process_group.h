#pragma once

#include <vector>

#include "regraft/array.h"
#include "train/mpi/plugin.h"

namespace regraft::train {

/// The processes that train one model together. All must make the same calls, in the same order.
class ProcessGroup {
 public:
  /// This process alone, or all that `mpirun` started.
  explicit ProcessGroup(bool data_parallel);
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup();

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// The one that writes files and shows progress.
  bool leads() const { return rank_ == 0; }

  /// Replaces each float array by the sum, over all processes, of `weight` times it. A lone process's weight must be 1.
  void weighted_sum(std::vector<Array>& arrays, double weight) const;
  /// Whether any process says true.
  bool any(bool flag) const;
  /// The leader's array, which must have the type of this one.
  Array from_leader(const Array& array) const;

 private:
  mpi::World* world_ = nullptr;
  int rank_ = 0;
  int size_ = 1;
  int exceptions_at_start_;
};

}  // namespace regraft::train
