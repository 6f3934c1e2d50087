// Convolutions and their gradients. A filter is [kernel..., input channels, output channels].
#include "formats/tf/lower/common.h"

namespace regraft::tf {
namespace {

using namespace ops;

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
      how_.groups = constant_integer(truncate_divide(channels, maximum(per_group, 1)), "the number of groups");
    }
  }

  Tensor forward(Tensor x, Tensor filter) const {
    return from_channels_first(n_, convolve(to_channels_first(n_, x), to_weights(filter), how_));
  }

  Tensor input_grad(Tensor input_shape, Tensor filter, Tensor grad) const {
    const Tensor shape = shape_to_channels_first(n_, input_shape, rank_);
    return from_channels_first(n_, conv_input_grad(to_channels_first(n_, grad), to_weights(filter), shape, how_));
  }

  Tensor filter_grad(Tensor x, Tensor grad) const {
    const Tensor shape = take(grouped_shape(), Array(weights_order()));
    const Tensor weights = conv_weights_grad(to_channels_first(n_, x), to_channels_first(n_, grad), shape, how_);
    const Tensor filter = transpose(weights, inverse_permutation(weights_order()));
    return depthwise_ ? reshape(filter, filter_shape_) : filter;
  }

 private:
  /// A depthwise filter, [kernel..., channels, multiplier], is that of a convolution with a group for each channel.
  Tensor grouped_shape() const {
    if (!depthwise_) return filter_shape_;
    return to_vector(n_.graph(), {slice(filter_shape_, {0}, {-2}, {0}), 1, how_.groups * take(filter_shape_, -1)});
  }

  Axes weights_order() const {
    Axes order = axis_range(0, rank_ - 2);
    order.insert(order.begin(), {rank_ - 1, rank_ - 2});
    return order;
  }

  Tensor to_weights(Tensor filter) const {
    return transpose(depthwise_ ? reshape(filter, grouped_shape()) : filter, weights_order());
  }

  const TfNode& n_;
  int rank_;
  bool depthwise_;
  Tensor filter_shape_;
  Convolution how_;
};

Tensor channels_in(const TfNode& n, Tensor shape) { return take(shape, has_channels_first(n) ? 1 : -1); }

/// The versions of a gradient op differ in whether they are given a tensor or only its shape.
Tensor shape_given_by(Tensor operand) { return is_float(operand.dtype()) ? shape_of(operand) : operand; }

Tensor convolution_of(const TfNode& n, Tensor x) {
  return Convolver(n, shape_of(n.input(1)), channels_in(n, shape_of(x))).forward(x, n.input(1));
}

Tensor convolution(const TfNode& n) { return convolution_of(n, n.input(0)); }

/// Has any number of batch axes. Its attribute `groups` repeats what the shapes say.
Tensor general_convolution(const TfNode& n) {
  const Tensor x = n.input(0);
  const int64_t batch_dims = n.attr("batch_dims", 1);
  if (batch_dims < 0 || batch_dims >= x.rank()) fail("{} cannot have {} batch axes", x->type(), batch_dims);
  if (batch_dims == 1) return convolution(n);
  const Tensor y = convolution_of(n, merge_axes(x, 0, batch_dims));
  return reshape(y, {dims_between(x, 0, batch_dims), dims_between(y, 1, y.rank())});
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

constexpr Lowering kConvolutions[] = {
    {"Conv", general_convolution},
    {"Conv2D", convolution},
    {"Conv2DBackpropInput", backprop_input, {1, 2}},
    {"Conv2DBackpropInputV2", backprop_input, {1, 2}},
    {"Conv2DBackpropFilter", backprop_filter, {0, 2}},
    {"Conv2DBackpropFilterV2", backprop_filter, {0, 2}},
    {"Conv3D", convolution},
    {"Conv3DBackpropInput", backprop_input, {1, 2}},
    {"Conv3DBackpropInputV2", backprop_input, {1, 2}},
    {"Conv3DBackpropFilter", backprop_filter, {0, 2}},
    {"Conv3DBackpropFilterV2", backprop_filter, {0, 2}},
    {"DepthwiseConv2dNative", convolution},
    {"DepthwiseConv2dNativeBackpropInput", backprop_input, {1, 2}},
    {"DepthwiseConv2dNativeBackpropFilter", backprop_filter, {0, 2}},
};

}  // namespace

Lowerings convolution_lowerings() { return kConvolutions; }

}  // namespace regraft::tf
