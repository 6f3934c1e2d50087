// The module, and its free functions.
#include "bindings.h"
#include "data.h"
#include "device.h"
#include "gil.h"
#include "regraft/message.h"

namespace regraft::python {
namespace {

using namespace nb::literals;

std::vector<Fetch> to_places(const std::vector<nb::object>& items) {
  std::vector<Fetch> places;
  for (const nb::object& item : items) {
    if (is_node(item)) {
      places.emplace_back(from_python<Node>(item));
    } else if (is_tensor(item)) {
      places.emplace_back(from_python<Tensor>(item));
    } else {
      reject(item, "a regraft Node or Tensor (look one up with graph.node(name) or graph[name])");
    }
  }
  return places;
}

/// Making many objects in a row sets off Python's collector again and again, which takes longer than a walk does.
class CollectorPause {
 public:
  CollectorPause() = default;
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
};

void bind_walk(nb::module_& module, const char* name, decltype(&forward_walk) walk, const char* doc) {
  const auto call = [walk](As<"Places"> seeds, As<"Iterable[Node]"> within, As<"Places"> stop_at, bool inclusive,
                           bool control_edges, bool bodies) {
    // What a generator yields may be all that keeps its graph alive, so it is held until the end.
    const std::vector<nb::object> starts = one_or_many(seeds);
    const std::vector<nb::object> stops = one_or_many(stop_at);
    const std::vector<nb::object> allowed = one_or_many(within);
    WalkOptions options{.inclusive = inclusive, .control_edges = control_edges, .bodies = bodies};
    if (!stop_at.is_none()) options.stop_at = to_places(stops);
    if (!within.is_none()) {
      options.within.emplace();
      for (const nb::object& node : allowed) options.within->push_back(from_python<Node>(node));
    }
    const CollectorPause pause;
    return Returns<"list[Node]">(to_python(walk(to_places(starts), options)));
  };
  module.def(name, call, "seeds"_a.none(), optional("within"), "stop_at"_a.none() = nb::tuple(), "inclusive"_a = true,
             "control_edges"_a = false, "bodies"_a = true, doc);
}

void bind_functions(nb::module_& module) {
  bind_walk(module, "forward_walk", forward_walk, "The nodes downstream of the seeds, in the graph's order.");
  bind_walk(module, "backward_walk", backward_walk, "The nodes upstream of the seeds, in the graph's order.");
  module.def("set_threads", set_threads, "count"_a, "Sets how many threads a run uses.");
  module.def("get_threads", get_threads, "How many threads a run uses.");
  module.def("set_seed", set_seed, "seed"_a, "Restarts the random numbers of every graph.");
  module.attr("__version__") = version();
}

}  // namespace
}  // namespace regraft::python

NB_MODULE(_core, module) {
  using namespace regraft::python;
  // Scripts may well hold tensors until the interpreter is gone.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& exception, void*) { translate(exception); });

  nb::module_ ops = module.def_submodule("ops");
  bind_ops(ops);
  bind_nn(ops);
  bind_control_flow(ops);
  bind_handles(module, ops);
  bind_body(module);
  bind_graph(module);
  bind_linear_layers(module);
  bind_functions(module);
  bind_custom(module, ops);
  bind_diff(module);
  bind_weights(module);
  bind_limits(module);
  bind_devices(module);
  for (const auto& [name, bind] : {std::pair("data", &bind_data),
                                   {"explain", &bind_explain},
                                   {"lora", &bind_lora},
                                   {"losses", &bind_losses},
                                   {"optim", &bind_optim},
                                   {"train", &bind_train}}) {
    nb::module_ part = module.def_submodule(name);
    bind(part);
  }
  nb::module_ explain = module.def_submodule("explain");
  bind_report(explain);
  bind_quantization(module);
}
