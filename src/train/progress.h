#pragma once

#include <chrono>
#include <cstdint>

#include "regraft/train.h"

namespace regraft::train {

/// On stderr: one line that is redrawn if that is a terminal, and otherwise a new line now and then.
class ProgressBar {
 public:
  explicit ProgressBar(int64_t last_step);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show(const Report& report);

 private:
  using Clock = std::chrono::steady_clock;

  std::string describe(const Report& report, Clock::time_point now) const;

  int64_t last_step_;
  bool is_terminal_;
  /// The first step compiles, so the speed is measured from its end.
  int64_t first_step_ = 0;
  Clock::time_point first_step_end_;
  Clock::time_point last_shown_;
  Scores validation_;
};

}  // namespace regraft::train
