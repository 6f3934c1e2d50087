// Calls, loops and branches. By now TensorFlow 1's have become the same nodes as TensorFlow 2's; see tf/flow.
#include <algorithm>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/lists.h"
#include "formats/tf/nodes.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensors call(const TfNode& n) { return n.lowerer().inline_region(n.subgraph("f"), n.inputs()); }

/// TensorFlow passes all that a loop uses as variables. Those that never change are used directly, and so stay known.
Tensors while_loop(const TfNode& n) {
  std::vector<size_t> carried;
  for (size_t i = 0; i < n.inputs().size(); ++i) {
    if (!forwarded_input(n.source(), i)) carried.push_back(i);
  }
  const auto with_invariants = [&](const Tensors& variables) {
    Tensors values = n.inputs();
    for (size_t k = 0; k < carried.size(); ++k) values[carried[k]] = variables[k];
    return values;
  };
  const auto test = [&](Tensors values) {
    const Tensors results = n.lowerer().inline_region(n.subgraph("cond"), values);
    if (results.size() > 1) values.assign(results.begin() + 1, results.end());
    if (results.empty() || values.size() != n.inputs().size()) fail("its functions give the wrong number of values");
    Iteration iteration{truth_of(results[0]), {}};
    for (const size_t i : carried) iteration.variables.push_back(values[i]);
    return iteration;
  };
  const auto step = [&](Tensor, const Tensors& variables) {
    return test(n.lowerer().inline_region(n.subgraph("body"), with_invariants(variables)));
  };
  const Iteration first = test(n.inputs());
  return with_invariants(loop(first.go_on, first.variables, step).variables);
}

/// The branches of an If or a Case. Where only some of them have a result, the others give one of the same type.
class Choice {
 public:
  Choice(const TfNode& n, std::vector<const ir::Graph*> branches)
      : n_(n), branches_(std::move(branches)), arguments_(n.inputs_from(1)), one_sided_(n.output_count()) {
    for (const ir::Graph* branch : branches_) {
      if (branch->results().size() != one_sided_.size()) fail("its functions give the wrong number of values");
    }
  }

  /// Takes branch k if `is_chosen(k)`, and the last one if no other is chosen.
  Tensors build(Tensor selector, const std::function<Tensor(size_t)>& is_chosen) {
    if (!selector->known()) learn_one_sided_types();
    Tensors results = build_from(0, is_chosen);
    // A shape that one branch computes for a later If stays known.
    for (size_t i = 0; i < results.size(); ++i) {
      const Array known = one_sided_[i] ? one_sided_[i]->known : Array();
      if (known && !is_inexact(known.dtype())) results[i] = constant(n_.graph(), known);
    }
    return results;
  }

 private:
  Tensors build_from(size_t first, const std::function<Tensor(size_t)>& is_chosen) const {
    if (first + 1 == branches_.size()) return build_branch(first);
    return cond(
        is_chosen(first), [&] { return build_branch(first); }, [&] { return build_from(first + 1, is_chosen); });
  }

  Tensors build_branch(size_t k) const {
    Tensors results = n_.lowerer().inline_region(*branches_[k], arguments_);
    for (size_t i = 0; i < results.size(); ++i) {
      if (one_sided_[i] && is_absent(branches_[k]->results()[i])) results[i] = stand_in(one_sided_[i]->type);
    }
    return results;
  }

  void learn_one_sided_types() {
    for (const ir::Graph* branch : branches_) {
      std::vector<size_t> own;
      for (size_t i = 0; i < one_sided_.size(); ++i) {
        const auto lacks_it = [&](const ir::Graph* other) { return other == branch || is_absent(other->results()[i]); };
        if (!is_absent(branch->results()[i]) && std::ranges::all_of(branches_, lacks_it)) own.push_back(i);
      }
      if (own.empty()) continue;
      const ir::RegionBuilder trial(n_.graph());
      try {
        const Tensors results = n_.lowerer().inline_region(*branch, arguments_);
        for (const size_t i : own) one_sided_[i] = results[i]->facts();
      } catch (const Error& error) {
        // Otherwise the branch fails when it is built for good, and takes its types from the others.
        if (error.kind() == Error::Kind::needs_constant) throw;
      }
    }
  }

  Tensor stand_in(const Type& type) const {
    if (type.is_list()) return list_new(to_indices(n_.graph(), 0), type.dtype, type.shape);
    if (type.dtype == DType::string) return unusable(n_.graph(), type, "strings are not supported");
    Shape shape;
    for (const Dim& size : type.dims()) shape.push_back(size.is_static() ? size.size() : 0);
    return full(n_.graph(), shape, 0, type.dtype);
  }

  const TfNode& n_;
  std::vector<const ir::Graph*> branches_;
  Tensors arguments_;
  std::vector<std::optional<Facts>> one_sided_;
};

Tensors if_else(const TfNode& n) {
  const Tensor holds = truth_of(n.input(0));
  Choice choice(n, {&n.subgraph("then_branch"), &n.subgraph("else_branch")});
  return choice.build(holds, [&](size_t) { return holds; });
}

Tensors switch_case(const TfNode& n) {
  std::vector<const ir::Graph*> branches;
  for (const ir::Region& region : n.source().regions) branches.push_back(region.graph.get());
  if (branches.empty()) fail("there are no branches");
  return Choice(n, branches).build(n.input(0), [&](size_t k) { return equal(n.input(0), k); });
}

Tensor absent(const TfNode& n) { return to_tensor(n.graph(), 0, DType::boolean); }

/// An optional stands for its one value; whether it has one follows from the branch that reads it.
Tensor only_value(const TfNode& n) {
  if (n.inputs().size() != 1) unsupported("an optional of {} values is not supported", n.inputs().size());
  return identity(n.input(0));
}

Tensor passed_on(const TfNode& n) {
  if (n.inputs().size() != 1) fail("this node is not part of a well-formed loop or branch");
  return identity(n.input(0));
}

Tensors switched(const TfNode& n) { return Tensors(n.output_count(), passed_on(n)); }
Tensors merged(const TfNode& n) { return {passed_on(n), to_tensor(n.graph(), 0, DType::int32)}; }

constexpr Lowering kControlFlow[] = {
    {"PartitionedCall StatefulPartitionedCall", call, kAllInputs, "output*Tout"},
    {"While StatelessWhile", while_loop, kAllInputs, "output*T"},
    {"If StatelessIf", if_else, Operands::from(1), "output*Tout"},
    {"Case StatelessCase", switch_case, Operands::from(1), "output*Tout"},
    {"FakeParam OptionalNone", absent},
    {"OptionalFromValue", only_value},
    {"OptionalGetValue", only_value, kAllInputs, "components*output_types"},
    {"Enter RefEnter Exit RefExit NextIteration RefNextIteration LoopCond", passed_on},
    {"Switch RefSwitch", switched, {0}, "output_false output_true"},
    {"_SwitchN", switched, {0}, "outputs*num_outs"},
    {"Merge RefMerge", merged, kAllInputs, "output value_index"},
};

}  // namespace

Lowerings control_flow_lowerings() { return kControlFlow; }

}  // namespace regraft::tf
