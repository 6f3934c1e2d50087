#pragma once

#include <string>
#include <utility>
#include <vector>
#include "regraft/array.h"
#include "regraft/diff.h"

// Pairing tensors by name after they have been through another format, and comparing their values.
namespace regraft::verify {

/// The positions of the names that mean the same tensor, each at most once. Equal names pair first. The rest may
/// differ by a ":0", by an "/axes_0312", and last by their punctuation, if that leaves only one on each side.
std::vector<std::pair<size_t, size_t>> match_names(const std::vector<std::string>& a,
                                                   const std::vector<std::string>& b);

/// An ONNX file has complex numbers as (real, imaginary) pairs along a last axis. This gives the array in the form
/// that `dtype` calls for.
Array in_form_of(const Array& array, DType dtype);

/// Given the names and the values, puts `other_value` in the axis order of `value` and measures the error.
/// Other converters keep the name of an inner tensor whose channels they move, so with `any_layout` that is allowed.
Comparison compare(Comparison pair, const DiffOptions& options, bool any_layout);

}  // namespace regraft::verify
