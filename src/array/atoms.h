#pragma once

#include "regraft/dim.h"

namespace regraft {

/// The symbolic sizes that only the library makes.
struct [[gnu::visibility("hidden")]] Atoms {
  /// A symbol that no other size uses.
  static Dim fresh();
  /// An opaque `function(a, b)`, which equals only the same function of equal arguments.
  static Dim apply(const char* function, const Dim& a, const Dim& b);
};

}  // namespace regraft
