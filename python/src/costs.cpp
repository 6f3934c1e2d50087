#include "costs.h"

#include "bindings.h"
#include "regraft/limits.h"
#include "regraft/message.h"

namespace regraft::python {

std::optional<int64_t> to_bytes(nb::handle source) {
  if (source.is_none()) return std::nullopt;
  const bool is_spelt = nb::isinstance<nb::str>(source) || nb::isinstance<nb::float_>(source);
  return is_spelt ? parse_bytes(nb::str(source).c_str()) : from_python<int64_t>(source);
}

void bind_costs(nb::module_& module) {
  public_class<MemoryPlan>(module, "MemoryPlan", "What a run will need, as far as that is known before it.")
      .def_ro("peak", &MemoryPlan::peak, "The working memory, in bytes.")
      .def_ro("extra_work", &MemoryPlan::extra_work, "The estimated share of time that meeting the budget adds.")
      .def_ro("is_complete", &MemoryPlan::is_complete,
              "False if some sizes or iteration counts are only known in the run.")
      .def("__repr__", [](const MemoryPlan& self) {
        return nb::str(text("<MemoryPlan of {}{}, with {:.0f}% extra work>", self.is_complete ? "" : "at least ",
                            describe_bytes(static_cast<double>(self.peak)), 100 * self.extra_work)
                           .c_str());
      });
  public_class<OpProfile>(module, "OpProfile", "The time that one op took in a run.")
      .def_prop_ro("op", [](const OpProfile& self) { return to_printable(self.op); })
      .def_prop_ro(
          "origin", [](const OpProfile& self) { return to_printable(self.origin); }, "The node that it came from.")
      .def_prop_ro(
          "result", [](const OpProfile& self) { return to_printable(self.result); }, "The type of its first result.")
      .def_ro("calls", &OpProfile::calls)
      .def_ro("seconds", &OpProfile::seconds)
      .def_ro("flops", &OpProfile::flops, "Counted for products and convolutions.")
      .def("__repr__", [](const OpProfile& self) {
        return to_printable(text("<OpProfile of {} {}: {:.3g} ms>", self.op, self.result, 1000 * self.seconds));
      });
}

}  // namespace regraft::python
