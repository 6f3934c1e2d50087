#pragma once

#include <cstdint>

namespace regraft {

/// While it lives, this thread's runs fail once they have entered more than `trips` regions in all.
class TripLimit {
 public:
  explicit TripLimit(int64_t trips);
  TripLimit(const TripLimit&) = delete;
  TripLimit& operator=(const TripLimit&) = delete;
  ~TripLimit();

  /// Counts against this thread's limit, if it has one.
  static void count_trip();

 private:
  int64_t allowed_;
  int64_t taken_ = 0;
  TripLimit* outer_;
};

}  // namespace regraft
