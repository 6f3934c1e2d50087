#include "runtime/arena.h"

namespace regraft {
namespace {

/// Whole cache lines, so that vectors are aligned and threads writing to different tensors never share one.
size_t padded(size_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

void ArenaPlanner::add_gap(size_t offset, size_t bytes) {
  if (bytes == 0) return;
  gaps_by_offset_.emplace(offset, bytes);
  gaps_by_size_.emplace(bytes, offset);
}

void ArenaPlanner::remove_gap(std::map<size_t, size_t>::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_by_offset_.erase(gap);
}

size_t ArenaPlanner::allocate(size_t bytes) {
  bytes = padded(bytes);
  if (bytes == 0) return 0;
  if (const auto best = gaps_by_size_.lower_bound({bytes, 0}); best != gaps_by_size_.end()) {
    const auto [room, offset] = *best;
    remove_gap(gaps_by_offset_.find(offset));
    add_gap(offset + bytes, room - bytes);
    return offset;
  }
  size_t offset = size_;
  if (!gaps_by_offset_.empty()) {
    // A gap at the very end only needs extending.
    const auto last = std::prev(gaps_by_offset_.end());
    if (last->first + last->second == size_) {
      offset = last->first;
      remove_gap(last);
    }
  }
  size_ = offset + bytes;
  return offset;
}

void ArenaPlanner::release(size_t offset, size_t bytes) {
  bytes = padded(bytes);
  if (bytes == 0) return;
  if (const auto after = gaps_by_offset_.find(offset + bytes); after != gaps_by_offset_.end()) {
    bytes += after->second;
    remove_gap(after);
  }
  if (auto before = gaps_by_offset_.lower_bound(offset); before != gaps_by_offset_.begin()) {
    if (--before; before->first + before->second == offset) {
      offset = before->first;
      bytes += before->second;
      remove_gap(before);
    }
  }
  add_gap(offset, bytes);
}

}  // namespace regraft
