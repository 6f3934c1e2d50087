#pragma once

#include "regraft/dim.h"

namespace regraft {

/// The symbolic sizes that only the library makes.
struct Atoms {
  /// A symbol that no other size uses.
  [[gnu::visibility("hidden")]] static Dim fresh();
  /// An opaque `function(a, b)`, which equals only the same function of equal arguments.
  [[gnu::visibility("hidden")]] static Dim apply(const char* function, const Dim& a, const Dim& b);
};

}  // namespace regraft
