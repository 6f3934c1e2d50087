#pragma once

#include "formats/keras/lower/table.h"
#include "nn/all.h"

// What several families of lowerings need.
namespace regraft::keras {

template <Tensor (*Function)(Tensor)>
Tensor unary(const Call& n) {
  return Function(n.x());
}

inline Tensor unchanged(const Call& n) { return ops::identity(n.x()); }

/// Checks that an axis of a weight has the size that an option calls for.
void expect_size(Tensor weight, int64_t axis, int64_t size, std::string_view option);

/// As `take`, but Keras 2 does not count a negative index from the end.
Tensor look_up(const Call& n, Tensor table, const ops::Operand& indices, int64_t axis = 0);

// Parts of layers.

/// Applies the activation that an option names.
Tensor activate(const Call& n, Tensor x, std::string_view option = "activation", const char* fallback = "linear");
/// `weights`, and then a bias unless `use_bias` is off.
Weights with_bias(const Config& config, Weights weights);
inline Weights kernel_and_bias(const Config& config) { return with_bias(config, {{"kernel"}}); }
/// From 3.16 on, a mask ends at a recurrent layer or at TimeDistributed.
inline bool hands_on_masks_of_sequences(const Config& config) { return config.version() < Version{3, 16}; }

/// Keras's low score is finite, so a row that is all masked gets equal shares, unless it `zeroes` them.
ops::AttentionMask finite_mask(Tensor visible, Tensor scores, bool adds = false, bool zeroes = false);
/// That of the Softmax layer. `robust_option` is how Keras 2 is asked not to add.
ops::AttentionMask softmax_mask(const Config& config, Tensor visible, Tensor scores, std::string_view robust_option);

/// In training, zeroes a share of the elements and scales up the others. `shape` is that of the noise.
Tensor drop_out(const Call& n, Tensor x, double rate, Tensor shape = {});

// Images and signals.

bool has_channels_first(const Config& config);
/// From the layer's data format to that of core ops, and back.
Tensor to_channels_first(const Config& config, Tensor x);
Tensor from_channels_first(const Config& config, Tensor x);
Tensor in_channels_last(const Config& config, Tensor x, const std::function<Tensor(Tensor)>& function);
ops::Axes spatial_axes(const Config& config, Tensor x);
/// The window that `strides`, `dilation_rate` and `padding` describe.
ops::Window window_of(const Config& config, const Shape& kernel);
/// Convolves a channels-first tensor with a kernel of Keras's shape.
Tensor apply_kernel(Tensor x, Tensor kernel, const ops::Convolution& how);
Shape kernel_sizes(Tensor kernel);
/// As `tf.image.resize`, channels last.
Tensor resize_by_name(const Call& n, Tensor images, const ops::Sizes& size, const std::string& method, bool antialias);

}  // namespace regraft::keras
