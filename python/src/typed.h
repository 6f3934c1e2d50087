#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

// Annotations for the stubs, where a binding converts an object itself. regraft/_typing.py has the aliases.
namespace regraft::python {

template <size_t N>
struct Literal {
  constexpr Literal(const char (&given)[N]) { std::copy_n(given, N, text); }
  char text[N];
};

template <Literal>
struct Annotation {};

/// A parameter and a result. Neither is checked.
template <Literal type>
using As = nanobind::typed<nanobind::handle, Annotation<type>>;
template <Literal type>
using Returns = nanobind::typed<nanobind::object, Annotation<type>>;

using Int = As<"int">;
using Float = As<"float">;
using Str = As<"str">;
using Ints = As<"Ints">;
using Strs = As<"Strs">;
using Path = As<"Path">;
using Key = As<"Key">;
using Keys = As<"Keys">;
using NodeKey = As<"NodeKey">;
using FeedDict = As<"Feeds">;
using ByteCount = As<"ByteCount">;

}  // namespace regraft::python

template <regraft::python::Literal literal>
struct nanobind::detail::type_caster<regraft::python::Annotation<literal>> {
  static constexpr auto Name = const_name(literal.text);
};
