#pragma once

#include "convert.h"

// Memory budgets, plans and profiles.
namespace regraft::python {

/// From None, a number of bytes, or text such as "1.5GiB".
std::optional<int64_t> to_bytes(nb::handle source);

void bind_costs(nb::module_& module);

}  // namespace regraft::python
