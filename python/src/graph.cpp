// Graph, Graft and Function.
#include "bindings.h"
#include "costs.h"
#include "device.h"
#include "files.h"
#include "gil.h"
#include "held.h"
#include "regraft/message.h"
#include "tree.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using Self = Held<Graph>&;

std::string names_of(const NamedTensors& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names.empty() ? "none" : quote_all(names);
}

// Running.

std::vector<Fetch> to_fetches(const Graph& graph, const Tree& tree, nb::handle source) {
  std::vector<Fetch> fetches;
  for (const nb::object& leaf : tree.flatten(source, "the fetches changed while they were read")) {
    fetches.push_back(to_fetch(graph, leaf));
  }
  return fetches;
}

Tensor to_fed(const Graph& graph, nb::handle key) {
  try {
    return to_tensor(graph, key);
  } catch (const Error& error) {
    fail(error.kind(), "cannot feed: {} (the inputs are {})", error.what(), names_of(graph.inputs()));
  }
}

using SeedSource = std::function<uint64_t()>;

/// From a number or a function, which must outlive it. None gives an empty one.
SeedSource to_seed_source(nb::handle seed) {
  if (seed.is_none()) return {};
  if (!PyCallable_Check(seed.ptr())) return [given = from_python<int64_t>(seed)] { return given; };
  return [seed] {
    const WithGil held;
    return nb::cast<int64_t>(seed());
  };
}

nb::object to_tree(std::vector<ArrayOrSequence> results, const Tree& fetches) {
  std::vector<nb::object> leaves;
  leaves.reserve(results.size());
  for (ArrayOrSequence& result : results) {
    Array* array = std::get_if<Array>(&result);
    leaves.push_back(array ? to_python_in_place(std::move(*array)) : to_python(std::move(result)));
  }
  return fetches.rebuild(std::as_const(leaves));
}

/// The arguments of one call, as views of Python's arrays.
class Arguments {
 public:
  void add(nb::handle value, Tensor input) {
    try {
      if (value.is_none()) {
        views_.emplace_back();
      } else if (is_sequence(input)) {
        if (!is_collection(value)) reject(value, "a list of arrays");
        std::vector<Array> elements;
        for (const nb::object& element : one_or_many(value)) elements.push_back(borrow(element));
        views_.emplace_back(std::move(elements));
      } else {
        views_.emplace_back(borrow(value));
      }
    } catch (const Error& error) {
      throw error.within("the feed for " + quote(input.name()));
    }
  }

  nb::object call(const Function& function, const Tree& fetches, nb::handle seed = nb::none()) const {
    const SeedSource draw = to_seed_source(seed);
    std::vector<ArrayOrSequence> results;
    {
      const WithoutGil released;
      results = draw ? function.call_seeded_by(draw, views_) : function.call(views_);
    }
    return to_tree(std::move(results), fetches);
  }

  /// The values, and a function that resumes the run. That keeps the arguments alive.
  nb::tuple start(const Function& function, const Tree& fetches, nb::handle seed) const {
    const SeedSource draw = to_seed_source(seed);
    Suspended suspended;
    {
      const WithoutGil released;
      suspended = function.start(draw, views_);
    }
    const auto resume = [rest = suspended.resume, fetches, owners = owners_](nb::handle replies) {
      Arguments given;
      std::vector<Array> arrays;
      for (const nb::object& reply : one_or_many(replies))
        arrays.push_back(reply.is_none() ? Array() : given.borrow(reply));
      std::vector<ArrayOrSequence> results;
      {
        const WithoutGil released;
        results = rest(arrays);
      }
      return to_tree(std::move(results), fetches);
    };
    nb::list values;
    for (Array& value : suspended.values) values.append(to_python(std::move(value)));
    return nb::make_tuple(values, nb::cpp_function(resume));
  }

  /// Calls another method of Function.
  template <class Result>
  Result ask(const Function& function, Result (Function::*method)(const std::vector<Array>&) const) const {
    std::vector<Array> arrays;
    for (const ArrayOrSequence& view : views_) {
      if (!std::holds_alternative<Array>(view)) unsupported("a run on sequences cannot be planned or profiled");
      arrays.push_back(std::get<Array>(view));
    }
    const WithoutGil released;
    return (function.*method)(arrays);
  }

 private:
  Array borrow(nb::handle value) {
    if (nb::isinstance<DeviceArray>(value)) return nb::cast<const DeviceArray&>(value).array;
    BorrowedArray array(value);
    owners_.push_back(std::move(array.owner));
    // NumPy takes an empty list for floats, which an integer input would refuse.
    const bool untyped = array.view.size() == 0 && is_collection(value);
    return untyped ? array.view.cast(DType::int64) : std::move(array.view);
  }

  std::vector<nb::object> owners_;
  std::vector<ArrayOrSequence> views_;
};

RunOptions to_run_options(const Graph& graph, nb::handle budget, bool training, nb::handle keep, nb::handle precision,
                          nb::handle device) {
  return {training, to_bytes(budget), keep.is_none() ? Tensors() : to_tensors(graph, one_or_many(keep)),
          to_precision(precision), to_device_name(device)};
}

nb::object run(Self graph, As<"Fetches"> fetches, FeedDict feeds, ByteCount budget, bool training, Keys keep,
               PrecisionName precision, DeviceName device) {
  const RunOptions options = to_run_options(graph, budget, training, keep, precision, device);
  const Tree tree(fetches);
  const std::vector<Fetch> wanted = to_fetches(graph, tree, fetches);
  Tensors inputs;
  std::vector<nb::object> values;
  for (const auto& [key, value] : items_of(feeds, "feeds")) {
    inputs.push_back(to_fed(graph, key));
    values.push_back(nb::borrow(value));
  }
  // First, as it says what to feed in place of strings.
  const Function function = graph.cached(wanted, inputs, options);
  Arguments arguments;
  for (size_t i = 0; i < inputs.size(); ++i) arguments.add(values[i], inputs[i]);
  return arguments.call(function, tree);
}

struct Compiled {
  Function function;
  Tree fetches;
  Tensors inputs;
  /// Keeps `inputs` valid.
  Graph graph;

  std::string input_names() const {
    NamedTensors named;
    for (const Tensor input : inputs) named.emplace_back(input.name(), input);
    return names_of(named);
  }

  Arguments to_arguments(const nb::args& values) const {
    if (values.size() != inputs.size()) {
      fail("the function takes {} arguments ({}), but got {}", inputs.size(), input_names(), values.size());
    }
    Arguments arguments;
    for (size_t i = 0; i < inputs.size(); ++i) arguments.add(values[i], inputs[i]);
    return arguments;
  }

  nb::object call(const nb::args& values, As<"int | Callable[[], int]"> seed) const {
    return to_arguments(values).call(function, fetches, seed);
  }

  Returns<"tuple[list[Array], Callable[[Sequence[Any]], Any]]"> start(const nb::args& values,
                                                                      As<"int | Callable[[], int]"> seed) const {
    return to_arguments(values).start(function, fetches, seed);
  }

  MemoryPlan plan(const nb::args& values) const { return to_arguments(values).ask(function, &Function::plan); }

  Returns<"list[OpProfile]"> profile(const nb::args& values) const {
    nb::list entries;
    for (const OpProfile& entry : to_arguments(values).ask(function, &Function::profile))
      entries.append(nb::cast(entry, nb::rv_policy::copy));
    return entries;
  }
};

Compiled compile(Self graph, As<"Fetches"> fetches, Keys inputs, ByteCount budget, bool training, Keys keep,
                 PrecisionName precision, DeviceName device) {
  const RunOptions options = to_run_options(graph, budget, training, keep, precision, device);
  const Tree tree(fetches);
  const std::vector<nb::object> keys = one_or_many(inputs.is_none() ? to_python(graph.inputs()) : nb::borrow(inputs));
  Tensors fed;
  for (const nb::object& key : keys) fed.push_back(to_fed(graph, key));
  return {graph.compile(to_fetches(graph, tree, fetches), fed, options), tree, fed, graph};
}

// Building and editing.

Array to_value(nb::handle value, nb::handle dtype) {
  return dtype.is_none() ? to_stored(value) : from_python<Array>(value).cast(from_python<DType>(dtype));
}

Graft graft(Self graph, const Graph& model, As<"Mapping[Any, Operand]"> inputs, const std::string& scope,
            As<"Graft"> share_weights) {
  GraftOptions options{.scope = scope};
  if (!share_weights.is_none()) {
    if (!nb::isinstance<Graft>(share_weights)) reject(share_weights, "an earlier Graft for share_weights");
    options.share_weights = nb::cast<Graft>(share_weights);
  }
  for (const auto& [key, value] : items_of(inputs, "inputs")) {
    const Tensor original = to_tensor(model, key);
    if (original.graph() != model) fail("the keys of inputs name tensors of the model, but {} is not one", original);
    const std::string name = is_tensor(key) ? original.name() : from_python<std::string>(key);
    options.inputs.emplace_back(name, to_tensor_like(graph, value, original));
  }
  return graph.graft(model, options);
}

bool contains(Self graph, nb::handle key) {
  if (is_tensor(key)) return graph.contains(from_python<Tensor>(key).node());
  if (is_node(key)) return graph.contains(from_python<Node>(key));
  return nb::isinstance<nb::str>(key) && graph.contains(from_python<std::string>(key));
}

Returns<"list[tuple[Node, str]]"> obstacles(Self graph) {
  nb::list pairs;
  for (const Obstacle& obstacle : graph.obstacles()) {
    pairs.append(nb::make_tuple(obstacle.node, to_printable(obstacle.reason)));
  }
  return pairs;
}

void bind_lookup(nb::class_<Held<Graph>>& type) {
  const auto outputs = [](nb::handle self) -> Returns<"MutableMapping[str, Tensor]"> {
    return nb::module_::import_("regraft._outputs").attr("Outputs")(self);
  };
  const auto represent = [](Self graph) {
    return to_printable(text("<Graph of {} nodes; inputs {}; outputs {}>", graph.nodes().size(),
                             names_of(graph.inputs()), names_of(graph.outputs())));
  };
  type.def("__getitem__", &Graph::operator[], "name"_a)
      .def("__contains__", contains, "key"_a.none())
      .def("node", &Graph::node, "name"_a, "The node of this name.")
      .def_prop_ro("nodes", &Graph::nodes)
      .def_prop_ro("inputs", &Graph::inputs)
      .def_prop_ro("outputs", outputs, "The declared outputs. Assign to a key to declare one.")
      .def_prop_ro("weights", &Graph::weights, "The trainable tensors.")
      .def_prop_ro("state", &Graph::state, "The stored tensors that may change but are not trained.")
      .def("obstacles", obstacles, "A (node, reason) pair for each node that stops an output.")
      .def("_outputs", &Graph::outputs)
      .def("_set_output", &Graph::set_output)
      .def("_remove_output", &Graph::remove_output)
      .def("__str__", [](Self graph) { return to_printable(to_string(graph)); })
      .def("__repr__", represent);
  // Or Python would iterate by asking for graph[0], graph[1], ...
  type.attr("__iter__") = nb::none();
}

void bind_building(nb::class_<Held<Graph>>& type) {
  const auto input = [](Self graph, const std::string& name, const PartialShape& shape, DType dtype) {
    return graph.input(name, shape, dtype);
  };
  const auto constant = [](Self graph, As<"ArrayLike"> value, As<"DTypeLike"> dtype, const std::string& name) {
    return graph.constant(to_value(value, dtype), name);
  };
  const auto variable = [](Self graph, const std::string& name, As<"ArrayLike"> value, As<"DTypeLike"> dtype,
                           bool trainable) { return graph.variable(name, to_value(value, dtype), trainable); };
  const auto assign = [](Self graph, Key tensor, As<"ArrayLike"> value) {
    graph.assign(to_tensor(graph, tensor), from_python<Array>(value));
  };
  const auto extract = [](Self graph, Keys inputs, Keys outputs) {
    return graph.extract(to_tensors(graph, one_or_many(inputs)), to_tensors(graph, one_or_many(outputs)));
  };
  type.def("input", input, "name"_a, "shape"_a.none(), "dtype"_a = "float32",
           "A new input. None or a string is a dynamic size, and a shape of None has an unknown rank.")
      .def("constant", constant, "value"_a.none(), optional("dtype"), "name"_a = "", "A copy of an array.")
      .def("variable", variable, "name"_a, "value"_a.none(), optional("dtype"), "trainable"_a = true, "A new weight.")
      .def("assign", assign, "tensor"_a.none(), "value"_a.none(), "Overwrites a weight or a constant.")
      .def("graft", graft, "model"_a, optional("inputs"), "scope"_a = "", optional("share_weights"),
           "Copies a model in, with `inputs` standing in for its tensors of those names.")
      .def("extract", extract, "inputs"_a.none(), "outputs"_a.none(),
           "A new graph with what computes `outputs` from `inputs`.")
      .def("lower", &Graph::lower, "A new graph in core ops alone, with every gradient spelt out.");
}

void bind_steps(nb::class_<Held<Graph>>& type) {
  const auto get = [](Self graph) -> Returns<"Node | None"> {
    return graph.training_step() ? to_python(*graph.training_step()) : nb::none();
  };
  const auto set = [](Self graph, As<"None | Node"> step, Keys reported) {
    graph.set_training_step(unless_none<Node>(step), to_tensors(graph, one_or_many(reported)));
  };
  const auto extract = [](Self graph, Node step, As<"Mapping[str, Key]"> outputs) {
    return graph.extract_step(step, to_named_tensors(graph, outputs, "outputs"));
  };
  type.def_prop_ro("training_step", get, "The step that an ONNX file holds in its training_info, or None.")
      .def("extract_step", extract, "step"_a, optional("outputs"),
           "A new graph that makes a step, with each variable that changes as an input and as the output next/NAME.")
      .def("set_training_step", set, "step"_a.none(), "reported"_a = nb::tuple(),
           "Makes a step the one that is saved in an ONNX file, with tensors such as the loss as its outputs.");
}

void bind_graft(nb::module_& module) {
  using Placed = const Graft&;
  const auto get_item = [](Placed placed, Key key) {
    return is_tensor(key) ? placed[from_python<Tensor>(key)] : placed[from_python<std::string>(key)];
  };
  const auto has = [](Placed placed, nb::handle key) {
    return nb::isinstance<nb::str>(key) && placed.contains(from_python<std::string>(key));
  };
  auto type = public_class<Graft>(module, "Graft", "Maps a grafted model's names to tensors; iterates its outputs.");
  type.def("__getitem__", get_item, "key"_a)
      .def("__contains__", has, "key"_a.none())
      .def(
          "__iter__", [](Placed placed) -> Returns<"Iterator[str]"> { return nb::iter(to_python(placed.outputs())); })
      .def("__len__", [](Placed placed) { return placed.outputs().size(); })
      .def("__repr__", [](Placed placed) { return to_printable(text("<Graft of {}>", names_of(placed.outputs()))); })
      .def_prop_ro("inputs", &Graft::inputs)
      .def_prop_ro("outputs", &Graft::outputs)
      .def_prop_ro("weights", &Graft::weights)
      .def_prop_ro("graph", &Graft::graph, "The host.");
  const nb::object mapping = nb::module_::import_("collections.abc").attr("Mapping");
  for (const char* name : {"get", "keys", "values", "items"}) type.attr(name) = mapping.attr(name);
  mapping.attr("register")(type);
}

}  // namespace

void bind_graph(nb::module_& module) {
  auto type = public_class<Held<Graph>>(module, "Graph", "A computation, to build, edit, differentiate and run.");
  const auto create = [](nb::pointer_and_handle<Held<Graph>> self) {
    const Graph graph;
    new (self.p) Held<Graph>(graph, graph, self.h);
  };
  type.def("__init__", create)
      .def("run", run, "fetches"_a.none(), optional("feeds"), optional("memory_budget"), "training"_a = false,
           nb::kw_only(), optional("keep"), "precision"_a.none() = "float32", "device"_a.none() = "cpu",
           "Computes tensors, names or nodes, alone or nested in lists and dicts, and mirrors them in NumPy arrays.")
      .def("compile", compile, "fetches"_a.none(), optional("inputs"), optional("memory_budget"), "training"_a = false,
           nb::kw_only(), optional("keep"), "precision"_a.none() = "float32", "device"_a.none() = "cpu",
           "A Function from arrays for `inputs`, by default the graph's, to the fetches.");
  bind_lookup(type);
  bind_building(type);
  bind_derivatives(type);
  bind_edits(type);
  bind_steps(type);
  bind_files(module, type);
  bind_graft(module);
  bind_costs(module);

  public_class<Compiled>(module, "Function", "A compiled part of a graph. Several threads may call it at once.")
      .def("__call__", &Compiled::call, "args"_a, optional("seed"))
      .def("start", &Compiled::start, "args"_a, optional("seed"),
           "Runs as far as `ops.suspend`. Gives its values, and a function that takes the replies and finishes.")
      .def("plan", &Compiled::plan,
           "Compiles for these arguments, runs nothing, and tells the memory that a run needs.")
      .def("profile", &Compiled::profile, "Runs once, and lists the time of every op, the slowest first.")
      .def("__repr__", [](const Compiled& self) { return to_printable(text("<Function of {}>", self.input_names())); });
}

}  // namespace regraft::python
