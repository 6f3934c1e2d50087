#pragma once

#include "regraft/diff.h"

namespace regraft::verify {

/// An ONNX file has complex numbers as (real, imaginary) pairs along a last axis. This gives the array in the form
/// that `dtype` calls for.
Array in_form_of(const Array& array, DType dtype);

/// Given the names and the values, puts `other_value` in the axis order of `value` and measures the error.
/// Other converters keep the name of an inner tensor whose channels they move, so with `any_layout` that is allowed.
Comparison compare(Comparison pair, const DiffOptions& options, bool any_layout);

}  // namespace regraft::verify
