#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "regraft/array.h"
#include "regraft/error.h"

namespace regraft {

namespace detail {

/// Anything with a `to_string` can be formatted, which keeps formatter specialisations out of every header.
template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_convertible_v<const T&, std::string_view>) {
    return (value);
  } else {
    return to_string(value);
  }
}

template <class... Args>
std::string format_printable(std::string_view pattern, const Args&... args) {
  return fmt::vformat(pattern, fmt::make_format_args(args...));
}

}  // namespace detail

template <class... Args>
std::string text(std::string_view pattern, const Args&... args) {
  return detail::format_printable(pattern, detail::printable(args)...);
}

template <class... Args>
[[noreturn]] [[gnu::cold]] void fail(Error::Kind kind, std::string_view pattern, const Args&... args) {
  throw Error(kind, text(pattern, args...));
}

template <class... Args>
[[noreturn]] [[gnu::cold]] void fail(std::string_view pattern, const Args&... args) {
  fail(Error::Kind::invalid, pattern, args...);
}

/// For valid input that regraft does not implement.
template <class... Args>
[[noreturn]] [[gnu::cold]] void unsupported(std::string_view pattern, const Args&... args) {
  fail(Error::Kind::unsupported, pattern, args...);
}

/// Escapes the control characters and invalid UTF-8 in text from a file, so that a message stays one line.
std::string escaped(std::string_view name);
/// The same, in quotes.
std::string quote(std::string_view name);

/// "'a', 'b', 'c'", cut short after `limit` names.
std::string quote_all(const std::vector<std::string>& names, size_t limit = 8);

}  // namespace regraft
