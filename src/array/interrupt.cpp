#include "runtime/interrupt.h"

#include <atomic>
#include <chrono>
#include <ctime>
#include <utility>

#include "array/fail.h"
#include "regraft/limits.h"

namespace regraft {
namespace {

constexpr std::chrono::milliseconds kInterval(50);

std::atomic<void (*)()> user_check = nullptr;
thread_local std::chrono::nanoseconds next_check(0);
thread_local TripLimit* trip_limit = nullptr;

/// Good to a few milliseconds, and several times cheaper than steady_clock: a trip may take only 100 ns.
std::chrono::nanoseconds coarse_time() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

void set_interrupt_check(void (*check)()) { user_check = check; }

void check_interrupt() {
  if (trip_limit) trip_limit->count_trip();
  void (*const check)() = user_check;
  if (!check) return;
  const std::chrono::nanoseconds now = coarse_time();
  if (now < next_check) return;
  next_check = now + kInterval;
  check();
}

TripLimit::TripLimit(int64_t trips) : allowed_(trips), outer_(std::exchange(trip_limit, this)) {}

TripLimit::~TripLimit() { trip_limit = outer_; }

void TripLimit::count_trip() {
  if (++taken_ > allowed_) fail("a loop has not ended after {} trips", allowed_);
}

}  // namespace regraft
