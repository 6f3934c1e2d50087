#include "array/pool.h"

#include <algorithm>
#include <utility>

namespace regraft {
namespace {

/// malloc keeps smaller ones well enough.
constexpr size_t kSmallestPooled = 16384;

thread_local Pool::Scope* current_scope = nullptr;

}  // namespace

Pool::Scope::Scope(Pool* pool) : pool_(pool), current_(current_scope, this) {
  if (!pool) return;
  const std::lock_guard lock(pool->mutex_);
  live_before_ = pool->live_bytes_;
}

std::shared_ptr<void> Pool::obtain(size_t bytes, Allocate allocate) {
  if (bytes < kSmallestPooled || !current_scope || !current_scope->pool_) return allocate(bytes);
  std::shared_ptr<void> block = current_scope->pool_->take_idle(bytes);
  return current_scope->pool_->track(block ? std::move(block) : allocate(bytes), bytes, *current_scope);
}

std::shared_ptr<void> Pool::take_idle(size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto remove = [&](auto entry) {
    idle_bytes_ -= entry->first;
    return std::move(idle_.extract(entry).mapped());
  };
  // The last one back is the likeliest to be in the cache.
  if (const auto [first, end] = idle_.equal_range(bytes); first != end) return remove(std::prev(end));
  while (!idle_.empty() && idle_bytes_ + live_bytes_ + bytes > peak_live_) remove(std::prev(idle_.end()));
  return nullptr;
}

std::shared_ptr<void> Pool::track(std::shared_ptr<void> block, size_t bytes, const Scope& scope) {
  {
    const std::lock_guard lock(mutex_);
    live_bytes_ += bytes;
    peak_live_ = std::max(peak_live_, live_bytes_);
    most_needed_ = std::max(most_needed_, live_bytes_ - std::min(live_bytes_, scope.live_before_));
  }
  void* const data = block.get();
  return {data, [block = std::move(block), bytes, owner = weak_from_this()](void*) mutable {
            if (const std::shared_ptr<Pool> pool = owner.lock()) pool->recycle(std::move(block), bytes);
          }};
}

void Pool::recycle(std::shared_ptr<void> block, size_t bytes) {
  const std::lock_guard lock(mutex_);
  live_bytes_ -= bytes;
  if (idle_bytes_ + bytes > most_needed_) return;
  idle_bytes_ += bytes;
  idle_.emplace(bytes, std::move(block));
}

}  // namespace regraft
