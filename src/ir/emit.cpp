#include "ir/emit.h"

#include <algorithm>
#include <utility>

#include "array/atoms.h"
#include "base/interrupt.h"
#include "ir/lookup.h"
#include "regraft/message.h"

namespace regraft {

constinit const OpDef constant_op{.name = "constant", .kind = OpKind::structural};
constinit const OpDef variable_op{.name = "variable", .kind = OpKind::structural};

namespace {

/// Larger results are left to the program's set-up, which computes them once and on all cores.
constexpr int64_t kLargestFoldedResult = 1024;

ir::Graph& region_at_cursor(ir::Graph& graph) {
  ir::Graph& root = graph.root();
  return root.cursor.region ? *root.cursor.region : root;
}

/// While nothing is being built, an op goes to the innermost of the bodies that are open for editing and that hold an
/// operand.
ir::Graph& region_for(ir::Graph& graph, const Tensors& inputs) {
  if (graph.root().cursor.region) return *graph.root().cursor.region;
  ir::Graph* innermost = &graph.root();
  for (const Tensor input : inputs) {
    const ir::RegionBuilder* around = input->graph().builder;
    if (!around || &graph_of(input) != &graph.root()) continue;
    while (around && around != innermost->builder) around = around->enclosing();
    if (around == innermost->builder) innermost = &input->graph();
  }
  return *innermost;
}

/// The tensor as `region` sees it.
Tensor visible_in(ir::Graph& region, Tensor tensor) {
  if (tensor->producer().removed()) ir::check_member(region, tensor);
  if (&tensor->graph() == &region) return tensor;
  if (region.builder) return region.builder->capture(tensor);
  if (&graph_of(tensor) == &region.root()) {
    fail("{} belongs to the body of a loop or a branch; return it from there to use it outside", tensor);
  }
  fail("{} belongs to another graph; graft that graph into this one, and use the tensor that the graft gives", tensor);
}

bool is_small(const Type& type) {
  return type.is_static() && element_count(type.static_shape()) <= kLargestFoldedResult;
}

Array array_of(const Dims& elements, const Type& type) {
  Shape values;
  for (const Dim& element : elements) values.push_back(element.size());
  return Array(values, type.static_shape()).cast(type.dtype);
}

std::vector<const Facts*> facts_of(const Tensors& inputs) {
  std::vector<const Facts*> operands;
  operands.reserve(inputs.size());
  for (const Tensor input : inputs) operands.push_back(&input->facts());
  return operands;
}

std::vector<Facts> infer(const ir::Graph& graph, const OpDef& op, const Tensors& inputs, const Params& params) {
  const std::vector<const Facts*> operands = facts_of(inputs);
  const InferArgs args(operands, params);
  Types types = op.infer(args);
  const bool known = std::ranges::all_of(operands, [](const Facts* facts) { return static_cast<bool>(facts->known); });

  std::vector<Facts> results;
  // Only evaluation reads them again.
  for (Type& type : types) results.push_back(facts_for(known ? type : std::move(type)));
  if (known && op.kind == OpKind::view) {
    results[0].known = operands[0]->known.reshaped(types[0].static_shape());
  } else if (op.kind == OpKind::structural && !op.elements) {
    return results;
  } else if (known && op.kind != OpKind::structural && std::ranges::all_of(types, is_small)) {
    const std::vector<Array> values = graph.evaluator()->evaluate(op, params, operands, types);
    for (size_t i = 0; i < values.size(); ++i) results[i].known = values[i];
  }
  if (op.elements && !results[0].known && results[0].symbolic_elements()) {
    std::optional<Dims> elements = op.elements(args);
    if (elements && std::ranges::all_of(*elements, &Dim::is_static)) {
      results[0].known = array_of(*elements, results[0].type);
    } else {
      results[0].elements = std::move(elements);
    }
  }
  return results;
}

}  // namespace

ir::Graph& graph_of(Tensor tensor) { return tensor->graph().root(); }

void check_operand(Tensor tensor) {
  if (tensor->type().dtype != DType::unknown) return;
  const std::string context = text("the type of {} is unknown", quote(tensor->name()));
  if (tensor->failure) throw tensor->failure->within(context);
  fail("{}", context);
}

Facts facts_for(Type type) {
  const auto name = [](Dim& size) {
    if (size.is_unknown()) size = Atoms::fresh();
  };
  // The elements of a list may differ from each other, so a symbol cannot stand for their sizes.
  if (type.is_list()) {
    name(*type.length);
  } else if (type.shape) {
    std::ranges::for_each(*type.shape, name);
  }
  return {std::move(type)};
}

ir::Node& emit_typed(ir::Graph& graph, ir::Operation operation, const Tensors& inputs, std::vector<Facts> outputs) {
  ir::Graph& region = graph.stage() == ir::Graph::Stage::source ? region_for(graph, inputs) : region_at_cursor(graph);
  // A lowered graph is private, and so can be given up at any point.
  if (region.stage() == ir::Graph::Stage::lowered) check_interrupt();
  // Empty unless one has to be captured.
  Tensors operands;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor visible = visible_in(region, inputs[i]);
    if (visible == inputs[i]) continue;
    if (operands.empty()) operands = inputs;
    operands[i] = visible;
  }
  if (operation.op.empty()) operation.op = operation.def->name;

  ir::Node& node = region.add(std::move(operation), operands.empty() ? inputs : operands, 0);
  for (Facts& facts : outputs) {
    const Type declared{facts.type.dtype};
    node.add_output(std::move(facts))->declared = declared;
  }
  const ir::Graph::Cursor& cursor = graph.root().cursor;
  node.origin = cursor.origin;
  node.position = cursor.position.value_or(node.position);
  if (region.stage() == ir::Graph::Stage::source) region.name_after(node, node.op);
  return node;
}

Tensors emit_many(ir::Graph& graph, const OpDef& op, const Tensors& inputs, Params params) {
  std::ranges::for_each(inputs, check_operand);
  for (const Tensor input : inputs) {
    if (op.kind != OpKind::structural && (input->type().is_list() || input.dtype() == DType::string)) {
      unsupported("{} is not implemented for a {}", op.name, input->type());
    }
  }
  if (op.kind != OpKind::structural && std::ranges::any_of(inputs, is_complex, &Tensor::dtype)) {
    if (const Tensor expanded = graph.evaluator()->expand_complex(op, inputs, params)) return {expanded};
  }
  const bool lowered = graph.stage() == ir::Graph::Stage::lowered;
  // Only primitives can be evaluated.
  if (lowered && op.decompose && std::ranges::all_of(inputs, [](Tensor x) { return static_cast<bool>(x->known()); })) {
    // A decomposition relies on the checks in the type rule.
    op.infer(InferArgs(facts_of(inputs), params));
    Tensors parts = op.decompose(OpArgs(inputs, params));
    if (!op.vjp) return parts;
    // A constant can be differentiated against too, and the op's own derivative may differ from that of its parts.
    std::vector<Facts> facts;
    for (const Tensor part : parts) facts.push_back(part->facts());
    return emit_typed(graph, {.def = &op, .params = std::move(params)}, inputs, std::move(facts)).outputs();
  }
  std::vector<Facts> results;
  try {
    results = infer(graph, op, inputs, params);
  } catch (const Error& error) {
    // In a lowered graph, the driver names the user's own node.
    if (lowered) throw;
    throw error.within(std::string(op.name));
  }
  // No gradient passes through an integer, so nothing is lost by dropping its history.
  if (lowered && results.size() == 1 && results[0].known && !is_inexact(results[0].type.dtype)) {
    return {constant(graph, results[0].known)};
  }
  return emit_typed(graph, {.def = &op, .params = std::move(params)}, inputs, std::move(results)).outputs();
}

Tensor emit(const OpDef& op, const Tensors& inputs, Params params) {
  return emit_many(graph_of(inputs.front()), op, inputs, std::move(params)).front();
}

Tensor emit_stored(ir::Graph& graph, std::shared_ptr<Cell> cell, ir::Role role) {
  Array value = cell->read();
  const bool fixed = role == ir::Role::constant;
  ir::Operation leaf{.def = fixed ? &constant_op : &variable_op, .role = role, .cell = std::move(cell)};
  std::vector<Facts> facts;
  facts.push_back({Type::of(value), fixed ? std::move(value) : Array()});
  return emit_typed(graph, std::move(leaf), {}, std::move(facts)).output();
}

Tensor constant(ir::Graph& graph, Array value) {
  if (value.is_view()) value = value.clone();
  return emit_stored(graph, std::make_shared<Cell>(std::move(value)), ir::Role::constant);
}

void keep_for_effect(ir::Node& node) { node.graph().exit().add_control_input(node); }

CursorScope::CursorScope(ir::Graph& graph, ir::Graph::Cursor cursor)
    : root_(graph.root()), saved_(std::exchange(root_.cursor, std::move(cursor))) {}

CursorScope::CursorScope(const ir::Node& node)
    : CursorScope(node.graph(), {&node.graph(), node.origin, node.position}) {}

CursorScope::~CursorScope() { root_.cursor = std::move(saved_); }

namespace ir {

RegionBuilder::RegionBuilder(Graph& graph)
    : outer_(region_at_cursor(graph)),
      region_(std::make_shared<Graph>(graph.evaluator(), graph.stage())),
      scope_(graph, {region_.get(), graph.root().cursor.origin}) {
  region_->root_ = &graph.root();
  region_->builder = this;
  if (graph.stage() == Graph::Stage::source) graph.root().exposed_regions_.push_back(region_);
}

RegionBuilder::~RegionBuilder() { region_->builder = nullptr; }

Tensor RegionBuilder::capture(Tensor outer) {
  outer = visible_in(outer_, outer);
  const auto [entry, added] = parameter_for_.emplace(outer, Tensor());
  if (added) {
    entry->second = region_->add_parameter(outer->facts());
    captured_.push_back(outer);
  }
  return entry->second;
}

void RegionBuilder::add_result(Tensor value) { region_->exit().add_input(visible_in(*region_, value)); }

}  // namespace ir
}  // namespace regraft
