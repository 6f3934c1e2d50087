#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "regraft/array.h"
#include "regraft/error.h"

#pragma GCC visibility push(default)

// Errors worded as regraft's own are, for tools and custom ops. regraft.h leaves this out, as its names are so common.
namespace regraft {

namespace detail {

using Printable = std::variant<std::string_view, bool, char, int64_t, uint64_t, float, double>;

/// Anything with a `to_string` can be formatted, which keeps formatter specialisations out of every header.
template <class T>
auto printable(const T& value) {
  if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    return static_cast<std::string_view>(value);
  } else if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, bool> || std::is_same_v<T, char>) {
    return value;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>(value);
  } else {
    return to_string(value);
  }
}

std::string format(std::string_view pattern, std::initializer_list<Printable> args);

}  // namespace detail

/// As std::format.
template <class... Args>
std::string text(std::string_view pattern, const Args&... args) {
  return detail::format(pattern, {detail::printable(args)...});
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

#pragma GCC visibility pop
