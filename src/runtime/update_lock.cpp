#include "runtime/update_lock.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <unordered_set>

#include "base/interrupt.h"
#include "regraft/message.h"

namespace regraft {
namespace {

struct Registry {
  std::mutex mutex;
  std::condition_variable released;
  std::vector<const UpdateLock*> held;
};

/// Never destroyed, since threads may still be running at exit.
Registry& registry() {
  static auto* const only = new Registry;
  return *only;
}

}  // namespace

UpdateLock::UpdateLock(const std::vector<std::shared_ptr<Cell>>& cells) : cells_(cells) {
  if (cells.empty()) return;
  auto& [mutex, released, held] = registry();
  for (;; check_interrupt()) {
    std::unique_lock lock(mutex);
    const auto rival = std::ranges::find_if(held, [&](const UpdateLock* other) { return overlaps(*other); });
    if (rival == held.end()) {
      for (const auto& cell : cells) versions_.push_back(cell->version());
      held.push_back(this);
      return;
    }
    if ((*rival)->thread_ == thread_) fail("a step cannot run inside another that changes the same variables");
    released.wait_for(lock, std::chrono::milliseconds(50));
  }
}

UpdateLock::~UpdateLock() {
  if (cells_.empty()) return;
  const std::lock_guard lock(registry().mutex);
  std::erase(registry().held, this);
  registry().released.notify_all();
}

void UpdateLock::commit(std::span<const Datum> values) const {
  if (cells_.empty()) return;
  for (size_t i = 0; i < cells_.size(); ++i) {
    const Array stored = cells_[i]->read();
    if (stored.shape() != values[i].array.shape())
      fail("cannot assign {} to a variable of {}", values[i].array, stored);
  }
  const std::unique_lock lock = hold_commits();
  for (size_t i = 0; i < cells_.size(); ++i) {
    if (cells_[i]->version() == versions_[i]) cells_[i]->write(values[i].array);
  }
}

std::unique_lock<std::mutex> UpdateLock::hold_commits() { return std::unique_lock(registry().mutex); }

bool UpdateLock::overlaps(const UpdateLock& other) const {
  if (&cells_ == &other.cells_) return true;
  const std::unordered_set<std::shared_ptr<Cell>> ours(cells_.begin(), cells_.end());
  return std::ranges::any_of(other.cells_, [&](const std::shared_ptr<Cell>& cell) { return ours.contains(cell); });
}

}  // namespace regraft
