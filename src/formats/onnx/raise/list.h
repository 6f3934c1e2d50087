#pragma once

#include "formats/onnx/raise/node.h"

// A list is written as a sequence, and a hole as a tensor of the elements' rank whose sizes are all 0.
// Among scalars that is simply a zero.
namespace regraft::onnx {

/// What a list op has to allow for.
enum class Holes : bool { none, possible };

/// These two raise `list_get` and `list_stack`.
Tensor read_element(const CoreNode& n, Holes holes);
Tensor stack_elements(const CoreNode& n, Holes holes);

/// A node of its own that gives the same sequence.
Tensor copy_sequence(Tensor list, int opset);

/// The list with zeros in its holes. Without `shape`, they take that of the other elements.
Tensor fill_holes(Tensor list, Tensor shape = {});

}  // namespace regraft::onnx
