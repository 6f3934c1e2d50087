#pragma once

#include "ir/graph.h"

namespace regraft::cpu {

/// The Rewrite that gives a float32 product what is added to it as its starting value, and inside a region packs its
/// right operand in a node of its own, which can then leave the loop.
Tensors tune_matmul(const ir::Node& node);

/// 0 unless the node is a matmul.
double matmul_flops(const ir::Node& node);

}  // namespace regraft::cpu
