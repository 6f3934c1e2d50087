#pragma once

#include "formats/raise.h"

// What the writers for TensorFlow and for TFLite both spell out, or both have to recognise.
namespace regraft::raising {

/// In a logarithmic number of steps.
Tensor raise_recurrence(const CoreNode& n);

/// The core op for an exact float32 GELU that the node ends, or null. TFLite has no Erf, and TensorFlow's converter
/// knows a GELU only as that op's decomposition groups it.
Tensor regroup_gelu(const ir::Node& node);

}  // namespace regraft::raising
