#include "ops/builder.h"

#include <algorithm>
#include <numeric>

#include "array/atoms.h"

namespace regraft::ops {
namespace {

int category(DType dtype) { return is_complex(dtype) ? 3 : is_float(dtype) ? 2 : static_cast<int>(is_integer(dtype)); }

Array convert_literal(const Array& literal, DType dtype) {
  Array converted = literal.cast(dtype);
  if (is_integer(literal.dtype()) && is_integer(dtype) && converted.to_doubles() != literal.to_doubles()) {
    fail(Error::Kind::dtype, "an integer operand does not fit in {}; cast the tensor to a wider dtype first", dtype);
  }
  return converted;
}

struct Deferred {
  std::shared_ptr<const std::function<Tensor(ir::Graph&, const Tensors&)>> build;
  bool operator==(const Deferred&) const = default;
  static Attributes describe() { return {}; }
};

constinit const OpDef deferred_op{
    .name = "deferred",
    .kind = OpKind::structural,
    .expand = [](const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) -> Tensors {
      return {(*node.params.as<Deferred>().build)(lowerer.graph(), inputs)};
    },
};

}  // namespace

DType promote(DType a, DType b) {
  if (a == b || b == DType::boolean) return a;
  if (a == DType::boolean) return b;
  if (is_complex(a) || is_complex(b)) return complex_dtype(promote(real_dtype(a), real_dtype(b)));
  if (category(a) != category(b)) return category(a) > category(b) ? a : b;
  if (size_of(a) < size_of(b)) std::swap(a, b);
  if (is_float(a)) return size_of(a) == size_of(b) ? DType::float32 : a;
  if (is_unsigned(a) == is_unsigned(b) || (is_unsigned(b) && size_of(a) > size_of(b))) return a;
  if (size_of(a) == 1) return DType::int16;
  return size_of(a) == 2 ? DType::int32 : DType::int64;
}

ir::Graph& graph_of(const std::vector<Operand>& operands) {
  for (const Operand& operand : operands) {
    if (!operand.literal()) return graph_of(operand.tensor());
  }
  fail("at least one operand must be a tensor; Graph.constant makes one from an array");
}

Tensors unify(ir::Graph& graph, const std::vector<Operand>& operands, bool floating) {
  DType dtype = DType::boolean;
  int literal_category = floating ? 2 : 0;
  for (const Operand& operand : operands) {
    if (operand.literal()) {
      literal_category = std::max(literal_category, category(operand.literal().dtype()));
    } else {
      check_operand(operand.tensor());
      dtype = promote(dtype, operand.tensor().dtype());
    }
  }
  if (literal_category == 3) dtype = complex_dtype(dtype);
  if (literal_category > category(dtype)) dtype = literal_category == 2 ? DType::float32 : DType::int64;
  Tensors tensors;
  for (const Operand& operand : operands) tensors.push_back(to_tensor(graph, operand, dtype));
  return tensors;
}

Tensors unify(const std::vector<Operand>& operands, bool floating) {
  return unify(graph_of(operands), operands, floating);
}

Tensor to_tensor(ir::Graph& graph, const Operand& operand, DType dtype) {
  const DType given = operand.literal() ? operand.literal().dtype() : operand.tensor().dtype();
  if (is_complex(given) && !is_complex(dtype) && dtype != DType::boolean)
    fail(Error::Kind::dtype, "expected {}, got {}; take its real part or its absolute value", dtype, given);
  if (operand.literal()) return constant(graph, convert_literal(operand.literal(), dtype));
  return given == dtype ? operand.tensor() : cast(operand.tensor(), dtype);
}

Tensor to_indices(ir::Graph& graph, const Operand& operand) {
  const DType dtype = operand.literal() ? operand.literal().dtype() : operand.tensor().dtype();
  const bool empty_literal = operand.literal() && operand.literal().size() == 0;
  if (is_float(dtype) && !empty_literal) fail(Error::Kind::dtype, "indices and sizes must be integers, got {}", dtype);
  return to_tensor(graph, operand, DType::int64);
}

Tensor to_vector(ir::Graph& graph, const Sizes& sizes) {
  const auto is_number = [](const Operand& part) { return is_integer(part.literal().dtype()); };
  if (std::ranges::all_of(sizes.parts(), is_number)) {
    Shape numbers;
    for (const Operand& part : sizes.parts()) std::ranges::copy(part.literal().to_integers(), back_inserter(numbers));
    return constant(graph, Array(numbers));
  }
  std::vector<Operand> vectors;
  for (const Operand& part : sizes.parts()) {
    const Tensor tensor = to_indices(graph, part);
    if (tensor.rank() > 1) fail("sizes must be scalars or vectors, got {}", tensor);
    vectors.emplace_back(tensor.rank() == 0 ? expand_dims(tensor, {0}) : tensor);
  }
  return vectors.size() == 1 ? vectors[0].tensor() : concatenate(vectors);
}

Tensor to_float(Tensor x) { return is_inexact(x.dtype()) ? x : cast(x, DType::float32); }

Array constant_value(Tensor operand, std::string_view what) {
  if (!operand->known()) fail(Error::Kind::needs_constant, "{} must be known before the run", what);
  return operand->known();
}

std::vector<int64_t> constant_integers(Tensor operand, std::string_view what) {
  // An empty list is known, wherever it comes from.
  if (operand.has_rank() && operand->type().element_count() == 0) return {};
  return constant_value(operand, what).to_integers();
}

Axes normalize_axes(const Axes& axes, int rank) {
  Axes result;
  for (const int64_t axis : axes) result.push_back(wrap_axis(axis, rank));
  std::ranges::sort(result);
  if (std::ranges::adjacent_find(result) != result.end()) fail("the axes {} name an axis twice", axes);
  return result;
}

Axes axis_range(int64_t first, int64_t end) {
  Axes axes(std::max<int64_t>(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Tensor defer(ir::Graph& graph, std::string name, const Tensors& inputs, Type type,
             std::function<Tensor(ir::Graph&, const Tensors&)> build) {
  Deferred params{std::make_shared<const decltype(build)>(std::move(build))};
  return emit_typed(graph, {.op = std::move(name), .def = &deferred_op, .params = std::move(params)}, inputs,
                    {facts_for(std::move(type))})
      .output();
}

Tensor when_ranked(const char* name, const Tensors& inputs, DType dtype, std::function<Tensor(const Tensors&)> build) {
  std::ranges::for_each(inputs, check_operand);
  ir::Graph& graph = graph_of(inputs.front());
  if (graph.stage() == ir::Graph::Stage::lowered || std::ranges::all_of(inputs, &Tensor::has_rank))
    return build(inputs);
  return defer(graph, name, inputs, {dtype},
               [build = std::move(build)](ir::Graph&, const Tensors& ranked) { return build(ranked); });
}

void expect_float(const Type& type) {
  if (!is_float(type.dtype) || type.is_list())
    fail(Error::Kind::dtype, "expected a floating-point tensor, got {}", type);
}

void expect_same_dtype(const Type& a, const Type& b) {
  if (a.dtype != b.dtype) fail(Error::Kind::dtype, "expected operands of one dtype, got {} and {}", a, b);
}

Dim merge_dims(const Dim& a, const Dim& b, std::string_view what) {
  if (!compatible(a, b)) fail("{} must agree, but are {} and {}", what, a, b);
  return b.is_static() || a.is_unknown() ? b : a;
}

Dims broadcast_dims(const Dims& a, const Dims& b) {
  const Dims& shorter = a.size() < b.size() ? a : b;
  Dims result = a.size() < b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    Dim& size = result[result.size() - shorter.size() + i];
    const Dim& other = shorter[i];
    if (other == 1 || other == size) continue;
    if (size != 1 && !compatible(size, other)) fail("the shapes {} and {} do not broadcast", a, b);
    if (size == 1 || other.is_static()) {
      size = other;
    } else if (!size.is_static()) {
      // Either symbol may turn out to be 1.
      size = Atoms::apply("broadcast", size, other);
    }
  }
  return result;
}

Dims shape_operand(const InferArgs& op, int input) {
  Dims dims = op.sizes(input);
  for (const Dim& size : dims) {
    if (size.is_static() && size.size() < 0) fail("the shape {} has a negative size", dims);
  }
  return dims;
}

Types same_float_type(const InferArgs& op) {
  expect_float(op.input(0));
  return {op.input(0)};
}

}  // namespace regraft::ops
