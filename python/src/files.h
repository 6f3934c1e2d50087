#pragma once

#include "bindings.h"

namespace regraft::python {

/// `load`, and the methods that save a Graph.
void bind_files(nb::module_& module, nb::class_<Held<Graph>>& type);

}  // namespace regraft::python
