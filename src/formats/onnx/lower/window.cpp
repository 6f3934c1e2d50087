#include "formats/onnx/lower/window.h"

namespace regraft::onnx {

using ops::Padding;

ops::Window window_of(const OnnxNode& n, int spatial_rank) {
  ops::Window window{.strides = n.integers("strides"), .dilations = n.integers("dilations")};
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

ops::Convolution convolution_of(const OnnxNode& n, Tensor weights) {
  ops::Convolution how{window_of(n, weights.rank() - 2), n.attr("group", 1)};
  const Shape kernel = n.integers("kernel_shape");
  const Dims actual(weights->type().dims().begin() + 2, weights->type().dims().end());
  if (!kernel.empty() && !compatible(Type::of(weights.dtype(), kernel), {weights.dtype(), actual})) {
    fail("the kernel_shape {} is not that of the weights, {}", kernel, weights->type());
  }
  return how;
}

}  // namespace regraft::onnx
