#pragma once

#include "formats/raise.h"

// Raisings of the ops that rank, for formats whose own ops can do less.
namespace regraft::raising {

/// An `arg_extreme_op`, by an op that finds the first of equal elements.
Tensor by_first_extreme(const CoreNode& n, const std::function<Tensor(Tensor x, int axis, bool largest)>& find);

/// An `arg_top_op`, by an op that gives the largest along the last axis and their int32 indices.
Tensor by_top_k(const CoreNode& n, std::string_view op, Attributes attrs = {});

}  // namespace regraft::raising
