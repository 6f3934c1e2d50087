#pragma once

#include <algorithm>
#include <initializer_list>

#include "ir/node.h"

namespace regraft::ops {

inline bool is_among(const ir::Node& node, std::initializer_list<const OpDef*> ops) {
  return std::ranges::count(ops, node.def) > 0;
}

}  // namespace regraft::ops
