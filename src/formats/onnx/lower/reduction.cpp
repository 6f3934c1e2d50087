// Reductions, running totals and rankings.
#include <limits>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"
#include "nn/axes.h"
#include "nn/special.h"

namespace regraft::onnx {
namespace {

using namespace ops;

using Reduction = Tensor (*)(Tensor, const Over&, bool);

template <Reduction Function>
Tensor reduce(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor given = n.attr_or_input("axes", 1);
  const bool keep = n.flag("keepdims", true);
  const Over without_axes = n.flag("noop_with_empty_axes") ? Over(Axes()) : Over();
  return as(lists_axes(given) ? reduce_over(x, given, keep, Function) : Function(x, without_axes, keep), x.dtype());
}

/// Integers go through float64 on their way to an integer result, and 16-bit floats through float32.
Tensor real(Tensor x) { return is_float(x.dtype()) ? widened(x) : cast(x, DType::float64); }

Tensor real_mean(Tensor x, const Over& over, bool keep) { return mean(real(x), over, keep); }
Tensor l1_norm(Tensor x, const Over& over, bool keep) { return sum(abs(x), over, keep); }
Tensor l2_norm(Tensor x, const Over& over, bool keep) { return norm(real(x), over, keep); }
Tensor sum_square(Tensor x, const Over& over, bool keep) { return sum(square(x), over, keep); }
Tensor log_sum(Tensor x, const Over& over, bool keep) { return log(sum(real(x), over, keep)); }
Tensor log_sum_exp(Tensor x, const Over& over, bool keep) { return logsumexp(real(x), over, keep); }

template <bool Largest>
Tensor arg_reduce(const OnnxNode& n) {
  return arg_extreme(n.input(0), n.attr("axis", 0), Largest, n.flag("select_last_index"), n.flag("keepdims", true));
}

template <Tensor (*Function)(Tensor, int64_t, bool, bool)>
Tensor running(const OnnxNode& n) {
  const int64_t axis = axis_of(n.input(1), n.input(0).rank());
  return as(Function(n.input(0), axis, n.flag("exclusive"), n.flag("reverse")), n.input(0).dtype());
}

Tensors lower_top_k(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const int64_t axis = n.attr("axis", -1);
  n.ignore("sorted");  // Any order will do if it is 0.
  const Operand k = n.opset() < 10 ? Operand(n.attr<int64_t>("k")) : to_scalar(n.input(1));
  const Tensor indices = arg_top(x, k, axis, n.flag("largest", true));
  return {gather_elements(x, indices, axis), indices};
}

Tensors lower_unique(const OnnxNode& n) {
  const auto [values, firsts, inverse, counts] =
      unique(n.has("axis") ? n.input(0) : flatten(n.input(0)), n.attr("axis", 0), n.flag("sorted", true));
  return {values, firsts, inverse, counts};
}

constexpr Lowering kReductionOps[] = {
    {"ReduceSum", 1, reduce<sum>, {0}},
    {"ReduceProd", 1, reduce<prod>, {0}},
    {"ReduceMax", 1, reduce<max>, {0}},
    {"ReduceMin", 1, reduce<min>, {0}},
    {"ReduceMean", 1, reduce<real_mean>, {0}},
    {"ReduceL1", 1, reduce<l1_norm>, {0}},
    {"ReduceL2", 1, reduce<l2_norm>, {0}},
    {"ReduceSumSquare", 1, reduce<sum_square>, {0}},
    {"ReduceLogSum", 1, reduce<log_sum>, {0}},
    {"ReduceLogSumExp", 1, reduce<log_sum_exp>, {0}},
    {"ArgMax", 1, arg_reduce<true>, kNoInputs},
    {"ArgMin", 1, arg_reduce<false>, kNoInputs},
    {"CumSum", 11, running<running_sum>, {0}},
    {"CumProd", 26, running<running_product>, {0}},
    {"LogCumSumExp", 29,
     [](const OnnxNode& n) { return running_logsumexp(n.input(0), n.attr("axis", 0), false, false); }},
    {"TopK", 1, lower_top_k, {0}},
    {"Unique", 11, lower_unique},
};

}  // namespace

Lowerings reduction_lowerings() { return kReductionOps; }

}  // namespace regraft::onnx
