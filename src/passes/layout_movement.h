#pragma once

#include "passes/layout.h"

namespace regraft {

/// A LayoutRule for writers, whose layouts have no blocks and whose sizes may be symbolic. It passes a layout through
/// the ops that pick, broadcast or work along some axes.
bool through_movement(const ir::Node& node, Layouts& layouts);

}  // namespace regraft
