#pragma once

#include <cstdint>

namespace regraft {

/// While it lives, this thread's runs fail once they have entered more than `iterations` regions in all.
class IterationLimit {
 public:
  explicit IterationLimit(int64_t iterations);
  IterationLimit(const IterationLimit&) = delete;
  IterationLimit& operator=(const IterationLimit&) = delete;
  ~IterationLimit();

  /// Counts against this thread's limit, if it has one.
  static void count_iteration();

 private:
  int64_t allowed_;
  int64_t taken_ = 0;
  IterationLimit* outer_;
};

}  // namespace regraft
