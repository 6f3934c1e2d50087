#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cpu/elementwise/element_loops.h"
#include "ops/chain_rule.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/elementwise/vector_loops.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/elementwise/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

using namespace ops;

/// The operands at one position of a loop, as vectors.
template <class D>
struct At {
  D d;
  const void* const* operands;
  int64_t position;

  HWY_INLINE auto operator[](int k) const { return hn::LoadU(d, static_cast<const float*>(operands[k]) + position); }

  HWY_INLINE auto flags(int k) const {
    const hn::Rebind<int32_t, D> words;
    const auto bytes = hn::LoadU(hn::Rebind<uint8_t, D>(), static_cast<const uint8_t*>(operands[k]) + position);
    return hn::RebindMask(d, hn::Gt(hn::PromoteTo(words, bytes), hn::Zero(words)));
  }

  HWY_INLINE auto all(float value) const { return hn::Set(d, value); }
};

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> values, void* result, int64_t position) {
  hn::StoreU(values, d, static_cast<float*>(result) + position);
}

template <class D>
HWY_INLINE void store(D /*d*/, hn::Mask<D> flags, void* result, int64_t position) {
  const hn::Rebind<int32_t, D> words;
  const hn::Rebind<uint8_t, D> bytes;
  const auto ones = hn::IfThenElseZero(hn::RebindMask(words, flags), hn::Set(words, 1));
  hn::StoreU(hn::DemoteTo(bytes, ones), bytes, static_cast<uint8_t*>(result) + position);
}

template <int Arity, class Function>
void apply(void* result, const void* const* operands, int64_t count) {
  // A copy that no store can alias, so the pointers stay in registers.
  const void* own[Arity];
  for (int k = 0; k < Arity; ++k) own[k] = operands[k];
  const hn::ScalableTag<float> wide;
  const hn::CappedTag<float, 1> single;
  const auto lanes = static_cast<int64_t>(hn::Lanes(wide));
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + lanes <= count; i += lanes) store(wide, Function{}(At<decltype(wide)>{wide, own, i}), result, i);
  for (; i < count; ++i) store(single, Function{}(At<decltype(single)>{single, own, i}), result, i);
}

template <int Arity, class Function>
ElementLoop loop(Function /*function*/) {
  return apply<Arity, Function>;
}

template <class V>
HWY_INLINE V sign_of(V x, V one) {
  return hn::IfThenElse(hn::Gt(hn::Abs(x), hn::Sub(one, one)), hn::CopySignToAbs(one, x), x);
}

template <class V>
HWY_INLINE V unless_zero(V test, V value) {
  return hn::IfThenZeroElse(hn::Eq(test, hn::Zero(hn::DFromV<V>())), value);
}

ElementLoop find_loop(const OpDef* op, bool only_cheap) {
  using Entry = std::pair<const OpDef*, ElementLoop>;
  const Entry cheap[] = {
      {&add_op, loop<2>([](auto x) HWY_ATTR { return hn::Add(x[0], x[1]); })},
      {&subtract_op, loop<2>([](auto x) HWY_ATTR { return hn::Sub(x[0], x[1]); })},
      {&multiply_op, loop<2>([](auto x) HWY_ATTR { return hn::Mul(x[0], x[1]); })},
      {&scale_gradient_op, loop<2>([](auto x) HWY_ATTR { return unless_zero(x[0], hn::Mul(x[0], x[1])); })},
      {&strong_multiply_op,
       loop<2>([](auto x) HWY_ATTR { return unless_zero(x[0], unless_zero(x[1], hn::Mul(x[0], x[1]))); })},
      {&maximum_op, loop<2>([](auto x) HWY_ATTR { return larger(x[0], x[1]); })},
      {&minimum_op, loop<2>([](auto x) HWY_ATTR { return smaller(x[0], x[1]); })},
      {&clip_op, loop<3>([](auto x) HWY_ATTR { return smaller(larger(x[0], x[1]), x[2]); })},
      {&negative_op, loop<1>([](auto x) HWY_ATTR { return hn::Neg(x[0]); })},
      {&abs_op, loop<1>([](auto x) HWY_ATTR { return hn::Abs(x[0]); })},
      {&relu_op, loop<1>([](auto x) HWY_ATTR { return hn::IfThenZeroElse(hn::Lt(x[0], x.all(0)), x[0]); })},
      {&equal_op, loop<2>([](auto x) HWY_ATTR { return hn::Eq(x[0], x[1]); })},
      {&less_op, loop<2>([](auto x) HWY_ATTR { return hn::Lt(x[0], x[1]); })},
      {&less_equal_op, loop<2>([](auto x) HWY_ATTR { return hn::Le(x[0], x[1]); })},
      {&where_op, loop<3>([](auto x) HWY_ATTR { return hn::IfThenElse(x.flags(0), x[1], x[2]); })},
      {&select_less_op, loop<4>([](auto x) HWY_ATTR { return hn::IfThenElse(hn::Lt(x[0], x[1]), x[2], x[3]); })},
      {&select_less_equal_op, loop<4>([](auto x) HWY_ATTR { return hn::IfThenElse(hn::Le(x[0], x[1]), x[2], x[3]); })},
  };
  const Entry costly[] = {
      {&divide_op, loop<2>([](auto x) HWY_ATTR { return hn::Div(x[0], x[1]); })},
      {&divide_gradient_op, loop<2>([](auto x) HWY_ATTR { return unless_zero(x[0], hn::Div(x[0], x[1])); })},
      {&sign_op, loop<1>([](auto x) HWY_ATTR { return sign_of(x[0], x.all(1)); })},
      {&sqrt_op, loop<1>([](auto x) HWY_ATTR { return hn::Sqrt(x[0]); })},
      {&exp_op, loop<1>([](auto x) HWY_ATTR { return exponential(x.d, x[0]); })},
      {&log_op, loop<1>([](auto x) HWY_ATTR { return logarithm(x.d, x[0]); })},
      {&log1p_op, loop<1>([](auto x) HWY_ATTR { return logarithm_of_1_plus(x.d, x[0]); })},
      {&sigmoid_op, loop<1>([](auto x) HWY_ATTR { return logistic(x.d, x[0]); })},
      {&tanh_op, loop<1>([](auto x) HWY_ATTR { return hyperbolic_tangent(x.d, x[0]); })},
      {&erf_op, loop<1>([](auto x) HWY_ATTR { return error_function(x.d, x[0]); })},
      {&erfc_op, loop<1>([](auto x) HWY_ATTR { return complementary_error_function(x.d, x[0]); })},
      {&cast_op, loop<1>([](auto x) HWY_ATTR { return hn::IfThenElseZero(x.flags(0), x.all(1)); })},
  };
  if (const Entry* found = std::ranges::find(cheap, op, &Entry::first); found != std::end(cheap)) return found->second;
  const Entry* found = std::ranges::find(costly, op, &Entry::first);
  return only_cheap || found == std::end(costly) ? nullptr : found->second;
}

template <bool Sums>
void reduce_rows(float* result, const float* operand, int64_t rows, int64_t columns) {
  const hn::ScalableTag<float> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const auto merge = [](auto a, auto b) HWY_ATTR { return Sums ? hn::Add(a, b) : hn::Max(a, b); };
  for (int64_t row = 0; row < rows; ++row, operand += columns) {
    auto even = hn::Set(d, Sums ? 0 : -kInfinity);
    auto odd = even;
    auto unordered = hn::IsNaN(even);
    const auto load = [&](int64_t column) HWY_ATTR {
      const auto values = hn::LoadU(d, operand + column);
      if (!Sums) unordered = hn::Or(unordered, hn::IsNaN(values));
      return values;
    };
    int64_t column = 0;
    for (; column + 2 * lanes <= columns; column += 2 * lanes) {
      even = merge(even, load(column));
      odd = merge(odd, load(column + lanes));
    }
    if (column + lanes <= columns) even = merge(even, load(std::exchange(column, column + lanes)));
    float total = hn::GetLane(Sums ? hn::SumOfLanes(d, merge(even, odd)) : hn::MaxOfLanes(d, merge(even, odd)));
    if (!hn::AllFalse(d, unordered)) total = kNaN;
    for (; column < columns; ++column) {
      const float value = operand[column];
      total = Sums ? total + value : value > total || std::isnan(value) ? value : total;
    }
    result[row] = total;
  }
}

RowLoop find_row_loop(const OpDef* op) {
  return op == &sum_op ? reduce_rows<true> : op == &max_op ? reduce_rows<false> : nullptr;
}

}  // namespace
}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {
namespace {

HWY_EXPORT(find_loop);
HWY_EXPORT(find_row_loop);

Types infer_selection(const InferArgs& op) { return {ops::broadcast_type(op, DType::float32)}; }

}  // namespace

constinit const OpDef select_less_op{.name = "select_less", .kind = OpKind::elementwise, .infer = infer_selection};
constinit const OpDef select_less_equal_op{
    .name = "select_less_equal", .kind = OpKind::elementwise, .infer = infer_selection};

ElementLoop vector_loop(const OpDef& op) { return HWY_DYNAMIC_DISPATCH(find_loop)(&op, false); }
bool is_cheap(const OpDef& op) { return HWY_DYNAMIC_DISPATCH(find_loop)(&op, true) != nullptr; }
RowLoop row_loop(const OpDef& op) { return HWY_DYNAMIC_DISPATCH(find_row_loop)(&op); }

}  // namespace regraft::cpu
#endif
