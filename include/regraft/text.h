#pragma once

#include <charconv>
#include <cstdio>
#include <optional>

#include "regraft/message.h"

// The text that tools read and print. regraft.h leaves this out, as its names are so common.
#pragma GCC visibility push(default)

namespace regraft {

/// Nothing, unless all of it is the number.
template <class T>
std::optional<T> parse_as(std::string_view digits) {
  if (digits.starts_with('+') && !digits.starts_with("+-")) digits.remove_prefix(1);
  T value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size()) return std::nullopt;
  return value;
}

inline std::optional<int64_t> parse_integer(std::string_view digits) { return parse_as<int64_t>(digits); }

/// "1, 2,3" has three items and "" has none.
inline std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> items(list.empty() ? 0 : 1);
  for (const char character : list) {
    if (character == ',') {
      items.emplace_back();
    } else if (character != ' ' || !items.back().empty()) {
      items.back() += character;
    }
  }
  return items;
}

/// One line on stderr, about a choice that was made for the user or a failure that work goes on after.
inline void print_note(std::string_view message) {
  std::fputs(text("regraft: note: {}\n", escaped(message)).c_str(), stderr);
}

}  // namespace regraft

#pragma GCC visibility pop
