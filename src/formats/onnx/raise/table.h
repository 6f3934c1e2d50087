#pragma once

#include <span>

#include "formats/onnx/raise/node.h"

namespace regraft::onnx {

/// The dtypes that a raising handles itself, in every opset and with the kernels that onnxruntime has. Operands of any
/// other dtype are widened first. onnxruntime runs float16 wherever it runs float32.
class Dtypes {
 public:
  constexpr Dtypes(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) bits_ |= 1U << static_cast<int>(dtype);
  }
  constexpr Dtypes operator|(Dtypes other) const {
    other.bits_ |= bits_;
    other.ignores_sign_ |= ignores_sign_;
    return other;
  }
  constexpr bool contains(DType dtype) const { return (bits_ >> static_cast<int>(dtype) & 1U) != 0; }

  /// For an op that gives the same bits whether or not its integers are signed, so that int64 can stand in for uint64.
  static constexpr Dtypes signless() {
    Dtypes result{DType::int32, DType::int64};
    result.ignores_sign_ = true;
    return result;
  }
  constexpr bool ignores_sign() const { return ignores_sign_; }

  static constexpr Dtypes all() {
    Dtypes result{};
    result.bits_ = ~0U;
    return result;
  }

 private:
  uint32_t bits_ = 0;
  bool ignores_sign_ = false;
};

inline constexpr Dtypes kFloats{DType::float16, DType::float32, DType::float64};
inline constexpr Dtypes kNumbers = kFloats | Dtypes{DType::int32, DType::int64};
inline constexpr Dtypes kSignless = kFloats | Dtypes::signless();
inline constexpr Dtypes kWide = kNumbers | Dtypes{DType::uint32, DType::uint64};
inline constexpr Dtypes kPlain = kWide | Dtypes{DType::boolean, DType::int8, DType::int16, DType::uint8, DType::uint16};

/// The name of an ONNX op that takes the same inputs, or a function from a CoreNode to its one output or to all of
/// them.
class RaiseFunction {
 public:
  constexpr RaiseFunction(const char* op) : op_(op) {}
  template <std::convertible_to<Tensor (*)(const CoreNode&)> F>
  constexpr RaiseFunction(F function) : one_(function) {}
  template <std::convertible_to<Tensors (*)(const CoreNode&)> F>
  constexpr RaiseFunction(F function) : many_(function) {}

  /// Gives nothing if the function declines, by returning null.
  Tensors operator()(const CoreNode& node) const;

 private:
  const char* op_ = nullptr;
  Tensor (*one_)(const CoreNode&) = nullptr;
  Tensors (*many_)(const CoreNode&) = nullptr;
};

/// How one core op is written. A composite's row may decline, and it needs none: it is then decomposed.
struct Raising {
  const OpDef* op;
  RaiseFunction raise;
  Dtypes dtypes = kFloats;
};

using Raisings = std::span<const Raising>;

/// The first round raises the ops that look at their neighbours, such as a convolution that takes in its bias, while
/// those are still core ops.
enum class Round : uint8_t { first, all };

bool has_raising(const OpDef& op);

/// What replaces the node's outputs, or nothing if the round leaves it alone.
Tensors raise_node(const CoreNode& node, Round round);

// The families, each in the file of its name. table.cpp joins them.

Raisings convolution_raisings();
Raisings layer_raisings();
Raisings pooling_raisings();
Raisings recurrent_raisings();
Raisings resampling_raisings();
Raisings slicing_raisings();

Raisings effect_raisings();
Raisings elementwise_raisings();
Raisings fft_raisings();
Raisings indexing_raisings();
Raisings list_raisings();
Raisings math_raisings();
Raisings reduction_raisings();
Raisings shape_raisings();

/// One ONNX op for several core ops, keyed by the last of them. An op may have several rows, and any may decline.
Raisings fusions();

}  // namespace regraft::onnx
