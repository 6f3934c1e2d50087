#pragma once

#include "autodiff/reverse.h"

// Forward-mode differentiation of a lowered graph.
namespace regraft {

/// How fast each value moves. These gather as gradients do, and one that is zero is absent too.
using Tangents = Cotangents;

/// Carries the tangents of `xs` forwards to `ys`, all of which lie in the region at the cursor.
void push_forward(Tangents& tangents, const Tensors& ys, const Tensors& xs);

}  // namespace regraft
