#pragma once

#include "runtime/datum.h"
#include "runtime/dynamic_call.h"

namespace regraft {

/// Carries out one of the list ops. A list that only `inputs` holds is changed in place. `adder` is for accumulating.
Datum run_list_op(const ir::Node& node, std::vector<Datum>& inputs, const Backend& backend, DynamicCall& adder);

}  // namespace regraft
