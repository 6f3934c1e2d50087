// With channels last, a convolution whose kernel is one pixel is a matmul.
#include <algorithm>

#include "array/index_math.h"
#include "backends/cpu/conv/method.h"
#include "backends/cpu/matmul/blocked.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

MatmulShape matmul_of(const ConvolutionProblem& problem) {
  const int64_t inputs = problem.x[1];
  const int64_t outputs = problem.y[1];
  const int64_t pixels = element_count(problem.x) / inputs;
  switch (problem.direction) {
    case Direction::forward: return {pixels, outputs, inputs, false, true};
    case Direction::input_grad: return {pixels, inputs, outputs, false, false};
    default: return {outputs, inputs, pixels, true, false};
  }
}

bool suits(const ConvolutionProblem& problem) {
  const auto all_are = [](const Shape& sizes, int64_t size) {
    return std::ranges::count(sizes, size) == std::ssize(sizes);
  };
  const ops::Window& window = problem.window;
  return problem.groups == 1 && element_count(problem.weights) == problem.x[1] * problem.y[1] &&
         all_are(window.strides, 1) && all_are(window.before, 0) && all_are(window.after, 0) &&
         2 * matmul_of(problem).n >= panel_width();
}

Kernel make_convolution(const ConvolutionProblem& problem) {
  const MatmulShape shape = matmul_of(problem);
  const bool is_of_weights = problem.direction == Direction::weights_grad;
  const BlockedMatmul matmul(shape, !is_of_weights, threads_for(shape.cost(), 1),
                             {is_of_weights && problem.allows_bfloat16 ? bfloat16_arithmetic() : Arithmetic::plain},
                             is_of_weights);
  const auto run = [=](const Buffers& buffers) {
    const EpilogueArgs epilogue = problem.epilogue.on(buffers);
    matmul({buffers.in<float>(is_of_weights ? 1 : 0), buffers.in<float>(is_of_weights ? 0 : 1), buffers.out<float>(),
            Matrix{epilogue.bias}, epilogue},
           buffers.scratch);
  };
  return {run, matmul.scratch_bytes()};
}

}  // namespace

constinit const ConvolutionMethod pointwise_method{
    .name = "pointwise",
    .suits = suits,
    .choose_layouts = put_channels_last,
    .packed_weight_count =
        [](const ConvolutionProblem& problem) {
          const MatmulShape shape = matmul_of(problem);
          return shape.k * round_up(shape.n, panel_width());
        },
    .make_weight_packer = [](const ConvolutionProblem& problem) -> Kernel {
      return {[shape = matmul_of(problem)](const Buffers& buffers) {
        pack_panels(shape.b(buffers.in<float>()), shape.k, shape.n, buffers.out<float>());
      }};
    },
    .make_convolution = make_convolution,
    .has_epilogue = true,
    .has_activation = true,
};

}  // namespace regraft::cpu
