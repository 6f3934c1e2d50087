#pragma once

#include "formats/onnx/lower/node.h"

// What the quantised forms of fused ops are made from.
namespace regraft::onnx {

/// Stands for `(levels - zero_point) * scale`. The zero point may be null.
struct Quantized {
  Tensor levels;
  Tensor scale;
  Tensor zero_point;
};

Tensor dequantize(const Quantized& x);

/// `a` times `b`, summed exactly as integers and then scaled, plus a bias that may be null.
Tensor scaled_product(const Quantized& a, const Quantized& b, Tensor bias);

}  // namespace regraft::onnx
