#pragma once

#include "runtime/backend.h"

namespace regraft::cpu {

/// Compile and run under one ThreadScope size: a kernel plans its scratch memory for the team that it was made with.
const Backend& backend();

}  // namespace regraft::cpu
