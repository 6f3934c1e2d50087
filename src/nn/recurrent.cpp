#include "nn/recurrent.h"

#include "ops/control_flow.h"
#include "ops/list.h"
#include "ops/matmul.h"
#include "ops/shape.h"
#include "ops/slicing.h"

namespace regraft::ops {
namespace {

enum Input { kSequence, kInputWeights, kRecurrentWeights, kInputBias, kRecurrentBias, kHidden, kMemory, kPeepholes };

Tensor times_transposed(Tensor x, Tensor weights) { return matrix_product(x, weights, {.transpose_b = true}); }

/// A layer's loop. Whatever does not depend on the state is computed before it.
class Layer {
 public:
  explicit Layer(const OpArgs& op)
      : op_(op), how_(op.params<Recurrent>()), units_(dim_of(op.input(kRecurrentWeights), 1)) {
    const Tensor weights = op.input(kRecurrentWeights);
    // Unless a reset gate scales it, the recurrent bias can be added with the other one.
    const Tensor bias = resets_after() ? op.input(kInputBias) : op.input(kInputBias) + op.input(kRecurrentBias);
    projected_ = times_transposed(op.input(kSequence), op.input(kInputWeights)) + bias;
    if (how_.cell == RecurrentCell::gru && !how_.reset_after) {
      gate_weights_ = gates(weights, 0, 2, 0);
      candidate_weights_ = gates(weights, 2, 3, 0);
    }
    for (int i = 0; how_.has_peepholes && i < 3; ++i) peepholes_.push_back(gate(op.input(kPeepholes), i));
  }

  Tensors run() const {
    const Tensor steps = dim_of(projected_, 0);
    const Tensor lengths = how_.has_lengths ? expand_dims(op_.inputs().back(), {1}) : Tensor();
    Tensors variables{list_new(steps, projected_.dtype()), op_.input(kHidden)};
    if (how_.cell == RecurrentCell::lstm) variables.push_back(op_.input(kMemory));

    variables = repeat(steps, variables, [&](Tensor iteration, const Tensors& current) {
      const Tensor time = how_.reverse ? steps - 1 - iteration : iteration;
      const Tensors state(current.begin() + 1, current.end());
      Tensors next = step(take(projected_, time), state);
      Tensor output = next[0];
      if (lengths) {
        const Tensor running = time < lengths;
        output = where(running, output, 0);
        for (size_t i = 0; i < next.size(); ++i) next[i] = where(running, next[i], state[i]);
      }
      next.insert(next.begin(), list_set(current[0], time, output));
      return next;
    });
    variables[0] = list_stack(variables[0], shape_of(op_.input(kHidden)));
    return variables;
  }

 private:
  bool resets_after() const { return how_.cell == RecurrentCell::gru && how_.reset_after; }

  Tensor gates(Tensor x, int first, int end, int64_t axis = -1) const {
    return slice(x, {first * units_}, {end * units_}, {axis});
  }
  Tensor gate(Tensor x, int index) const { return gates(x, index, index + 1); }
  Tensor bounded(Tensor x) const { return how_.clip ? clip(x, -*how_.clip, *how_.clip) : x; }
  Tensor recurrent_product(Tensor hidden) const { return times_transposed(hidden, op_.input(kRecurrentWeights)); }

  Tensors step(Tensor input, const Tensors& state) const {
    switch (how_.cell) {
      case RecurrentCell::lstm: return lstm_step(input + recurrent_product(state[0]), state[1]);
      case RecurrentCell::gru: return {gru_step(input, state[0])};
      default: return {how_.candidate(bounded(input + recurrent_product(state[0])))};
    }
  }

  Tensor gru_step(Tensor input, Tensor hidden) const {
    const Tensor product = resets_after() ? recurrent_product(hidden) + op_.input(kRecurrentBias)
                                          : times_transposed(hidden, gate_weights_);
    const Tensor update = how_.gate(bounded(gate(input, 0) + gate(product, 0)));
    const Tensor reset = how_.gate(bounded(gate(input, 1) + gate(product, 1)));
    const Tensor recalled =
        resets_after() ? reset * gate(product, 2) : times_transposed(reset * hidden, candidate_weights_);
    const Tensor candidate = how_.candidate(bounded(gate(input, 2) + recalled));
    return candidate + update * (hidden - candidate);
  }

  Tensors lstm_step(Tensor total, Tensor memory) const {
    const auto opening = [&](int index, Tensor seen) {
      return how_.gate(
          bounded(peepholes_.empty() ? gate(total, index) : gate(total, index) + peepholes_[index] * seen));
    };
    const Tensor admit = opening(0, memory);
    const Tensor keep = how_.coupled_gates ? 1 - admit : opening(2, memory);
    const Tensor next = keep * memory + admit * how_.candidate(bounded(gate(total, 3)));
    return {opening(1, next) * how_.output(next), next};
  }

  const OpArgs& op_;
  const Recurrent& how_;
  Tensor units_;
  Tensor projected_;
  Tensor gate_weights_;
  Tensor candidate_weights_;
  Tensors peepholes_;
};

Types infer_recurrent(const InferArgs& op) {
  const auto& how = op.params<Recurrent>();
  const Type& x = op.input(kSequence);
  expect_float(x);
  if (x.rank() != 3) fail("expected a sequence of shape [steps, batch, features], got {}", x);
  const Dim units = op.input(kRecurrentWeights).dim(-1);
  const Dim rows = units * gate_count(how.cell);
  const auto expect = [&](int input, const char* what, const Type& expected) {
    if (!compatible(op.input(input), expected)) fail("expected {} of type {}, got {}", what, expected, op.input(input));
  };
  const Type state{x.dtype, Dims{x.dim(1), units}};
  expect(kInputWeights, "input weights", {x.dtype, Dims{rows, x.dim(2)}});
  expect(kRecurrentWeights, "recurrent weights", {x.dtype, Dims{rows, units}});
  expect(kInputBias, "an input bias", {x.dtype, Dims{rows}});
  expect(kRecurrentBias, "a recurrent bias", {x.dtype, Dims{rows}});
  expect(kHidden, "an initial state", state);
  if (how.has_peepholes) expect(kPeepholes, "peepholes", {x.dtype, Dims{3 * units}});
  if (how.has_lengths) expect(op.count() - 1, "sequence lengths", {DType::int64, Dims{x.dim(1)}});

  Types outputs{{x.dtype, Dims{x.dim(0), x.dim(1), units}}, state};
  if (how.cell == RecurrentCell::lstm) {
    expect(kMemory, "an initial memory", state);
    outputs.push_back(state);
  }
  return outputs;
}

std::string to_string(const Activation& activation) {
  constexpr const char* kNames[] = {"sigmoid",     "tanh",         "relu",       "softsign",
                                    "softplus",    "affine",       "leaky_relu", "thresholded_relu",
                                    "scaled_tanh", "hard_sigmoid", "elu"};
  const std::string name = kNames[static_cast<int>(activation.kind)];
  return activation.kind < Activation::Kind::affine ? name
                                                    : text("{}({}, {})", name, activation.alpha, activation.beta);
}

}  // namespace

Tensor Activation::operator()(Tensor x) const {
  switch (kind) {
    case Kind::sigmoid: return sigmoid(x);
    case Kind::tanh: return tanh(x);
    case Kind::relu: return relu(x);
    case Kind::softsign: return x / (1 + abs(x));
    case Kind::softplus: return softplus(x);
    case Kind::affine: return alpha * x + beta;
    case Kind::leaky_relu: return where(x > 0, x, alpha * x);
    case Kind::thresholded_relu: return where(x > alpha, x, 0);
    case Kind::scaled_tanh: return alpha * tanh(beta * x);
    case Kind::hard_sigmoid: return clip(alpha * x + beta, 0, 1);
    // The inner choice keeps an overflow on the side that is not taken out of the gradient.
    default: return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)));
  }
}

int64_t gate_count(RecurrentCell cell) {
  constexpr int64_t kCounts[] = {1, 3, 4};
  return kCounts[static_cast<int>(cell)];
}

Attributes Recurrent::describe() const {
  constexpr const char* kCells[] = {"simple", "gru", "lstm"};
  Attributes attributes{{"cell", std::string(kCells[static_cast<int>(cell)])},
                        {"reverse", reverse},
                        {"activations", std::vector{to_string(gate), to_string(candidate), to_string(output)}},
                        {"reset_after", reset_after},
                        {"coupled_gates", coupled_gates},
                        {"has_peepholes", has_peepholes},
                        {"has_lengths", has_lengths}};
  if (clip) attributes.emplace("clip", *clip);
  return attributes;
}

constinit const OpDef recurrent_op{
    .name = "recurrent",
    .infer = infer_recurrent,
    .decompose = [](const OpArgs& op) { return Layer(op).run(); },
};

RecurrentOutputs recurrent(RecurrentInputs inputs, Recurrent how) {
  ir::Graph& graph = graph_of(inputs.x);
  const bool is_lstm = how.cell == RecurrentCell::lstm;
  if (!is_lstm && (inputs.memory || inputs.peepholes)) fail("only an LSTM has a memory and peepholes");
  how.has_peepholes = static_cast<bool>(inputs.peepholes);
  how.has_lengths = static_cast<bool>(inputs.lengths);

  const auto or_zeros = [&](Tensor given, const Sizes& shape) {
    return given ? given : full(graph, shape, 0, inputs.x.dtype());
  };
  const Sizes bias_shape{dim_of(inputs.recurrent_weights, 0)};
  const Sizes state_shape{dim_of(inputs.x, 1), dim_of(inputs.recurrent_weights, 1)};
  Tensors operands{inputs.x,
                   inputs.input_weights,
                   inputs.recurrent_weights,
                   or_zeros(inputs.input_bias, bias_shape),
                   or_zeros(inputs.recurrent_bias, bias_shape),
                   or_zeros(inputs.hidden, state_shape)};
  if (is_lstm) operands.push_back(or_zeros(inputs.memory, state_shape));
  if (inputs.peepholes) operands.push_back(inputs.peepholes);
  if (inputs.lengths) operands.push_back(to_indices(graph, inputs.lengths));

  const Tensors outputs = emit_many(graph, recurrent_op, operands, how);
  return {outputs[0], outputs[1], is_lstm ? outputs[2] : Tensor()};
}

}  // namespace regraft::ops
