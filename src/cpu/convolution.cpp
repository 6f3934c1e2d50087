#include "cpu/convolution.h"

#include <algorithm>

#include "array/dispatch.h"
#include "core/elementwise.h"
#include "cpu/element_loops.h"
#include "cpu/kernels.h"
#include "cpu/onednn.h"
#include "cpu/parallel.h"
#include "cpu/winograd.h"

namespace regraft::cpu {
namespace {

using Direction = ConvolutionProblem::Direction;

Shape spatial(const Shape& shape) { return {shape.begin() + 2, shape.end()}; }

ConvolutionProblem problem_of(const OpDef& op, const ops::Convolution& how, const Shape& first, const Shape& second,
                              const Shape& result) {
  ConvolutionProblem problem{Direction::forward, first, second, result};
  if (&op == &ops::conv_input_grad_op) problem = {Direction::input_grad, result, second, first};
  if (&op == &ops::conv_weights_grad_op) problem = {Direction::weights_grad, first, result, second};
  problem.window = how.window.resolved(spatial(problem.x), spatial(problem.weights));
  problem.groups = how.groups;
  problem.x_layout = problem.y_layout = Layout::plain(static_cast<int>(result.size()));
  return problem;
}

bool suits_onednn(const ConvolutionProblem& problem, DType dtype) {
  return dtype == DType::float32 && problem.x.size() <= 5 && element_count(problem.x) > 0 &&
         element_count(problem.y) > 0;
}

/// One product of the sum: offsets within an image of x, a kernel and an image of y.
struct Tap {
  int64_t x;
  int64_t weight;
  int64_t y;
};

/// The taps of one axis, or of several taken together.
using Taps = std::vector<Tap>;

Taps extend(const Taps& taps, const ConvolutionProblem& problem, size_t axis) {
  const ops::Window& window = problem.window;
  const Tap sizes{problem.x[axis + 2], problem.weights[axis + 2], problem.y[axis + 2]};
  Taps longer;
  for (const Tap& tap : taps) {
    for (int64_t y = 0; y < sizes.y; ++y) {
      for (int64_t k = 0; k < sizes.weight; ++k) {
        const int64_t x = y * window.strides[axis] + k * window.dilations[axis] - window.before[axis];
        if (x >= 0 && x < sizes.x)
          longer.push_back({tap.x * sizes.x + x, tap.weight * sizes.weight + k, tap.y * sizes.y + y});
      }
    }
  }
  return longer;
}

/// The definition, for any dtype and rank. The three directions run over the same products, and differ only in which
/// factor receives the sum.
template <class T>
class PlainConvolution {
 public:
  explicit PlainConvolution(const ConvolutionProblem& problem) : problem_(problem) {
    const size_t last = problem.x.size() - 3;
    for (size_t axis = 0; axis < last; ++axis) rows_ = extend(rows_, problem, axis);
    columns_ = extend(columns_, problem, last);
  }

  void operator()(const Buffers& buffers) const {
    const T* first = buffers.in<T>(0);
    const T* second = buffers.in<T>(1);
    T* out = buffers.out<T>();
    switch (problem_.direction) {
      case Direction::forward:
        std::fill_n(out, element_count(problem_.y), T{});
        return for_each_product([&](Tap at) { out[at.y] += first[at.x] * second[at.weight]; });
      case Direction::input_grad:
        std::fill_n(out, element_count(problem_.x), T{});
        return for_each_product([&](Tap at) { out[at.x] += first[at.y] * second[at.weight]; });
      case Direction::weights_grad:
        std::fill_n(out, element_count(problem_.weights), T{});
        return for_each_product([&](Tap at) { out[at.weight] += first[at.x] * second[at.y]; });
    }
  }

 private:
  template <class Body>
  void for_each_product(const Body& body) const {
    const Shape& x = problem_.x;
    const Shape& weights = problem_.weights;
    const Shape& y = problem_.y;
    const Tap image{element_count(spatial(x)), element_count(spatial(weights)), element_count(spatial(y))};
    const int64_t outputs_per_group = y[1] / problem_.groups;
    // Threads split the channels that they write to.
    const bool by_input = problem_.direction == Direction::input_grad;
    const int64_t others = by_input ? y[1] : weights[1];
    parallel_for(by_input ? weights[1] : y[1], x[0] * others * std::ssize(rows_) * std::ssize(columns_),
                 [&](Share share) {
                   for (int64_t own = share.begin; own < share.end; ++own) {
                     for (int64_t rest = 0; rest < x[0] * others; ++rest) {
                       const int64_t n = rest / others;
                       const int64_t to = by_input ? rest % others : own;
                       const int64_t from = by_input ? own : rest % others;
                       const Tap start{(n * x[1] + to / outputs_per_group * weights[1] + from) * image.x,
                                       (to * weights[1] + from) * image.weight, (n * y[1] + to) * image.y};
                       for (const Tap& row : rows_) {
                         const Tap at{start.x + row.x * x.back(), start.weight + row.weight * weights.back(),
                                      start.y + row.y * y.back()};
                         for (const Tap& column : columns_)
                           body(Tap{at.x + column.x, at.weight + column.weight, at.y + column.y});
                       }
                     }
                   }
                 });
  }

  ConvolutionProblem problem_;
  Taps rows_{{0, 0, 0}};
  Taps columns_{{0, 0, 0}};
};

/// For a convolution that the layout pass has not seen, since its shapes were not known.
Kernel make_convolution(const KernelRequest& request) {
  const ConvolutionProblem problem = problem_of(request.op, request.params<ops::Convolution>(), request.shape(0),
                                                request.shape(1), request.output_shape());
  if (suits_onednn(problem, request.dtype())) return onednn::make_untuned_convolution(problem);
  return dispatch_float(request.dtype(), [&]<class T>(T) { return Kernel{PlainConvolution<T>(problem)}; });
}

Tensor emit_static(const OpDef& op, const ConvolutionProblem& problem, const Tensors& inputs, const Shape& shape) {
  return emit_typed(graph_of(inputs[0]), {.def = &op, .params = problem}, inputs, {{Type::of(DType::float32, shape)}})
      .output();
}

Kernel make_tuned(const KernelRequest& request) {
  const auto& problem = request.params<ConvolutionProblem>();
  return problem.is_winograd ? winograd::make_convolution(problem) : onednn::make_convolution(problem);
}

Kernel make_packer(const KernelRequest& request) {
  const auto& problem = request.params<ConvolutionProblem>();
  return problem.is_winograd ? winograd::make_weight_packer(problem) : onednn::make_weight_packer(problem);
}

/// `operands` are the images and the plain weights, and then those of the epilogue.
Tensor emit_tuned(const ConvolutionProblem& problem, Tensors operands, const Shape& result) {
  const int64_t count =
      problem.is_winograd ? winograd::packed_weight_count(problem) : onednn::packed_weight_count(problem);
  operands[1] = emit_static(pack_weights_op, problem, {operands[1]}, {count});
  return emit_static(tuned_conv_op, problem, operands, result);
}

bool is_zero(Tensor x) { return x->known() && x->known().size() == 1 && x->known().to_doubles()[0] == 0; }

/// Adds `node`, which reads a convolution as its operand `side`, to the epilogue. Returns whether it could.
bool extend_epilogue(ConvolutionProblem& problem, Tensors& operands, const ir::Node& node, size_t side) {
  Epilogue& epilogue = problem.epilogue;
  if (epilogue.relu || epilogue.gate) return false;
  const auto is_whole = [&](Tensor operand) { return problem.is_winograd && operand.shape() == node.output().shape(); };
  if (node.is(ops::relu_op)) return epilogue.relu = problem.is_winograd;
  if (node.is(select_less_equal_op)) {
    operands.push_back(node.input(0));
    return epilogue.gate = side == 3 && is_whole(node.input(0)) && is_zero(node.input(1)) && is_zero(node.input(2));
  }
  if (!node.is(ops::add_op) || epilogue.addend) return false;
  const Tensor other = operands.emplace_back(node.input(1 - side));
  if (is_whole(other)) return epilogue.addend = true;
  Shape channels(problem.y.size(), 1);
  channels[1] = problem.y[1];
  const bool is_bias =
      other->type().is_static() && other->type().static_shape() == problem.y_layout.physical_shape(channels);
  return epilogue.bias = is_bias && !epilogue.bias && problem.direction == Direction::forward;
}

constexpr KernelEntry kKernels[] = {
    {&ops::conv_op, make_convolution},
    {&ops::conv_input_grad_op, make_convolution},
    {&ops::conv_weights_grad_op, make_convolution},
    {&tuned_conv_op, make_tuned},
    {&pack_weights_op, make_packer},
};

}  // namespace

constinit const OpDef tuned_conv_op{.name = "tuned_conv"};
constinit const OpDef pack_weights_op{.name = "pack_weights"};

Attributes ConvolutionProblem::describe() const {
  constexpr const char* kDirections[] = {"forward", "input_grad", "weights_grad"};
  Attributes attributes = window.describe();
  attributes.emplace("direction", std::string(kDirections[static_cast<int>(direction)]));
  attributes.emplace("weights", weights);
  return attributes;
}

double ConvolutionProblem::flops() const {
  return 2 * static_cast<double>(element_count(y)) *
         static_cast<double>(element_count({weights.begin() + 1, weights.end()}));
}

bool place_convolution(const ir::Node& node, Layouts& layouts) {
  if (!node.is(ops::conv_op) && !node.is(ops::conv_input_grad_op) && !node.is(ops::conv_weights_grad_op)) return false;
  const Types types{node.input(0)->type(), node.input(1)->type(), node.output()->type()};
  if (!std::ranges::all_of(types, &Type::is_static)) return false;
  ConvolutionProblem problem = problem_of(*node.def, node.params.as<ops::Convolution>(), types[0].static_shape(),
                                          types[1].static_shape(), types[2].static_shape());
  if (!suits_onednn(problem, node.output().dtype())) return false;
  problem.is_winograd = winograd::suits(problem);
  problem.is_winograd ? winograd::choose_layouts(problem) : onednn::choose_layouts(problem);

  if (problem.direction == Direction::weights_grad) {
    const Tensors inputs{layouts.in_layout(node.input(0), problem.x_layout),
                         layouts.in_layout(node.input(1), problem.y_layout)};
    layouts.place(node.output(), emit_static(tuned_conv_op, problem, inputs, problem.weights),
                  Layout::plain(node.output().rank()));
    return true;
  }
  const bool forward = problem.direction == Direction::forward;
  const Layout& to = forward ? problem.y_layout : problem.x_layout;
  const Tensor images = layouts.in_layout(node.input(0), forward ? problem.x_layout : problem.y_layout);
  layouts.place(node.output(), emit_tuned(problem, {images, node.input(1)}, to.physical_shape(types[2].static_shape())),
                to);
  return true;
}

Tensors fuse_epilogue(const ir::Node& node) {
  for (size_t side = 0; node.def->kind == OpKind::elementwise && side < node.inputs().size(); ++side) {
    const ir::Node* convolution = node.input(side)->produced_by(tuned_conv_op);
    if (!convolution || convolution->output()->users().size() > 1 ||
        convolution->output().shape() != node.output().shape())
      continue;
    ConvolutionProblem problem = convolution->params.as<ConvolutionProblem>();
    Tensors operands = convolution->inputs();
    if (problem.direction == Direction::weights_grad || !extend_epilogue(problem, operands, node, side)) continue;
    operands[1] = operands[1]->producer().input(0);
    return {emit_tuned(problem, operands, node.output()->type().static_shape())};
  }
  return {};
}

KernelTable convolution_kernels() { return kKernels; }

}  // namespace regraft::cpu
