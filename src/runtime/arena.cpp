#include "runtime/arena.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/interrupt.h"

namespace regraft {
namespace {

/// Whole cache lines, so that vectors are aligned and threads writing to different tensors never share one.
size_t padded(size_t bytes) { return (bytes + 63) / 64 * 64; }

/// Hands out offsets in a block whose size is settled at the end. Best fit, so freed and still cached memory is reused.
class ArenaPlanner {
 public:
  size_t allocate(size_t bytes);
  void release(size_t offset, size_t bytes);
  size_t size() const { return size_; }

 private:
  void add_gap(size_t offset, size_t bytes);
  void remove_gap(std::map<size_t, size_t>::iterator gap);

  std::map<size_t, size_t> gaps_by_offset_;
  std::set<std::pair<size_t, size_t>> gaps_by_size_;
  size_t size_ = 0;
};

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

size_t pack_in_order(const std::vector<Block>& blocks) {
  ArenaPlanner arena;
  std::multimap<int, const Block*> by_end;
  for (const Block& block : blocks) {
    for (; !by_end.empty() && by_end.begin()->first < block.first; by_end.erase(by_end.begin())) {
      arena.release(*by_end.begin()->second->offset, by_end.begin()->second->bytes);
    }
    *block.offset = arena.allocate(block.bytes);
    by_end.emplace(block.last, &block);
  }
  return arena.size();
}

size_t pack_by_size(std::vector<Block> blocks) {
  std::ranges::stable_sort(blocks, std::greater(), &Block::bytes);
  std::vector<Block> by_offset;
  size_t size = 0;
  for (const Block& block : blocks) {
    check_interrupt();
    size_t offset = 0;
    for (const Block& other : by_offset) {
      if (other.last < block.first || other.first > block.last) continue;
      if (offset + padded(block.bytes) <= *other.offset) break;
      offset = std::max(offset, *other.offset + padded(other.bytes));
    }
    *block.offset = offset;
    by_offset.insert(std::ranges::upper_bound(by_offset, offset, {}, [](const Block& other) { return *other.offset; }),
                     block);
    size = std::max(size, offset + padded(block.bytes));
  }
  return size;
}

}  // namespace

size_t pack(const std::vector<Block>& blocks, Packing packing) {
  constexpr size_t kMostPackedTightly = 10000;
  const size_t in_order = pack_in_order(blocks);
  if (packing == Packing::quick || blocks.size() > kMostPackedTightly) return in_order;
  const size_t by_size = pack_by_size(blocks);
  return by_size < in_order ? by_size : pack_in_order(blocks);
}

}  // namespace regraft
