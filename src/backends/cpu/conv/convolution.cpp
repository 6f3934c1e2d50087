#include <algorithm>
#include <cstring>
#include <utility>

#include "array/index_math.h"
#include "backends/cpu/conv/method.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/parallel.h"
#include "ops/elementwise.h"
#include "passes/layout_movement.h"
#include "passes/patterns.h"
#include "passes/precision.h"

namespace regraft::cpu {
namespace {

/// A node of its own, so that it runs only when the weights change.
constinit const OpDef pack_weights_op{.name = "pack_weights"};

/// Those that give the same bytes are equal, so that programs for images of all sizes share one packed copy.
struct WeightPacking {
  bool operator==(const WeightPacking& other) const { return key() == other.key() && form == other.form; }
  Attributes describe() const { return {{"method", std::string(problem.method->name)}}; }
  std::tuple<const ConvolutionMethod*, Direction, const Shape&, int64_t> key() const {
    return {problem.method, problem.direction, problem.weights, problem.groups};
  }

  ConvolutionProblem problem;
  Params form;
};

/// For float32, in order of preference. The last suits all problems, of any dtype.
constexpr const ConvolutionMethod* kMethods[] = {&depthwise_method, &winograd_method, &onednn_method, &pointwise_method,
                                                 &implicit_method};

Shape spatial(const Shape& shape) { return {shape.begin() + 2, shape.end()}; }

ConvolutionProblem problem_of(const OpDef& op, const ops::Convolution& how, DType dtype, const Shape& first,
                              const Shape& second, const Shape& result) {
  ConvolutionProblem problem{Direction::forward, first, second, result};
  if (&op == &ops::conv_input_grad_op) problem = {Direction::input_grad, result, second, first};
  if (&op == &ops::conv_weights_grad_op) problem = {Direction::weights_grad, first, result, second};
  problem.window = how.window.resolved(spatial(problem.x), spatial(problem.weights));
  problem.groups = how.groups;
  problem.dtype = dtype;
  problem.x_layout = problem.y_layout = Layout::plain(static_cast<int>(result.size()));
  return problem;
}

bool has_terms(const ConvolutionProblem& problem) {
  return element_count(problem.x) > 0 && element_count(problem.y) > 0;
}

/// For a convolution that the layout pass has not seen, since its shapes were not known. It packs on every call.
Kernel make_convolution(const KernelRequest& request) {
  const ConvolutionProblem problem = problem_of(request.op, request.params<ops::Convolution>(), request.dtype(),
                                                request.shape(0), request.shape(1), request.output_shape());
  const auto element_bytes = static_cast<int64_t>(size_of(problem.dtype));
  if (!has_terms(problem)) {
    return {[bytes = element_count(request.output_shape()) * element_bytes](const Buffers& buffers) {
      std::memset(buffers.outputs[0], 0, bytes);
    }};
  }
  Kernel convolve = implicit_method.make_convolution(problem);
  if (problem.direction == Direction::weights_grad) return convolve;
  const int64_t packed_bytes = round_up(implicit_method.packed_weight_count(problem) * element_bytes, 64);
  const auto run = [=, pack = implicit_method.make_weight_packer(problem)](const Buffers& buffers) {
    pack.run({buffers.inputs + 1, &buffers.scratch, nullptr});
    const void* const inputs[] = {buffers.inputs[0], buffers.scratch};
    convolve.run({inputs, buffers.outputs, static_cast<std::byte*>(buffers.scratch) + packed_bytes});
  };
  return {run, packed_bytes + convolve.scratch_bytes};
}

const ConvolutionMethod* method_for(const ConvolutionProblem& problem) {
  if (problem.dtype != DType::float32) return &implicit_method;
  return *std::ranges::find_if(kMethods, [&](const auto* method) { return method->suits(problem); });
}

void split_into_rounds(ConvolutionProblem& problem) {
  const int64_t batch = problem.x[0];
  // In the units of `parallel_for`, between that of the plain sum and that of Winograd's algorithm.
  const int64_t image_cost = static_cast<int64_t>(problem.flops() / 32) / batch;
  int64_t images = std::min(batch, items_per_round(image_cost));
  while (batch % images != 0) --images;
  problem.rounds = batch / images;
  problem.x[0] = problem.y[0] = images;
}

Kernel in_rounds(const Kernel& kernel, const ConvolutionProblem& problem) {
  const bool sums = problem.direction == Direction::weights_grad;
  const bool forward = problem.direction == Direction::forward;
  const int64_t x = element_count(problem.x);
  const int64_t y = element_count(problem.y);
  const int64_t result = sums ? element_count(problem.weights) : forward ? y : x;
  // How far each operand moves in a round.
  Shape steps{sums || forward ? x : y, sums ? y : 0};
  if (problem.epilogue.bias) steps.push_back(0);
  if (problem.epilogue.addend) steps.push_back(result);
  if (problem.epilogue.relu_mask) steps.push_back(result);
  if (!sums && problem.method->also_reads_plain_weights) steps.push_back(0);
  const int64_t term_floats = sums ? round_up(result, 16) : 0;
  const auto run = [=](const Buffers& buffers) {
    auto* const term = static_cast<float*>(buffers.scratch);
    float* const total = buffers.out<float>();
    for (int64_t round = 0; round < problem.rounds; ++round) {
      allow_interrupt();
      const void* inputs[6];
      for (size_t i = 0; i < steps.size(); ++i) inputs[i] = buffers.in<float>(i) + round * steps[i];
      void* const output = sums && round > 0 ? term : total + round * result;
      kernel.run({inputs, &output, term + term_floats});
      if (sums && round > 0) std::transform(total, total + result, term, total, std::plus<>());
    }
  };
  return {run, sizeof(float) * term_floats + kernel.scratch_bytes};
}

Kernel make_tuned(const KernelRequest& request) {
  const auto& problem = request.params<ConvolutionProblem>();
  const Kernel kernel = problem.method->make_convolution(problem);
  return problem.rounds == 1 ? kernel : in_rounds(kernel, problem);
}

Kernel make_packer(const KernelRequest& request) {
  const auto& problem = request.params<WeightPacking>().problem;
  return problem.method->make_weight_packer(problem);
}

/// `operands` are the images and the plain weights, and then those of the epilogue.
Tensor emit_tuned(const ConvolutionProblem& problem, Tensors operands, const Shape& result) {
  if (problem.method->also_reads_plain_weights) operands.push_back(Tensor(operands[1]));
  const WeightPacking packing{problem, problem.method->packed_form ? problem.method->packed_form(problem) : Params()};
  operands[1] = emit_static(pack_weights_op, packing, {operands[1]}, {problem.method->packed_weight_count(problem)});
  return emit_static(tuned_conv_op, problem, operands, result);
}

/// Adds `node`, which reads a convolution as its operand `side`, to the epilogue. Returns whether it could.
bool extend_epilogue(ConvolutionProblem& problem, Tensors& operands, const ir::Node& node, size_t side) {
  Epilogue& epilogue = problem.epilogue;
  const ConvolutionMethod& method = *problem.method;
  const bool forward = problem.direction == Direction::forward;
  if (problem.dtype != DType::float32 || epilogue.has_nonlinearity()) return false;
  if (!node.is(ops::add_op)) {
    return method.has_epilogue && epilogue.add_nonlinearity(node, side, operands) &&
           (!epilogue.activation || (method.has_activation && forward));
  }
  const Tensor other = node.input(1 - side);
  if (method.has_epilogue && same_shape(other, node.output())) {
    operands.push_back(other);
    return !std::exchange(epilogue.addend, true);
  }
  if (!forward || !other->type().is_static()) return false;
  Shape channels(problem.y.size(), 1);
  channels[1] = problem.y[1];
  Shape shape = other->type().static_shape();
  shape.insert(shape.begin(), channels.size() - shape.size(), 1);
  operands.insert(operands.begin() + 2, other);
  return shape == problem.y_layout.physical_shape(channels) && !std::exchange(epilogue.bias, true);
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

void put_channels_last(ConvolutionProblem& problem) {
  problem.x_layout = problem.y_layout = Layout::channels_last(static_cast<int>(problem.x.size()));
}

Attributes ConvolutionProblem::describe() const {
  constexpr const char* kDirections[] = {"forward", "input_grad", "weights_grad"};
  Attributes attributes = window.describe();
  attributes.emplace("direction", std::string(kDirections[static_cast<int>(direction)]));
  attributes.emplace("method", std::string(method->name));
  attributes.emplace("weights", weights);
  return attributes;
}

double ConvolutionProblem::flops() const {
  return 2 * static_cast<double>(rounds * element_count(y)) *
         static_cast<double>(element_count({weights.begin() + 1, weights.end()}));
}

bool place_convolution(const ir::Node& node, Layouts& layouts) {
  if (!node.is(ops::conv_op) && !node.is(ops::conv_input_grad_op) && !node.is(ops::conv_weights_grad_op))
    return through_static_movement(node, layouts);
  const Types types{node.input(0)->type(), node.input(1)->type(), node.output()->type()};
  if (!std::ranges::all_of(types, &Type::is_static)) return false;
  ConvolutionProblem problem = problem_of(*node.def, node.params.as<ops::Convolution>(), types[0].dtype,
                                          types[0].static_shape(), types[1].static_shape(), types[2].static_shape());
  if (!has_terms(problem)) return false;
  problem.allows_bfloat16 = may_use_bfloat16(node);
  problem.method = method_for(problem);
  // That one has rounds of its own.
  if (problem.method != &implicit_method) split_into_rounds(problem);
  problem.x_layout = problem.y_layout = layouts.layout_of(node.input(0));
  if (problem.direction == Direction::weights_grad) problem.y_layout = layouts.layout_of(node.input(1));
  problem.method->choose_layouts(problem);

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
    operands.resize(2 + problem.epilogue.operand_count());
    if (problem.direction == Direction::weights_grad || !extend_epilogue(problem, operands, node, side)) continue;
    operands[1] = operands[1]->producer().input(0);
    return {emit_tuned(problem, operands, node.output()->type().static_shape())};
  }
  return {};
}

KernelTable convolution_kernels() { return kKernels; }

}  // namespace regraft::cpu
