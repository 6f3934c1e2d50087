// regraft.explain
#include "regraft/explain.h"

#include "bindings.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using ops::Operand;

Tensor class_score(Tensor outputs, As<"Operand"> target) {
  return explain::class_score(outputs, unless_none<Operand>(target));
}

Tensor grad_cam(Tensor score, Key layer, Int channel_axis) {
  return explain::grad_cam(score, layer.is_none() ? Tensor() : to_tensor(score.graph(), layer),
                           unless_none<int64_t>(channel_axis));
}

Tensor occlusion(Tensor score, Tensor x, const Shape& window, Ints strides, const Operand& baseline) {
  Shape steps = unless_none<Shape>(strides).value_or(Shape{});
  if (steps.size() == 1) steps.resize(window.size(), steps.front());
  return explain::occlusion(score, x, window, steps, baseline);
}

}  // namespace

void bind_explain(nb::module_& module) {
  module
      .def("class_score", class_score, "outputs"_a, optional("target"),
           "Each example's output for its class in `target`; by default for the class that it gets.")
      .def("saliency", explain::saliency, "score"_a, "x"_a, "The size of the gradient.")
      .def("guided_backprop", explain::guided_backprop, "score"_a, "x"_a,
           "The gradient, with its negative part dropped at each ReLU and ReLU6.")
      .def("smooth_grad", explain::smooth_grad, "score"_a, "x"_a, "samples"_a = 25, "noise"_a = 0.15,
           "The mean saliency under Gaussian noise of this standard deviation.")
      .def("integrated_gradients", explain::integrated_gradients, "score"_a, "x"_a, "baseline"_a = 0, "steps"_a = 50,
           "The gradients on the way from the baseline to `x`, integrated by the Gauss-Legendre rule.")
      .def("deep_lift", explain::deep_lift, "score"_a, "x"_a, "baseline"_a = 0, "DeepLIFT, with the rescale rule.")
      .def("gradient_shap", explain::gradient_shap, "score"_a, "x"_a, "baselines"_a, "samples"_a = 25,
           "Expected gradients, over random rows of `baselines` and random points on the way from them.")
      .def("convergence_delta", explain::convergence_delta, "score"_a, "x"_a, "attributions"_a, "baseline"_a = 0,
           "For each example, by how much the attributions exceed the change of the score from the baseline.")
      .def("grad_cam", grad_cam, "score"_a, optional("layer"), optional("channel_axis"),
           "A map with the shape of `layer` and one channel. By default the layer is `last_feature_map(score)`.")
      .def("last_feature_map", explain::last_feature_map, "score"_a,
           "The last tensor before the score that has the resolution of the last convolution.")
      .def("occlusion", occlusion, "score"_a, "x"_a, "window"_a, optional("strides"), "baseline"_a = 0,
           "How far the score falls, on average, when a window over an element is set to the baseline.");
}

}  // namespace regraft::python
