#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "base/save_and_restore.h"

namespace regraft {

/// Keeps the large arrays that a function's runs and callers have let go of, for its later runs. The system would take
/// their pages back, and faulting them in again costs as much as computing a gradient or a tape in them.
///
/// It keeps no more than one run has needed at once, and frees that before it would raise the peak.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  using Allocate = std::shared_ptr<void> (*)(size_t bytes);

  /// While it lives, the pool serves this thread. Null stands for none.
  class Scope {
   public:
    explicit Scope(Pool* pool);

   private:
    friend class Pool;

    Pool* pool_;
    size_t live_before_ = 0;
    SaveAndRestore<Scope*> current_;
  };

  /// From the thread's pool if it has one and the size is worth it, and otherwise from `allocate`.
  static std::shared_ptr<void> obtain(size_t bytes, Allocate allocate);

 private:
  std::shared_ptr<void> take_idle(size_t bytes);
  std::shared_ptr<void> track(std::shared_ptr<void> block, size_t bytes, const Scope& scope);
  void recycle(std::shared_ptr<void> block, size_t bytes);

  std::mutex mutex_;
  std::multimap<size_t, std::shared_ptr<void>> idle_;
  size_t idle_bytes_ = 0;
  size_t live_bytes_ = 0;
  /// The highest `live_bytes_`, and the most that one run has added to it.
  size_t peak_live_ = 0;
  size_t most_needed_ = 0;
};

}  // namespace regraft
