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
    if (saved_ == kMostSaved) rest_ = kShortestRest;
    if (saved_ >= Clock::duration::zero()) return;
    alone_until_ = end + rest_;
    rest_ = std::min(2 * rest_, kLongestRest);
    saved_ = kWaking;
  }

 private:
  /// Several of the scheduler's time slices, so that one hiccup changes nothing.
  static constexpr std::chrono::milliseconds kMostSaved{30};
  static constexpr std::chrono::milliseconds kWaking{5};
  static constexpr std::chrono::milliseconds kShortestRest{20};
  static constexpr std::chrono::milliseconds kLongestRest{640};

  Clock::duration saved_ = kMostSaved;
  std::chrono::milliseconds rest_ = kShortestRest;
  Clock::time_point alone_until_;
};

}  // namespace regraft::cpu
