#include "nn/bitcast.h"

#include <cmath>
#include <limits>

#include "nn/lookup.h"
#include "ops/elementwise.h"
#include "ops/operands.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

DType signed_of_width(size_t bytes) {
  return bytes == 1 ? DType::int8 : bytes == 2 ? DType::int16 : bytes == 4 ? DType::int32 : DType::int64;
}

/// A sign, an exponent and a fraction, as IEEE 754 lays them out.
class FloatLayout {
 public:
  explicit FloatLayout(DType dtype)
      : dtype_(dtype),
        wide_(promote(dtype, DType::float32)),
        fraction_bits_(dtype == DType::float64   ? 52
                       : dtype == DType::float32 ? 23
                       : dtype == DType::float16 ? 10
                                                 : 7),
        unit_(int64_t{1} << fraction_bits_),
        top_exponent_((1 << (8 * static_cast<int>(size_of(dtype)) - 1 - fraction_bits_)) - 1),
        sign_(-(top_exponent_ * unit_ + (unit_ - 1)) - 1) {}

  Tensor to_bits(Tensor x) const {
    x = as(x, wide_);
    const Tensor size = where(isfinite(x), abs(x), 0);
    const Tensor powers = normal_powers(graph_of(x));
    const Tensor power = search_sorted(powers, top_exponent_ - 1, size);
    // The leading 1 of a normal number carries into the exponent.
    const Tensor finite = power * unit_ + cast(size / take(powers, power) * unit_, DType::int64);
    const Tensor rest = where(isfinite(x), finite, cast(isnan(x), DType::int64) * (unit_ / 2) + top_exponent_ * unit_);
    return cast(where((x < 0) | (1 / x < 0), rest + sign_, rest), signed_of_width(size_of(dtype_)));
  }

  Tensor from_bits(Tensor bits) const {
    bits = as(bits, DType::int64);
    const Tensor rest = where(bits < 0, bits - sign_, bits);
    const Tensor power = clip(truncate_divide(rest, unit_) - 1, 0, top_exponent_ - 2);
    const Tensor finite = cast(rest - power * unit_, wide_) / unit_ * take(normal_powers(graph_of(bits)), power);
    const Tensor special = where(rest > top_exponent_ * unit_, std::nan(""), std::numeric_limits<double>::infinity());
    const Tensor size = where(rest < top_exponent_ * unit_, finite, special);
    return as(where(bits < 0, -size, size), dtype_);
  }

 private:
  /// The powers of two that are normal numbers.
  Tensor normal_powers(ir::Graph& graph) const {
    std::vector<double> powers;
    for (int exponent = 1; exponent < top_exponent_; ++exponent)
      powers.push_back(std::ldexp(1.0, exponent - top_exponent_ / 2));
    return constant(graph, Array(powers).cast(wide_));
  }

  DType dtype_;
  DType wide_;
  int fraction_bits_;
  int64_t unit_;
  int top_exponent_;
  int64_t sign_;
};

/// Between two signed integers.
Tensor regroup_bytes(Tensor x, DType dtype) {
  const auto from = static_cast<int64_t>(size_of(x.dtype()));
  const auto to = static_cast<int64_t>(size_of(dtype));
  if (from == to) return x;
  const int64_t radix = int64_t{1} << (8 * std::min(from, to));
  const int64_t parts = std::max(from, to) / std::min(from, to);
  Tensor rest = as(x, DType::int64);
  if (from < to) {
    merge_dims(x.rank() > 0 ? x->type().dim(-1) : 1, parts, "the size of the last axis and the ratio of the widths");
    Tensor joined = take(rest, -1, -1);
    for (int64_t i = parts - 1; i-- > 0;) joined = joined * radix + take(rest, i, -1) % radix;
    return as(joined, dtype);
  }
  std::vector<Operand> digits;
  for (int64_t i = 0; i < parts; ++i, rest = floor_divide(rest, radix)) digits.emplace_back(cast(rest, dtype));
  return stack(digits, -1);
}

}  // namespace

constinit const OpDef bitcast_op{
    .name = "bitcast",
    .infer = [](const InferArgs& op) -> Types {
      return {{op.params<Cast>().to, op.input(0).shape}};
    },
    .decompose = [](const OpArgs& op) -> Tensors {
      const Tensor x = op.input(0);
      return {is_float(x.dtype()) ? FloatLayout(x.dtype()).to_bits(x) : FloatLayout(op.params<Cast>().to).from_bits(x)};
    },
    .differentiable = Operands::none(),
};

Tensor bitcast(Tensor x, DType dtype) {
  for (const DType each : {x.dtype(), dtype}) {
    if (!is_float(each) && !is_integer(each)) unsupported("the bits of a {} cannot be read or written", each);
  }
  if (x.dtype() == dtype) return stop_gradient(x);
  const DType own = signed_of_width(size_of(x.dtype()));
  x = regroup_bytes(is_float(x.dtype()) ? emit(bitcast_op, {x}, Cast{own}) : as(x, own),
                    signed_of_width(size_of(dtype)));
  return is_float(dtype) ? emit(bitcast_op, {x}, Cast{dtype}) : cast(x, dtype);
}

}  // namespace regraft::ops
