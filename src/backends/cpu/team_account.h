#pragma once

#include <algorithm>
#include <chrono>

namespace regraft::cpu {

/// When other processes take the cores, each op waits for a thread that is not running, while the others spin. That
/// can be a hundred times as slow as one thread. So a caller keeps account of the time that its team saves, and works
/// alone for a while once that is used up.
class TeamAccount {
 public:
  using Clock = std::chrono::steady_clock;

  bool pays(Clock::time_point now) const { return now >= alone_until_; }

  /// `worked` is what all threads spent on their parts.
  void record(Clock::duration worked, Clock::time_point start, Clock::time_point end) {
    saved_ = std::min<Clock::duration>(saved_ + worked - (end - start), kMostSaved);
    if (saved_ >= Clock::duration::zero()) return;
    alone_until_ = end + kRest;
    saved_ = kWaking;
  }

 private:
  /// Several of the scheduler's time slices, so that one hiccup changes nothing.
  static constexpr std::chrono::milliseconds kMostSaved{30};
  static constexpr std::chrono::milliseconds kRest{100};
  static constexpr std::chrono::milliseconds kWaking{1};

  Clock::duration saved_ = kMostSaved;
  Clock::time_point alone_until_;
};

}  // namespace regraft::cpu
