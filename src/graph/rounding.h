#pragma once

#include "graph/node.h"

namespace regraft {

/// What a Dialect also is if its models round floats to integers only to turn them back, as fake quantisation does.
class RoundingDialect {
 public:
  virtual ~RoundingDialect() = default;

  /// Whether a gradient passes straight through this input, though it is no float.
  virtual bool passes_straight_through(const ir::Node& node, size_t input) const = 0;
};

}  // namespace regraft
