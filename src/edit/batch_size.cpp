// Changing the first size of a model's inputs, and of the reshapes into which an exporter has written it.
#include <algorithm>
#include "autodiff/dependence.h"
#include "edit/batch_axis.h"
#include "edit/calls.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "ir/copy.h"
#include "ir/emit.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "passes/lower.h"
#include "regraft/inspect.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft {
namespace {

/// The graph of one output in core ops, or null if it cannot be lowered.
std::shared_ptr<ir::Graph> lowered_output(const Graph& graph, Tensor output) {
  const Tensors inputs = values_of(graph.inputs());
  std::vector<Facts> facts;
  for (const Tensor input : inputs) facts.push_back(facts_for(input->declared));
  try {
    const std::shared_ptr<ir::Graph> snapshot = ir::snapshot(*graph.operator->(), inputs, {output}, {});
    restructure(*snapshot);
    return lower(*snapshot, facts).graph;
  } catch (const Error&) {
    return nullptr;
  }
}

/// Throws if an output follows from a float that is reduced over the batch, whose size is the symbol `batch`. Whether
/// that shows in a result may depend on the data, as with a threshold on a maximum.
void refuse_reductions_over(const Dim& batch, const Graph& graph) {
  const auto is_batched = [&](Tensor x) {
    const auto has_batch = [&](const Dim& size) { return !size.is_static() && size / batch * batch == size; };
    return x.has_rank() && std::ranges::any_of(x->type().dims(), has_batch);
  };
  // Sizes that only a run will tell may hold the batch too.
  const auto is_reduced = [](Tensor x) { return is_float(x.dtype()) && x->type().is_static(); };
  for (const auto& [name, output] : graph.outputs()) {
    const std::shared_ptr<ir::Graph> lowered = lowered_output(graph, output);
    if (!lowered || !lowered->results()[0]) continue;
    const ir::Nodes nodes = ir::ancestors_of(lowered->results());
    TensorSet needed{lowered->results()[0]};
    spread_backwards(nodes, needed, Edges::elements);
    for (const ir::Node* node : nodes) {
      if (node->def->kind == OpKind::structural || !needed.contains(node->output())) continue;
      if (is_reduced(node->output()) && std::ranges::any_of(node->inputs(), is_batched))
        throw mixing_error(name, ", in " + node->describe());
    }
  }
}

bool holds_reshape(const ir::Node& call) {
  return holds_inside(call, [](const ir::Node& node) { return kind_of(node) == NodeKind::reshape; });
}

bool has_first_axis(const Type& type) { return type.shape && !type.shape->empty() && !type.is_list(); }

Dim first_size_of(Tensor input) { return has_first_axis(input->declared) ? input->declared.dim(0) : Dim::unknown(); }

/// The inputs that start with the same size as the first one that has any.
Tensors batched_inputs(const ir::Graph& graph) {
  Tensors inputs;
  for (const auto& [name, input] : graph.inputs) {
    if (!has_first_axis(input->declared)) continue;
    const Dim& own = input->declared.dim(0);
    const Dim& first = inputs.empty() ? own : inputs[0]->declared.dim(0);
    if (own == first || (!own.is_static() && !first.is_static())) inputs.push_back(input);
  }
  if (inputs.empty()) fail("no input is known to have a first axis; declare their shapes (input_shapes, when loading)");
  return inputs;
}

void set_first_size(Transaction& edit, Tensor input, const Dim& size) {
  if (input->producer().role != ir::Role::input) fail("{} is not an input, so it has no batch size of its own", input);
  if (!has_first_axis(input->declared)) fail("the input {} is not known to have a first axis", input);
  Type type = input->declared;
  type.shape.value()[0] = size;
  edit.set(input->declared, std::move(type));
}

/// A reshape of each sample, whose constant shape starts with the old batch size.
struct PinnedReshape {
  ir::Node* node;
  Shape from;
  Shape to;
};

std::vector<PinnedReshape> find_pinned_reshapes(const Tensors& inputs) {
  const Dim& batch = inputs[0]->declared.dim(0);
  std::unordered_set<const ir::Node*> downstream;
  const std::vector<Node> nodes = forward_walk({inputs.begin(), inputs.end()}, {.bodies = false});
  for (const Node node : nodes) downstream.insert(node.operator->());

  std::vector<PinnedReshape> found;
  for (const Node handle : nodes) {
    ir::Node& node = *handle.operator->();
    if (kind_of(node) != NodeKind::reshape || node.inputs().size() != 2 || !node.input(0) || !node.input(1)) continue;
    const Type& from = node.input(0)->type();
    const Type& to = node.output()->type();
    const Array& shape = node.input(1)->known();
    if (!shape || downstream.contains(&node.input(1)->producer())) continue;
    if (!from.is_static() || !to.is_static() || !has_first_axis(from) || !has_first_axis(to)) continue;
    if (from.dim(0) == batch && shape.to_integers()[0] == batch && from.element_count() != 0)
      found.push_back({&node, from.static_shape(), to.static_shape()});
  }
  return found;
}

/// The old size could have been another axis's by chance.
void check_batch_comes_first(const PinnedReshape& reshape, const std::string& context) {
  const Type& from = reshape.node->input(0)->type();
  const Dims sample(reshape.from.begin() + 1, reshape.from.end());
  if (!has_first_axis(from) || Dims(from.dims().begin() + 1, from.dims().end()) != sample)
    fail("{}: {} has a constant shape, and would get {}; give it another with set_input", context,
         reshape.node->describe(), from);
}

/// Edits the graph, unless that fails `check`, which may be null.
void carry_out(const BatchPlan& plan, Graph& graph, const Dim& size, const Tensors& batched, const BatchTrial& check,
               const std::string& context) {
  ir::Graph& edited = *graph.operator->();
  const Dim old_size = first_size_of(batched[0]);
  // Behind a loop or an unknown op, the batch can only be guessed at.
  std::vector<PinnedReshape> reshapes;
  if (old_size.is_static()) reshapes = find_pinned_reshapes(batched);
  std::erase_if(reshapes, [&](const PinnedReshape& reshape) { return plan.reached.contains(reshape.node); });

  Transaction edit(edited);
  for (const BatchPlan::Repeat& repeat : plan.repeats)
    edit.set_input(*repeat.node, repeat.input, repeated(repeat, repeat.node->inputs()));
  for (const BatchPlan::Move& move : plan.moves) edit.set_input(*move.reshape, 0, moved(move, move.reshape->input(0)));
  for (const Tensor input : batched) set_first_size(edit, input, size);
  ir::Nodes old_shapes;
  const auto set_shape = [&](ir::Node& reshape, const Shape& sizes) {
    const Tensor old = reshape.input(1);
    const std::string name = edited.unique_name(reshape.name() + "/batched_shape");
    edit.set_input(reshape, 1, graph.constant(Array(sizes).cast(old.dtype()), name));
    old_shapes.push_back(&old->producer());
  };
  for (const auto& [reshape, sizes] : plan.shapes) set_shape(*reshape, sizes);
  for (const PinnedReshape& reshape : reshapes) {
    Shape sizes = reshape.to;
    sizes[0] = -1;
    set_shape(*reshape.node, sizes);
  }
  edit.check(context);
  for (const PinnedReshape& reshape : reshapes) check_batch_comes_first(reshape, context);
  try {
    const auto at_size = [&](const Dim& trial, const auto& test) {
      Transaction resized(edited);
      for (const Tensor input : batched) set_first_size(resized, input, trial);
      return test();
    };
    if (check) {
      // A small batch shows as much as a large one, unless the model only runs at the size that was asked for.
      std::optional<Error> failure = at_size(old_size + 1, [&] { return check(old_size.size() + 1); });
      if (failure && size.is_static()) failure = check(size.size());
      if (failure) throw Error(*failure);
      // Any larger batch has been reduced over all along, as by a loss.
      if (const Dim symbol("a batch"); old_size == 1) at_size(symbol, [&] { refuse_reductions_over(symbol, graph); });
    }
  } catch (const Error& error) {
    throw error.within(context);
  }
  edit.commit(context);
  remove_unused(edited, old_shapes);
}

}  // namespace

Error mixing_error(const std::string& output, const std::string& where) {
  return {Error::Kind::invalid, text("the output {} would mix the examples of a batch{}; run the model on batches of "
                                     "its own size, or export it again with a dynamic batch",
                                     quote(output), where)};
}

void resize_batch(Graph& graph, const Dim& size, const Tensors& inputs,
                  const std::function<BatchTrial(const Tensors&, int64_t)>& prepare) {
  ir::Graph& edited = *graph.operator->();
  const std::string context = text("cannot set the batch size to {}", size);
  if (size.is_static() && size.size() < 0) fail("{}; a dynamic size is a name, or unknown (None)", context);
  for (const Tensor input : inputs) ir::check_member(edited, input);
  const Tensors batched = inputs.empty() ? batched_inputs(edited) : inputs;
  check_editable(edited);
  const Dim old_size = first_size_of(batched[0]);
  const bool is_fixed = old_size.is_static();
  if (is_fixed && size != old_size) open_calls(edited, holds_reshape);

  BatchTrial check;
  if (is_fixed && old_size != 0 && size != old_size && size != 0) check = prepare(batched, old_size.size());

  const auto apply = [&](const BatchPlan& plan) { carry_out(plan, graph, size, batched, check, context); };
  try {
    apply(is_fixed ? follow_batch(edited, batched) : BatchPlan());
  } catch (const Error&) {
    // Only a trial can tell which reshapes were transposes.
    const BatchPlan moving = check ? follow_batch(edited, batched, true) : BatchPlan();
    if (moving.moves.empty()) throw;
    apply(moving);
  }
}

}  // namespace regraft
