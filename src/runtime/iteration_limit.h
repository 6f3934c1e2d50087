#pragma once

#include <cstdint>

#include "base/save_and_restore.h"
#include "regraft/message.h"

namespace regraft {

/// While it lives, this thread's runs fail once they have entered more than `iterations` regions in all.
class IterationLimit {
 public:
  explicit IterationLimit(int64_t iterations) : allowed_(iterations) {}

  /// Counts against this thread's limit, if it has one.
  static void count_iteration() {
    if (current_ && ++current_->taken_ > current_->allowed_)
      fail("a loop has not ended after {} iterations", current_->allowed_);
  }

 private:
  static inline thread_local IterationLimit* current_ = nullptr;

  int64_t allowed_;
  int64_t taken_ = 0;
  SaveAndRestore<IterationLimit*> scope_{current_, this};
};

}  // namespace regraft
