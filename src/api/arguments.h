#pragma once

#include <string>

#include "formats/onnx/dialect.h"
#include "regraft/graph.h"
#include "runtime/datum.h"

// Arrays, sequences and optionals as callers give and get them, and as a run holds them.
namespace regraft {

/// The array in the dtype of `wanted`, whose shape it must have. `what` names the receiver in errors.
Array conform(const Array& array, const Type& wanted, const std::string& what);

/// What a tensor holds. All but the first are lists.
using onnx::Container;

/// As far as the tensor's file says. Any other list is a plain sequence, though this calls it a tensor.
Container container_of(Tensor tensor);

/// An argument as a run holds it, checked and converted as by `conform`.
Datum to_datum(const ArrayOrSequence& argument, const Type& wanted, Container container, const std::string& what);

/// The type to compile for. The elements of an empty list have the shape that is `wanted`, as far as that is fixed.
Type type_of(const List& list, const Type& wanted, const std::string& what);

/// A result of this type, as the caller gets it.
ArrayOrSequence from_datum(Datum result, const Type& type, Container container);

}  // namespace regraft
