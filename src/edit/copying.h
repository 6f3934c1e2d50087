#pragma once

#include <string>

#include "ir/copy.h"

// What grafting and copying within a graph share.
namespace regraft {

/// As `ir::transplant`, and also makes the names that attributes hold, such as a loop's frame, the copies' own.
ir::Nodes transplant_scoped(const ir::Nodes& nodes, ir::Graph& target, ir::TensorMap& mapping,
                            const std::string& prefix);

/// What the copies are to read in place of `original`. If one takes a gradient against it, that must not gather the
/// other uses of `stand_in`.
Tensor kept_apart(Tensor original, Tensor stand_in);

}  // namespace regraft
