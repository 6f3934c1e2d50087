#pragma once

#include <cstdio>

#include "regraft/message.h"

namespace regraft {

/// One line on stderr, about a choice that was made for the user or a failure that work goes on after.
inline void print_note(std::string_view message) {
  std::fputs(text("regraft: note: {}\n", escaped(message)).c_str(), stderr);
}

}  // namespace regraft
