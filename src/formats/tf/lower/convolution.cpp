// Convolutions and their gradients. A filter is [kernel..., input channels, output channels].
#include "formats/tf/lower/common.h"
#include "nn/images.h"
#include "ops/cases.h"

namespace regraft::tf {
namespace {

using namespace ops;

int64_t count_groups(const TfNode& n, Tensor known_channels, Tensor per_group) {
  const Tensor groups = truncate_divide(known_channels, maximum(per_group, 1));
  // A runtime would refuse the cases of a derivative that do not fit its other channels.
  if (!is_open(groups) || n.op().find("Backprop") != std::string::npos)
    return constant_integer(groups, "the number of groups");
  const int64_t channels = constant_integer(known_channels, "the number of channels");
  Shape divisors{1};
  for (int64_t count = 2; count <= channels; ++count) {
    if (channels % count == 0) divisors.push_back(count);
  }
  return divisors[case_of(sum(groups > Array(divisors)), std::ssize(divisors), "the number of groups")];
}

/// The three products of one convolution, on operands in TensorFlow's layouts.
class Convolver {
 public:
  /// `channels` is the input's number of them, and decides into how many groups they fall.
  Convolver(const TfNode& n, Tensor filter_shape, Tensor channels)
      : n_(n),
        rank_(static_cast<int>(filter_shape->type().dim(0).size())),
        depthwise_(n.op().starts_with("Depthwise")),
        filter_shape_(to_vector(n.graph(), filter_shape)),
        how_{window_of(n, n.attr<Shape>("strides"), rank_)} {
    const Shape dilations = n.attr("dilations", Shape{});
    if (!dilations.empty()) how_.window.dilations = spatial_entries(n, dilations, rank_, "dilations");
    const Tensor per_group = take(filter_shape_, -2);
    if (depthwise_) {
      how_.groups = constant_integer(per_group, "the filter's number of channels");
    } else if (channels->known()) {
      how_.groups = count_groups(n, channels, per_group);
    }
  }

  Tensor forward(Tensor x, Tensor filter) const {
    return from_channels_first(n_, convolve(to_channels_first(n_, x), weights_of(filter), how_));
  }

  Tensor input_grad(Tensor input_shape, Tensor filter, Tensor grad) const {
    const Tensor shape = shape_to_channels_first(n_, input_shape, rank_);
    return from_channels_first(n_, conv_input_grad(to_channels_first(n_, grad), weights_of(filter), shape, how_));
  }

  Tensor filter_grad(Tensor x, Tensor grad) const {
    const Tensor shape = take(grouped_shape(), Array(kernel_to_weights(rank_)));
    const Tensor weights = conv_weights_grad(to_channels_first(n_, x), to_channels_first(n_, grad), shape, how_);
    const Tensor filter = transpose(weights, inverse_permutation(kernel_to_weights(rank_)));
    return depthwise_ ? reshape(filter, filter_shape_) : filter;
  }

 private:
  /// A depthwise filter, [kernel..., channels, multiplier], is that of a convolution with a group for each channel.
  Tensor grouped_shape() const {
    if (!depthwise_) return filter_shape_;
    return to_vector(n_.graph(), {slice(filter_shape_, {0}, {-2}, {0}), 1, how_.groups * take(filter_shape_, -1)});
  }

  Tensor weights_of(Tensor filter) const { return to_weights(depthwise_ ? reshape(filter, grouped_shape()) : filter); }

  const TfNode& n_;
  int rank_;
  bool depthwise_;
  Tensor filter_shape_;
  Convolution how_;
};

Tensor channels_in(const TfNode& n, Tensor shape) { return take(shape, channel_axis(n)); }

/// The versions of a gradient op differ in whether they are given a tensor or only its shape.
Tensor shape_given_by(Tensor operand) { return is_float(operand.dtype()) ? shape_of(operand) : operand; }

/// `Conv` has any number of batch axes. Its attribute `groups` repeats what the shapes say.
Tensor convolution(const TfNode& n) {
  const int64_t batch_dims = n.attr("batch_dims", 1);
  if (batch_dims < 0 || (batch_dims > 1 && batch_dims >= n.input(0).rank()))
    fail("{} cannot have {} batch axes", n.input(0)->type(), batch_dims);
  return over_batch_axes(n.input(0), batch_dims, [&](Tensor x) {
    return Convolver(n, shape_of(n.input(1)), channels_in(n, shape_of(x))).forward(x, n.input(1));
  });
}

/// What `optimize_for_inference` makes of a MirrorPad, perhaps after a ResizeBilinear, and before a Conv2D.
Tensor fused_pad_convolution(const TfNode& n) {
  const auto lowered = [&](std::string_view op, const Tensors& operands) {
    return find_lowering(op)->lower(TfNode(n.source(), operands, n.lowerer()))[0];
  };
  Tensor x = n.input(0);
  if (n.op() == "FusedResizeAndPadConv2D")
    x = as(resize_images(x, n.input(1), Interpolation::linear, n.attr("resize_align_corners", false), false),
           x.dtype());
  return lowered("Conv2D", {lowered("MirrorPad", {x, n.input(-2)}), n.input(-1)});
}

Tensor backprop_input(const TfNode& n) {
  const Tensor filter = n.input(1);
  const Tensor grad = n.input(2);
  Tensor shape = shape_given_by(n.input(0));
  if (shape->type().dim(0) == 2) {
    // Only the height and the width are given.
    const Tensor batch = dim_of(grad, 0);
    const Tensor channels = dim_of(filter, 2);
    shape = to_vector(n.graph(), has_channels_first(n) ? Sizes{batch, channels, shape} : Sizes{batch, shape, channels});
  }
  return Convolver(n, shape_of(filter), channels_in(n, shape)).input_grad(shape, filter, grad);
}

Tensor backprop_filter(const TfNode& n) {
  const Tensor x = n.input(0);
  return Convolver(n, shape_given_by(n.input(1)), channels_in(n, shape_of(x))).filter_grad(x, n.input(2));
}

constexpr Lowering kConvolutionOps[] = {
    {"Conv Conv2D Conv3D DepthwiseConv2dNative", convolution},
    {"FusedPadConv2D FusedResizeAndPadConv2D", fused_pad_convolution},
    {"Conv2DBackpropInput Conv2DBackpropInputV2 Conv3DBackpropInput Conv3DBackpropInputV2", backprop_input, {1, 2}},
    {"Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv3DBackpropFilter", backprop_filter, {0, 2}},
    {"Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter", backprop_filter, {0, 2}},
    {"DepthwiseConv2dNativeBackpropInput", backprop_input, {1, 2}},
};

}  // namespace

Lowerings convolution_lowerings() { return kConvolutionOps; }

}  // namespace regraft::tf
