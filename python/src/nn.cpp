#include "bindings.h"

namespace regraft::python {

void bind_nn(nb::module_& /*module*/) {}

}  // namespace regraft::python
