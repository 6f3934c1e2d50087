#pragma once

#include <string>

#include "formats/onnx/dialect.h"
#include "regraft/graph.h"
#include "runtime/datum.h"

// Sequences and optionals as callers give and get them, and as the lists that they are in a run.
namespace regraft {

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
