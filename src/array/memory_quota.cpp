#include "array/memory_quota.h"

#include <algorithm>

#include "base/limits.h"
#include "regraft/message.h"

namespace regraft {

void MemoryQuota::charge(size_t bytes, size_t touched) {
  if (!current_) return;
  const int64_t needed = current_->used_ + static_cast<int64_t>(touched);
  if (needed > current_->budget_) refuse_budget(current_->budget_, needed, false);
  current_->used_ = needed;
  current_->held_ += static_cast<int64_t>(bytes);
  current_->peak_ = std::max(current_->peak_, current_->held_);
}

void MemoryQuota::refund(size_t bytes, size_t touched) {
  if (!current_) return;
  current_->used_ -= static_cast<int64_t>(touched);
  current_->held_ -= static_cast<int64_t>(bytes);
}

void refuse_budget(int64_t budget, int64_t needed, bool is_enough) {
  // Users copy the short form too, so its four digits must not round down.
  const double rounded_up = static_cast<double>(needed) * (needed < 1024 ? 1 : 1.0005);
  fail(Error::Kind::memory, "the memory budget of {} is too small; {} {} bytes ({})",
       describe_bytes(static_cast<double>(budget)),
       is_enough ? "the smallest that can be met is" : "at this point the run needs at least", needed,
       describe_bytes(rounded_up));
}

}  // namespace regraft
