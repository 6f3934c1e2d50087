#include "array/memory_quota.h"

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "regraft/message.h"

namespace regraft {
namespace {

thread_local MemoryQuota* current = nullptr;
thread_local bool is_dry_run = false;

}  // namespace

MemoryQuota::MemoryQuota(int64_t budget, int64_t planned)
    : budget_(budget), used_(planned), outer_(std::exchange(current, this)) {}
MemoryQuota::~MemoryQuota() { current = outer_; }

MemoryQuota::Exemption::Exemption(bool applies) : suspended_(applies ? std::exchange(current, nullptr) : nullptr) {}

MemoryQuota::Exemption::~Exemption() {
  if (suspended_) current = suspended_;
}

MemoryQuota::DryRun::DryRun(bool applies) : outer_(std::exchange(is_dry_run, applies)) {}
MemoryQuota::DryRun::~DryRun() { is_dry_run = outer_; }
bool MemoryQuota::DryRun::applies() { return is_dry_run; }

void MemoryQuota::charge(size_t bytes, size_t touched) {
  if (!current) return;
  const int64_t needed = current->used_ + static_cast<int64_t>(touched);
  if (needed > current->budget_) refuse_budget(current->budget_, needed, false);
  current->used_ = needed;
  current->held_ += static_cast<int64_t>(bytes);
  current->peak_ = std::max(current->peak_, current->held_);
}

void MemoryQuota::refund(size_t bytes, size_t touched) {
  if (!current) return;
  current->used_ -= static_cast<int64_t>(touched);
  current->held_ -= static_cast<int64_t>(bytes);
}

void refuse_budget(int64_t budget, int64_t needed, bool is_enough) {
  fail(Error::Kind::memory, "the memory budget of {} is too small; {} {} bytes ({})",
       describe_bytes(static_cast<double>(budget)),
       is_enough ? "the smallest that can be met is" : "at this point the run needs at least", needed,
       describe_bytes(static_cast<double>(needed)));
}

}  // namespace regraft
