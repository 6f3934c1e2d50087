#pragma once

#include <cstdint>

// The ways out of a loop that never ends.
namespace regraft {

/// Calls the user's interrupt check if it is due, and counts against this thread's TripLimit.
void check_interrupt();

/// While it lives, this thread's runs fail once they have entered more than `trips` regions in all.
class TripLimit {
 public:
  explicit TripLimit(int64_t trips);
  TripLimit(const TripLimit&) = delete;
  TripLimit& operator=(const TripLimit&) = delete;
  ~TripLimit();

  void count_trip();

 private:
  int64_t allowed_;
  int64_t taken_ = 0;
  TripLimit* outer_;
};

}  // namespace regraft
