#pragma once

namespace regraft {

/// Calls the user's interrupt check if it is due. It may throw, so call it only where nothing is left half changed.
void check_interrupt();

}  // namespace regraft
