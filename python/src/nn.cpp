// regraft.ops: the layers of regraft/nn.h, with the names and defaults of torch.nn.functional.
#include "regraft/nn.h"

#include "bindings.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using ops::Operand;
using Parameter = As<"Operand">;
using Flag = As<"bool">;

ops::OptionalOperand given(nb::handle source) { return unless_none<Operand>(source); }

std::optional<bool> flag_or_none(nb::handle source) {
  return source.is_none() ? std::nullopt : std::optional(static_cast<bool>(nb::bool_(source)));
}

Tensor layer_norm(Tensor input, const Shape& shape, Parameter weight, Parameter bias, double eps) {
  return ops::layer_norm(input, shape, given(weight), given(bias), eps);
}

Tensor rms_norm(Tensor input, const Shape& shape, Parameter weight, Float eps) {
  return ops::rms_norm(input, shape, given(weight), unless_none<double>(eps));
}

Tensor group_norm(Tensor input, int64_t groups, Parameter weight, Parameter bias, double eps) {
  return ops::group_norm(input, groups, given(weight), given(bias), eps);
}

Tensor batch_norm(Tensor input, Parameter mean, Parameter variance, Parameter weight, Parameter bias, Flag training,
                  double momentum, double eps) {
  return ops::batch_norm(input, given(mean), given(variance), given(weight), given(bias), flag_or_none(training),
                         momentum, eps);
}

Tensor dropout(Tensor input, double p, Flag training) { return ops::dropout(input, p, flag_or_none(training)); }

Tensor attention(const Operand& q, const Operand& k, const Operand& v, Parameter mask, bool causal, Float scale) {
  return ops::attention(q, k, v, given(mask), causal, unless_none<double>(scale));
}

Tensor conv_transpose(const Operand& input, const Operand& weight, Parameter bias, const Shape& stride,
                      const Shape& padding, const Shape& output_padding, int64_t groups, const Shape& dilation) {
  return ops::conv_transpose(input, weight, given(bias), stride, padding, output_padding, groups, dilation);
}

Tensor grid_sample(const Operand& input, const Operand& grid, const std::string& mode, const std::string& padding_mode,
                   Flag align_corners) {
  return ops::grid_sample(input, grid, choose<ops::Interpolation>(mode, {"nearest", "bilinear", "bicubic"}, "mode"),
                          choose<ops::Outside>(padding_mode, {"zeros", "border", "reflection"}, "padding_mode"),
                          flag_or_none(align_corners).value_or(false));
}

}  // namespace

void bind_nn(nb::module_& module) {
  module
      .def("layer_norm", layer_norm, "input"_a, "normalized_shape"_a, optional("weight"), optional("bias"),
           "eps"_a = 1e-5, "Normalises over the last axes, whose sizes are `normalized_shape`.")
      .def("rms_norm", rms_norm, "input"_a, "normalized_shape"_a, optional("weight"), optional("eps"),
           "Divides by the root mean square over the last axes. `eps` defaults to the machine epsilon.")
      .def("group_norm", group_norm, "input"_a, "num_groups"_a, optional("weight"), optional("bias"), "eps"_a = 1e-5,
           "Normalises each group of channels of each sample of [batch, channels, ...].")
      .def("batch_norm", batch_norm, "input"_a, "running_mean"_a.none(), "running_var"_a.none(), optional("weight"),
           optional("bias"), optional("training"), "momentum"_a = 0.1, "eps"_a = 1e-5,
           "In training, by default the run's mode, uses the batch's statistics and moves the running variables.")
      .def("dropout", dropout, "input"_a, "p"_a = 0.5, optional("training"),
           "In training, by default the run's mode, zeroes a share `p` of the elements and scales up the others.")
      .def("attention", attention, "q"_a, "k"_a, "v"_a, optional("mask"), "causal"_a = false, optional("scale"),
           "Scaled dot-product attention on [batch, heads, steps, features]. A boolean mask is true where a key is "
           "seen, and a float one is added. `k` and `v` may have fewer heads than `q`.")
      .def("conv_transpose", conv_transpose, "input"_a, "weight"_a, optional("bias"), "stride"_a = 1, "padding"_a = 0,
           "output_padding"_a = 0, "groups"_a = 1, "dilation"_a = 1,
           "The transposed convolution of [batch, channels, ...] with [channels, filters / groups, kernel...].")
      .def("grid_sample", grid_sample, "input"_a, "grid"_a, "mode"_a = "bilinear", "padding_mode"_a = "zeros",
           optional("align_corners"),
           "Samples [batch, channels, ...] at coordinates from -1 to 1, the last axis first.");
}

}  // namespace regraft::python
