#pragma once

#include <cstddef>
#include <cstdint>

#include "base/save_and_restore.h"

namespace regraft {

/// While it lives, this thread may hold only so many more bytes in arrays than it did. It holds a run to its budget
/// where sizes are not known in advance.
class MemoryQuota {
 public:
  /// `planned` bytes of the budget are spoken for.
  MemoryQuota(int64_t budget, int64_t planned) : budget_(budget), used_(planned) {}

  /// What the thread allocates or frees during the life of one of these is not counted.
  struct Exemption : SaveAndRestore<MemoryQuota*> {
    Exemption() : SaveAndRestore(current_, nullptr) {}
  };

  /// While one of these applies, the thread makes arrays but does not fill them, so they take next to no memory.
  struct DryRun : SaveAndRestore<bool> {
    explicit DryRun(bool applies) : SaveAndRestore(is_dry_run_, applies) {}
    static bool applies() { return is_dry_run_; }
  };

  /// The most that the new arrays have held at once, or would have held but for a DryRun.
  int64_t peak() const { return peak_; }

  // For the allocator. Of an array's `bytes`, `touched` take real memory.
  static void charge(size_t bytes, size_t touched);
  static void refund(size_t bytes, size_t touched);

 private:
  static inline thread_local MemoryQuota* current_ = nullptr;
  static inline thread_local bool is_dry_run_ = false;

  int64_t budget_;
  int64_t used_;
  int64_t held_ = 0;
  int64_t peak_ = 0;
  SaveAndRestore<MemoryQuota*> scope_{current_, this};
};

/// The error for a budget that is too small. `needed` is the smallest that will do, or else only a lower bound.
[[noreturn]] void refuse_budget(int64_t budget, int64_t needed, bool is_enough);

}  // namespace regraft
