#pragma once

#include <vector>

#include "convert.h"

namespace regraft::python {

/// The nesting of lists, tuples and dicts in an argument, without its leaves. The library takes and gives flat lists.
class Tree {
 public:
  explicit Tree(nb::handle source) : Tree(source, 0) {}

  /// The leaves of an object that nests like this one; a list may stand for a tuple.
  /// `mismatch` is the error's text if it does not.
  std::vector<nb::object> flatten(nb::handle source, const char* mismatch) const;
  nb::object rebuild(const std::vector<nb::object>& leaves) const;

  template <class T>
  nb::object rebuild(std::vector<T> values) const {
    std::vector<nb::object> leaves;
    leaves.reserve(values.size());
    for (T& value : values) leaves.push_back(to_python(std::move(value)));
    return rebuild(std::as_const(leaves));
  }

 private:
  enum class Kind { leaf, list, tuple, dict };

  Tree(nb::handle source, int depth);
  static Kind kind_of(nb::handle source);
  bool collect(nb::handle source, std::vector<nb::object>& leaves) const;
  nb::object build(const std::vector<nb::object>& leaves, size_t& next) const;

  Kind kind_;
  std::vector<Tree> children_;
  std::vector<nb::object> keys_;
  /// A named tuple's class.
  nb::object named_;
};

}  // namespace regraft::python
