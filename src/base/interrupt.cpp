#include "base/interrupt.h"

#include <atomic>
#include <chrono>
#include <ctime>

#include "regraft/limits.h"

namespace regraft {
namespace {

constexpr std::chrono::milliseconds kInterval(50);

std::atomic<void (*)()> user_check = nullptr;
thread_local std::chrono::nanoseconds next_check(0);

/// Good to a few milliseconds, and several times cheaper than steady_clock: an iteration may take only 100 ns.
std::chrono::nanoseconds coarse_time() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

void set_interrupt_check(void (*check)()) { user_check = check; }

void check_interrupt() {
  void (*const check)() = user_check;
  if (!check) return;
  const std::chrono::nanoseconds now = coarse_time();
  if (now < next_check) return;
  next_check = now + kInterval;
  check();
}

}  // namespace regraft
