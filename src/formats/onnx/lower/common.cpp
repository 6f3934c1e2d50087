#include "formats/onnx/lower/common.h"

namespace regraft::onnx {

using namespace ops;

Window window_of(const OnnxNode& n, int spatial_rank) {
  Window window{.strides = n.integers("strides"), .dilations = n.integers("dilations")};
  const Shape pads = n.integers("pads");
  // Nothing stands for "as the pads say".
  const auto automatic = n.choice<std::optional<Padding>>("auto_pad", {{"NOTSET", std::nullopt},
                                                                       {"SAME_UPPER", Padding::same_upper},
                                                                       {"SAME_LOWER", Padding::same_lower},
                                                                       {"VALID", Padding::given},
                                                                       {"", std::nullopt}});
  if (automatic) {
    window.padding = *automatic;
  } else if (!pads.empty()) {
    if (std::ssize(pads) != 2 * spatial_rank) fail("expected {} pads, got {}", 2 * spatial_rank, pads);
    window.before.assign(pads.begin(), pads.begin() + spatial_rank);
    window.after.assign(pads.begin() + spatial_rank, pads.end());
  }
  return window.completed(spatial_rank);
}

Convolution convolution_of(const OnnxNode& n, Tensor weights) {
  Convolution how{window_of(n, weights.rank() - 2), n.attr("group", 1)};
  const Shape kernel = n.integers("kernel_shape");
  const Dims actual(weights->type().dims().begin() + 2, weights->type().dims().end());
  if (!kernel.empty() && !compatible(Type::of(weights.dtype(), kernel), {weights.dtype(), actual})) {
    fail("the kernel_shape {} is not that of the weights, {}", kernel, weights->type());
  }
  return how;
}

Tensor conv_with_bias(const OnnxNode& n) {
  const Tensor y = convolve(n.input(0), n.input(1), convolution_of(n, n.input(1)));
  return add_bias(y, per_channel(n.optional_input(2), y));
}

Tensor gemm(const OnnxNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  if (b.rank() != 2 || (a.rank() != 2 && n.opset() < 29)) fail("expected two matrices, got {} and {}", a, b);
  n.ignore("broadcast");  // Before opset 7 it only allows what is always allowed since.
  const auto scaled = [](Tensor x, double factor) { return factor == 1 ? x : x * factor; };
  const Matmul how{n.attr("transA", 0) != 0 && a.rank() > 1, n.attr("transB", 0) != 0};
  Tensor product =
      a.rank() == 1 ? squeeze(matrix_product(expand_dims(a, {0}), b, how), {0}) : matrix_product(a, b, how);
  product = scaled(product, n.attr("alpha", 1.0f));
  const Tensor c = n.optional_input(2);
  const double beta = n.attr("beta", 1.0f);
  return as(c && beta != 0 ? product + scaled(c, beta) : product, a.dtype());
}

std::optional<double> attention_scale(const OnnxNode& n) {
  const double scale = n.attr("scale", 0.0f);
  return scale != 0 ? std::optional(scale) : std::nullopt;
}

Pooling pooling_of(const OnnxNode& n) {
  Pooling how{n.attr<Shape>("kernel_shape"), window_of(n, n.input(0).rank() - 2)};
  how.window.ceil_mode = n.flag("ceil_mode");
  return how;
}

Tensor average_pool_of(const OnnxNode& n, Tensor x) {
  Pooling how = pooling_of(n);
  how.count_padding = n.flag("count_include_pad");
  return pool_average(x, how);
}

std::pair<bool, bool> update_rule_of(const OnnxNode& n) {
  return n.choice<std::pair<bool, bool>>(
      "update_rule",
      {{"gated_delta", {true, true}}, {"gated", {true, false}}, {"delta", {false, true}}, {"linear", {false, false}}});
}

}  // namespace regraft::onnx
