#pragma once

#include <optional>
#include <string>
#include <vector>

#include "regraft/array.h"
#include "regraft/dim.h"

namespace regraft {

/// The type of a tensor, or of a list of tensors.
struct Type {
  DType dtype = DType::unknown;
  /// For a list, what all its elements have in common; absent while nothing has been written to it.
  PartialShape shape = {};
  /// Present only for a list.
  std::optional<Dim> length = {};

  static Type of(DType dtype, const Shape& shape) { return {dtype, Dims(shape.begin(), shape.end())}; }
  static Type of(const Array& array) { return of(array.dtype(), array.shape()); }

  bool is_list() const { return length.has_value(); }
  /// Whether this is a tensor whose every size is a constant.
  bool is_static() const;

  /// These throw if the rank is unknown.
  const Dims& dims() const;
  int rank() const { return static_cast<int>(dims().size()); }
  /// A negative axis counts from the end.
  const Dim& dim(int64_t axis) const;
  Dim element_count() const;
  /// Throws unless is_static().
  Shape static_shape() const;
};

using Types = std::vector<Type>;

std::string to_string(const Type& type);

/// Whether one value could have both types. What is unknown is compatible with anything.
bool compatible(const Dim& a, const Dim& b);
bool compatible(const Type& a, const Type& b);

/// The most that is true of a value which has either type, or nothing if their dtypes, kinds or ranks differ.
std::optional<Type> join(const Type& a, const Type& b);

/// Whether the two say exactly the same. Unlike for `==` on Dim, two unknown sizes count as alike.
bool alike(const Type& a, const Type& b);

/// Maps a negative axis to its position, and checks the range.
int wrap_axis(int64_t axis, int rank);

/// All that is known of a value before the run.
struct Facts {
  Type type;
  /// The value itself, if it follows from constants and shapes.
  Array known = {};
  /// The elements of an integer or boolean scalar or vector that is only partly known, such as a dynamic shape.
  std::optional<Dims> elements = {};

  static Facts of(const Array& array) { return {Type::of(array), array}; }

  /// The elements of an integer or boolean scalar or vector of static length, from whichever field has them.
  std::optional<Dims> symbolic_elements() const;
};

}  // namespace regraft
