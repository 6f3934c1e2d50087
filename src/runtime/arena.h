#pragma once

#include <cstddef>
#include <map>
#include <set>

namespace regraft {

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

}  // namespace regraft
