// cond, while_loop and scan over nested arguments.
#include <algorithm>

#include "bindings.h"
#include "regraft/message.h"
#include "tree.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using Leaves = std::vector<nb::object>;

/// The positions that two branches, or a loop's start and its body, must fill with one dtype. A number takes the
/// dtype of the tensors in its position, and if the first of them shows that it was guessed wrong, the build restarts.
class Slots {
 public:
  explicit Slots(Graph graph) : graph_(std::move(graph)) {}

  Tensors fill(const Leaves& leaves) {
    slots_.resize(std::max(slots_.size(), leaves.size()));
    Tensors tensors;
    for (size_t i = 0; i < leaves.size(); ++i) {
      tensors.push_back(is_tensor(leaves[i]) ? settle(slots_[i], from_python<Tensor>(leaves[i]))
                                             : guess(slots_[i], leaves[i]));
    }
    return tensors;
  }

  /// Each restart settles a slot for good, so this ends.
  template <class Build>
  nb::object build(const Build& attempt) {
    while (true) {
      try {
        return attempt();
      } catch (const Restart&) {
        continue;
      }
    }
  }

 private:
  struct Restart : std::exception {};
  struct Slot {
    DType dtype = DType::unknown;
    bool settled = false;
  };

  static Tensor settle(Slot& slot, Tensor tensor) {
    if (slot.settled) return tensor;
    const DType guessed = std::exchange(slot, {tensor.dtype(), true}).dtype;
    if (guessed != DType::unknown && guessed != slot.dtype) throw Restart();
    return tensor;
  }

  Tensor guess(Slot& slot, nb::handle number) {
    const Array own = to_stored(number);
    if (slot.dtype == DType::unknown) slot.dtype = own.dtype();
    const Array adapted = from_python<Array>(number).cast(size_of(slot.dtype) > 0 ? slot.dtype : own.dtype());
    return graph_.constant(is_inexact(slot.dtype) || adapted.cast(own.dtype()) == own ? adapted : own);
  }

  Graph graph_;
  std::vector<Slot> slots_;
};

Leaves leaves_of(nb::handle source) { return Tree(source).flatten(source, "an argument changed while it was read"); }

std::optional<Graph> graph_among(const Leaves& leaves) {
  const auto tensor = std::ranges::find_if(leaves, is_tensor);
  return tensor == leaves.end() ? std::nullopt : std::optional(from_python<Tensor>(*tensor).graph());
}

std::vector<ops::Operand> to_operands(const Tensors& tensors) { return {tensors.begin(), tensors.end()}; }

nb::object cond(Tensor predicate, const nb::callable& if_true, const nb::callable& if_false) {
  Slots slots(predicate.graph());
  std::optional<Tree> tree;
  // Holds the results, which could be all that keeps another graph alive until the library has refused them.
  Leaves held;
  const auto branch = [&](const nb::callable& function) {
    const nb::object result = function();
    if (!tree) tree.emplace(result);
    held = tree->flatten(result, "the branches of a cond must return the same number of tensors, nested alike");
    return slots.fill(held);
  };
  return slots.build([&] {
    Tensors results = ops::cond(
        predicate, [&] { return branch(if_true); }, [&] { return branch(if_false); });
    return tree.value().rebuild(std::move(results));
  });
}

nb::object while_loop(const nb::callable& condition, const nb::callable& body, nb::handle loop_vars) {
  const bool spread = nb::isinstance<nb::list>(loop_vars) || nb::isinstance<nb::tuple>(loop_vars);
  const nb::object initial = spread ? nb::borrow(loop_vars) : nb::make_tuple(loop_vars);
  const Tree tree(initial);

  // When every variable starts as a number, only the tensors that the functions use can tell the graph.
  std::optional<Graph> graph = graph_among(leaves_of(initial));
  if (!graph) graph = graph_among(leaves_of(condition(*initial)));
  if (!graph) graph = graph_among(leaves_of(body(*initial)));
  if (!graph) fail("a while_loop needs a tensor among its variables; Graph.constant makes one from a number");

  Slots slots(*graph);
  Leaves held;
  const auto test = [&](const Tensors& variables) {
    held.push_back(condition(*tree.rebuild(variables)));
    return is_tensor(held.back()) ? from_python<Tensor>(held.back()) : graph->constant(to_stored(held.back()));
  };
  const auto step = [&](const Tensors& variables) {
    nb::object next = body(*tree.rebuild(variables));
    // A lone variable may come back bare.
    if (nb::len(initial) == 1 && !nb::isinstance<nb::list>(next) && !nb::isinstance<nb::tuple>(next)) {
      next = nb::make_tuple(next);
    }
    held.push_back(next);
    return slots.fill(tree.flatten(next, "the body of a while_loop must return one value for each of loop_vars"));
  };
  return slots.build([&] {
    const nb::object last = tree.rebuild(ops::while_loop(test, step, to_operands(slots.fill(leaves_of(initial)))));
    return spread ? last : nb::object{last[0]};
  });
}

/// A scan's carry or its outputs may be None, which has no leaves.
class Part {
 public:
  explicit Part(nb::handle source) : absent_(source.is_none()), tree_(source) {}

  Leaves flatten(nb::handle source, const char* mismatch) const {
    if (absent_ != source.is_none()) fail("{}", mismatch);
    return absent_ ? Leaves() : tree_.flatten(source, mismatch);
  }
  nb::object rebuild(const Tensors& tensors) const { return absent_ ? nb::none() : tree_.rebuild(tensors); }

 private:
  bool absent_;
  Tree tree_;
};

nb::object scan(const nb::callable& function, nb::handle init, nb::handle xs, bool reverse) {
  constexpr const char* kMismatch = "the function of a scan must return (carry, y), with the carry nested like init";
  const Part carry(init);
  const Leaves first = carry.flatten(init, kMismatch);
  const Tree rows(xs);
  std::optional<Graph> graph = graph_among(leaves_of(xs));
  if (!graph) graph = graph_among(first);
  if (!graph) fail("a scan needs a tensor in init or xs; Graph.constant makes one from an array");
  const Tensors sequences = Slots(*graph).fill(leaves_of(xs));

  Slots slots(*graph);
  std::optional<Part> outputs;
  nb::object held;
  const auto step = [&](const Tensors& state, const Tensors& row) -> ops::Scanned {
    held = function(carry.rebuild(state), rows.rebuild(row));
    if (!(nb::isinstance<nb::tuple>(held) || nb::isinstance<nb::list>(held)) || nb::len(held) != 2) fail(kMismatch);
    const nb::object y = held[1];
    if (!outputs) outputs.emplace(y);
    return {slots.fill(carry.flatten(held[0], kMismatch)), Slots(*graph).fill(outputs->flatten(y, kMismatch))};
  };
  return slots.build([&]() -> nb::object {
    const ops::Scanned result = ops::scan(step, to_operands(slots.fill(first)), sequences, reverse);
    return nb::make_tuple(carry.rebuild(result.state), outputs.value().rebuild(result.outputs));
  });
}

}  // namespace

void bind_control_flow(nb::module_& module) {
  module.def("cond", cond, "pred"_a, "true_fn"_a, "false_fn"_a,
             "What `true_fn()` returns if `pred` holds, else what `false_fn()` does. Only that branch is run.");
  module.def("while_loop", while_loop, "cond_fn"_a, "body_fn"_a, "loop_vars"_a,
             "Replaces `loop_vars` by `body_fn(*loop_vars)` for as long as `cond_fn(*loop_vars)` holds.");
  module.def("scan", scan, "f"_a, "init"_a.none(), "xs"_a, "reverse"_a = false,
             "Calls `carry, y = f(carry, x)` for each row of `xs`; returns the last carry and the stacked ys.");
}

}  // namespace regraft::python
