#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "ir/cell.h"
#include "runtime/datum.h"

namespace regraft {

/// Held by a run that assigns to variables, from before it reads them. Runs that assign to the same one take turns, so
/// no update is lost, and all others go on side by side.
class UpdateLock {
 public:
  /// `cells` must outlive the lock.
  explicit UpdateLock(const std::vector<std::shared_ptr<Cell>>& cells);
  UpdateLock(const UpdateLock&) = delete;
  UpdateLock& operator=(const UpdateLock&) = delete;
  ~UpdateLock();

  /// Stores a value in each cell. One that `Graph::assign` has set meanwhile keeps that, as if the run had come first.
  void commit(std::span<const Datum> values) const;

  /// Lets a run read several variables without seeing half of a commit.
  static std::unique_lock<std::mutex> hold_commits();

 private:
  bool overlaps(const UpdateLock& other) const;

  const std::vector<std::shared_ptr<Cell>>& cells_;
  std::vector<uint64_t> versions_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace regraft
