// The limits, and Ctrl-C.
#include "regraft/limits.h"

#include <unistd.h>

#include "bindings.h"
#include "costs.h"

namespace regraft::python {
namespace {

/// Python runs its signal handlers only between its own instructions, and only on the main thread.
void handle_signals() {
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Returns<"dict[str, int]"> current_limits() {
  const Limits limits = get_limits();
  nb::dict result;
  result["memory"] = limits.memory;
  result["nesting"] = limits.nesting;
  result["nodes"] = limits.nodes;
  return result;
}

void change_limits(ByteCount memory, Int nesting, Int nodes) {
  const Limits old = get_limits();
  set_limits({.memory = to_bytes(memory).value_or(old.memory),
              .nesting = unless_none<int64_t>(nesting).value_or(old.nesting),
              .nodes = unless_none<int64_t>(nodes).value_or(old.nodes)});
}

}  // namespace

void bind_limits(nb::module_& module) {
  set_interrupt_check(handle_signals);
  module.def("get_limits", current_limits, "What a model may ask of the machine, as keywords for set_limits.");
  module.def("set_limits", change_limits, nb::kw_only(), optional("memory"), optional("nesting"), optional("nodes"),
             "Changes the limits that are given, for the whole process. `memory` is bytes, or text such as '2GiB'.");
}

}  // namespace regraft::python
