#include "formats/raise.h"

#include <algorithm>

#include "array/narrow_dtypes.h"
#include "ir/order.h"
#include "ops/all.h"
#include "ops/cases.h"
#include "passes/simplify.h"

namespace regraft::raising {

using namespace ops;

namespace {

/// Two nodes that differ only in this are not the same.
struct OutputCount {
  size_t count;
  bool operator==(const OutputCount&) const = default;
  static Attributes describe() { return {}; }
};

/// The first operand that the op computes on, as a condition is not.
int first_operand(const ir::Node& node) { return node.is(where_op) ? 1 : 0; }

/// One that holds every value of `dtype`, or its bits if there is none.
DType wider(DType dtype) {
  if (is_float(dtype) || (is_storage(dtype) && !is_storage_integer(dtype))) return DType::float32;
  return size_of(dtype) < 4 ? DType::int32 : DType::int64;
}

/// Nothing is inferred for a standard op, and later raisings rely on knowing which sizes agree.
Tensors with_facts_of(const ir::Node& node, const std::function<Tensors()>& raise) {
  const size_t first_new = node.graph().id_limit();
  Tensors outputs = raise();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool is_new = static_cast<size_t>(outputs[i]->producer().id()) >= first_new;
    if (is_new && !outputs[i]->known()) outputs[i]->set_facts(node.output(i)->facts());
  }
  return outputs;
}

void capture_run_key(ir::Graph& graph, const std::function<Tensor()>& key_here) {
  for (ir::Node* node : ir::live_nodes(graph)) {
    if (node->is(ops::run_key_op)) ir::replace_uses(node->output(), key_here());
    Tensor outer;
    const auto capture = [&] {
      outer = key_here();
      node->add_input(outer);
      ++node->captures;
      for (const ir::Region& region : node->regions) region.graph->add_parameter(outer->facts());
    };
    for (const ir::Region& region : node->regions) {
      capture_run_key(*region.graph, [&] {
        if (!outer) capture();
        return region.graph->parameters().back();
      });
    }
  }
}

}  // namespace

constinit const OpDef standard_op{.name = "standard", .kind = OpKind::structural};

Tensors standard_node(ir::Graph& graph, std::string_view op, const Tensors& inputs, Attributes attrs,
                      const Types& types) {
  std::vector<Facts> facts;
  for (const Type& type : types) facts.push_back(facts_for(type));
  ir::Operation operation{
      .op = std::string(op), .def = &standard_op, .params = OutputCount{types.size()}, .attrs = std::move(attrs)};
  return emit_typed(graph, std::move(operation), inputs, std::move(facts)).outputs();
}

const ir::Node* raised_as(Tensor tensor, std::string_view op) {
  const ir::Node* producer = tensor->produced_by(standard_op);
  return producer && producer->op == op ? producer : nullptr;
}

void Target::need(int lowest, const std::function<std::string()>& why) {
  if (lowest <= opset) return;
  if (needed_opset == 0) obstacle = why();
  needed_opset = needed_opset == 0 ? lowest : std::min(needed_opset, lowest);
}

void CoreNode::need(int opset, std::string_view what) const {
  target_.need(opset, [&] { return text("{}: opset {} cannot express {}", node_.describe(), target_.opset, what); });
}

Tensors RaiseFunction::operator()(const CoreNode& node) const {
  if (many_) return many_(node);
  const Tensor result = one_ ? one_(node) : node.as(op_, node.inputs());
  return result ? Tensors{result} : Tensors{};
}

Raiser::Raiser(Target& target, std::initializer_list<Raisings> families) : target_(target) {
  for (const Raisings family : families) {
    for (const Raising& row : family) rows_[row.op].push_back(&row);
  }
}

Tensors Raiser::operator()(const ir::Node& node) const {
  return with_facts_of(node, [&] {
    if (!covers(node)) return decompose(node);
    const Raising& row = *rows_.at(node.def).front();
    const CoreNode n(node, target_);
    if (n.count() > 0 && !dtypes_of(row).contains(n.input(first_operand(node)).dtype()))
      return in_wider_dtype(n, dtypes_of(row));
    const Tensors raised = row.raise(n);
    return raised.empty() ? decompose(node) : raised;
  });
}

Tensors Raiser::fuse(const ir::Node& node) const {
  if (!covers(node) || !has_ranks(node)) return {};
  for (const Raising* row : rows_.at(node.def)) {
    if (!dtypes_of(*row).contains(node.output().dtype())) continue;
    Tensors fused = with_facts_of(node, [&] { return row->raise({node, target_}); });
    if (!fused.empty()) return fused;
  }
  return {};
}

Tensors Raiser::in_wider_dtype(const CoreNode& n, Dtypes dtypes) const {
  const OpDef& op = *n.node().def;
  const DType dtype = n.input(first_operand(n.node())).dtype();
  const DType wide = wider(dtype);
  const bool is_lossy = dtype == DType::uint64 ? !dtypes.ignores_sign() : size_of(dtype) >= size_of(wide);
  if (!dtypes.contains(wide) || is_lossy || n.input(0)->type().is_list())
    unsupported("{} of {} cannot be written for {}; cast to another dtype first", op.name, dtype, target_.runtime);
  Tensors inputs = n.inputs();
  for (int i = first_operand(n.node()); i < n.count(); ++i) {
    if (inputs[i].dtype() == dtype) inputs[i] = cast(inputs[i], wide);
  }
  Tensors outputs = emit_many(n.graph(), op, inputs, n.node().params);
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = to_tensor(n.graph(), outputs[i], n.type(i).dtype);
  return outputs;
}

void share_run_key(ir::Graph& graph, Tensor key) {
  capture_run_key(graph, [&] { return key; });
}

// The hash of the CPU's kernel, so that a model which makes its own keys gives the same numbers.
Tensor raise_mix(const CoreNode& n) {
  const auto scramble = [](Tensor x) {
    x = (x ^ right_shift(x, 30)) * uint64_t{0xbf58476d1ce4e5b9};
    x = (x ^ right_shift(x, 27)) * uint64_t{0x94d049bb133111eb};
    return x ^ right_shift(x, 31);
  };
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  const Tensor key = cast(n.input(0), DType::uint64);
  return cast(scramble(scramble(key + kGolden) + cast(n.input(1), DType::uint64) * kGolden), DType::int64);
}

Tensor raise_ravel_index(const CoreNode& n) {
  const Tensor sizes = n.input(1);
  const int64_t count = sizes->type().dim(0).size();
  if (count == 0) return zeros(dims_between(n.input(0), 0, n.type().rank()), sizes);
  const Tensor coordinates = from_start(n.input(0), sizes);
  Tensor offsets = take(coordinates, 0, -1);
  for (int64_t k = 1; k < count; ++k) offsets = offsets * take(sizes, k) + take(coordinates, k, -1);
  return offsets;
}

Tensor take_by_offsets(const CoreNode& n) {
  return take(reshape(n.input(0), {-1}), offsets_along(n.input(0), n.input(1), n.params<OnAxis>().axis));
}

Tensor offsets_along(Tensor x, Tensor indices, int axis) {
  Tensor offsets;
  for (int k = 0; k < x.rank(); ++k) {
    const Tensor position = k == axis ? from_start(indices, dim_of(x, k)) : iota_along(indices, k);
    offsets = offsets ? offsets * dim_of(x, k) + position : position;
  }
  return offsets;
}

Tensor vector_of(ir::Graph& graph, const Shape& numbers) { return constant(graph, Array(numbers)); }

std::optional<Shape> known_integers(Tensor x) {
  return x->known() ? std::optional(x->known().to_integers()) : std::nullopt;
}

bool is_nonnegative(Tensor x) {
  if (x->known()) return std::ranges::all_of(x->known().to_integers(), [](int64_t value) { return value >= 0; });
  const std::optional<Dims> elements = x->facts().symbolic_elements();
  return elements && std::ranges::all_of(*elements, &Dim::is_nonnegative);
}

Tensor from_start(Tensor positions, Tensor size) {
  return is_nonnegative(positions) ? positions : where(positions < 0, positions + size, positions);
}

Tensor zeros(const Sizes& shape, Tensor like) { return full(graph_of(like), shape, 0, like.dtype()); }

Tensor on_axis(Tensor x, int64_t axis, const Operand& value) {
  std::vector<Operand> entries(x.rank(), 0);
  entries[axis] = value;
  return to_vector(graph_of(x), Sizes(entries));
}

Tensor shape_with(Tensor x, int64_t axis, const Operand& sizes) {
  return to_vector(graph_of(x), {dims_between(x, 0, axis), sizes, dims_between(x, axis + 1, x.rank())});
}

}  // namespace regraft::raising
