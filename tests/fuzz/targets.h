#pragma once

#include <string_view>

namespace regraft::fuzz {

/// Gives bytes to the target of this name. Refusing them with an Error is fine; anything else that goes wrong is not.
void try_input(std::string_view target, std::string_view bytes);

}  // namespace regraft::fuzz
