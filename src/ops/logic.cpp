// Comparisons, bit operations, selection and casts.
#include <limits>

#include "ops/elementwise.h"

namespace regraft::ops {
namespace {

/// 1 or 0 if `a < b` is certain either way.
Dim is_less(const Dim& a, const Dim& b) {
  if ((b - a - 1).is_nonnegative()) return 1;
  return (a - b).is_nonnegative() ? Dim(0) : Dim::unknown();
}

Dim is_equal(const Dims& x) {
  if (x[0] == x[1]) return 1;
  return is_less(x[0], x[1]) == 1 || is_less(x[1], x[0]) == 1 ? Dim(0) : Dim::unknown();
}

Dim is_below(const Dims& x) { return is_less(x[0], x[1]); }
Dim is_at_most(const Dims& x) { return is_less(x[0], x[1] + 1); }
Dim selected(const Dims& x) { return x[0].is_static() ? x[x[0] == 0 ? 2 : 1] : Dim::unknown(); }

template <Dim (*Compare)(const Dims&)>
constexpr OpDef comparison(std::string_view name) {
  return {
      .name = name,
      .kind = OpKind::elementwise,
      .infer = [](const InferArgs& op) -> Types {
        expect_same_dtype(op.input(0), op.input(1));
        return {broadcast_type(op, DType::boolean)};
      },
      .elements = [](const InferArgs& op) { return map_elements(op, Compare); },
  };
}

constexpr OpDef bitwise(std::string_view name) {
  return {
      .name = name,
      .kind = OpKind::elementwise,
      .infer = [](const InferArgs& op) -> Types {
        if (is_float(op.input(0).dtype)) fail(Error::Kind::dtype, "expected integers or booleans, got {}", op.input(0));
        expect_same_dtype(op.input(0), op.input(op.count() - 1));
        return {broadcast_type(op, op.input(0).dtype)};
      },
  };
}

Dim fitting_int32(const Dims& x) {
  const bool overflows = x[0].is_static() && x[0].size() != static_cast<int32_t>(x[0].size());
  return overflows ? Dim::unknown() : x[0];
}

constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace

constinit const OpDef equal_op = comparison<is_equal>("equal");
constinit const OpDef less_op = comparison<is_below>("less");
constinit const OpDef less_equal_op = comparison<is_at_most>("less_equal");

constinit const OpDef and_op = bitwise("bitwise_and");
constinit const OpDef or_op = bitwise("bitwise_or");
constinit const OpDef xor_op = bitwise("bitwise_xor");
constinit const OpDef invert_op = bitwise("invert");
constinit const OpDef left_shift_op = bitwise("left_shift");
constinit const OpDef right_shift_op = bitwise("right_shift");

constinit const OpDef where_op{
    .name = "where",
    .kind = OpKind::elementwise,
    .infer = [](const InferArgs& op) -> Types {
      expect_same_dtype(op.input(1), op.input(2));
      return {broadcast_type(op, op.input(1).dtype)};
    },
    .vjp = [](const VjpArgs& op) -> Tensors {
      return {{}, where(op.input(0), op.grad(), 0), where(op.input(0), 0, op.grad())};
    },
    .elements = [](const InferArgs& op) { return map_elements(op, selected); },
};

constinit const OpDef cast_op{
    .name = "cast",
    .kind = OpKind::elementwise,
    .infer = [](const InferArgs& op) -> Types {
      const DType to = op.params<Cast>().to;
      if (size_of(to) == 0) unsupported("casting to {} is not supported", to);
      return {{to, op.input(0).shape}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors { return {cast(op.grad(), op.input(0).dtype())}; },
    .elements = [](const InferArgs& op) -> std::optional<Dims> {
      const DType to = op.params<Cast>().to;
      if (to == DType::int32) return map_elements(op, fitting_int32);
      if (to == DType::int64 || to == op.input(0).dtype) return op.facts(0).symbolic_elements();
      return std::nullopt;
    },
};

Tensor equal(const Operand& a, const Operand& b) { return emit(equal_op, unify({a, b})); }
Tensor not_equal(const Operand& a, const Operand& b) { return ~equal(a, b); }
Tensor less(const Operand& a, const Operand& b) { return emit(less_op, unify({a, b})); }
Tensor less_equal(const Operand& a, const Operand& b) { return emit(less_equal_op, unify({a, b})); }
Tensor greater(const Operand& a, const Operand& b) { return emit(less_op, unify({b, a})); }
Tensor greater_equal(const Operand& a, const Operand& b) { return emit(less_equal_op, unify({b, a})); }

Tensor isnan(Tensor x) { return not_equal(x, x); }

Tensor isinf(Tensor x) {
  return is_complex(x.dtype()) ? isinf(real(x)) | isinf(imag(x)) : equal(abs(to_float(x)), kInfinity);
}

Tensor isfinite(Tensor x) {
  return is_complex(x.dtype()) ? isfinite(real(x)) & isfinite(imag(x)) : abs(to_float(x)) < kInfinity;
}

Tensor bitwise_and(const Operand& a, const Operand& b) { return emit(and_op, unify({a, b})); }
Tensor bitwise_or(const Operand& a, const Operand& b) { return emit(or_op, unify({a, b})); }
Tensor bitwise_xor(const Operand& a, const Operand& b) { return emit(xor_op, unify({a, b})); }
Tensor invert(Tensor x) { return emit(invert_op, {x}); }
Tensor left_shift(const Operand& a, const Operand& b) { return emit(left_shift_op, unify({a, b})); }
Tensor right_shift(const Operand& a, const Operand& b) { return emit(right_shift_op, unify({a, b})); }

Tensor where(const Operand& condition, const Operand& if_true, const Operand& if_false) {
  ir::Graph& graph = graph_of({condition, if_true, if_false});
  const Tensor mask = to_tensor(graph, condition, DType::boolean);
  const Tensors values = unify(graph, {if_true, if_false});
  return emit(where_op, {mask, values[0], values[1]});
}

Tensor cast(Tensor x, DType dtype) {
  if (is_complex(dtype) && !is_complex(x.dtype())) return complex(cast(x, real_dtype(dtype)), 0);
  return emit(cast_op, {x}, Cast{dtype});
}

}  // namespace regraft::ops
