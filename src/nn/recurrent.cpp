#include "nn/recurrent.h"

#include "ops/control_flow.h"
#include "ops/list.h"
#include "ops/matmul.h"
#include "ops/reduction.h"
#include "ops/shape.h"
#include "ops/slicing.h"

namespace regraft::ops {
namespace {

enum RecurrentInput {
  kSequence,
  kInputWeights,
  kRecurrentWeights,
  kInputBias,
  kRecurrentBias,
  kHidden,
  kMemory,
  kPeepholes
};

Tensor times_transposed(Tensor x, Tensor weights) { return matrix_product(x, weights, {.transpose_b = true}); }

/// A layer's loop. Whatever does not depend on the state is computed before it.
class RecurrentLoop {
 public:
  explicit RecurrentLoop(const OpArgs& op)
      : op_(op), how_(op.params<Recurrent>()), units_(dim_of(op.input(kRecurrentWeights), 1)) {
    const Tensor weights = op.input(kRecurrentWeights);
    // Unless a reset gate scales it, the recurrent bias can be added with the other one.
    const Tensor bias = resets_after() ? op.input(kInputBias) : op.input(kInputBias) + op.input(kRecurrentBias);
    projected_ = times_transposed(op.input(kSequence), op.input(kInputWeights)) + bias;
    if (how_.cell == RecurrentCell::gru && !how_.reset_after) {
      gate_weights_ = gates(weights, 0, 2, 0);
      candidate_weights_ = gates(weights, 2, 3, 0);
    }
    const auto bounded = [limit = how_.clip](Activation activation) {
      return [=](Tensor x) { return activation(limit ? clip(x, -*limit, *limit) : x); };
    };
    cell_ = {bounded(how_.gate), bounded(how_.candidate), how_.output, how_.reset_after, how_.coupled_gates};
    if (how_.has_peepholes) cell_.peepholes = first_gates(op.input(kPeepholes), 3);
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
  Tensors first_gates(Tensor x, int count) const {
    Tensors each;
    for (int i = 0; i < count; ++i) each.push_back(gates(x, i, i + 1));
    return each;
  }

  Tensors step(Tensor input, const Tensors& state) const {
    Tensor product = times_transposed(state[0], gate_weights_ ? gate_weights_ : op_.input(kRecurrentWeights));
    if (how_.cell == RecurrentCell::simple) return {cell_.candidate(input + product)};
    if (how_.cell == RecurrentCell::lstm) {
      const CellStep::Lstm next = cell_.lstm(first_gates(input + product, 4), state[1]);
      return {next.hidden, next.memory};
    }
    if (resets_after()) product = product + op_.input(kRecurrentBias);
    const auto recall = [&](int gate, Tensor hidden) {
      return gate == 2 && !resets_after() ? times_transposed(hidden, candidate_weights_)
                                          : gates(product, gate, gate + 1);
    };
    return {cell_.gru(first_gates(input, 3), state[0], recall).hidden};
  }

  const OpArgs& op_;
  const Recurrent& how_;
  Tensor units_;
  Tensor projected_;
  Tensor gate_weights_;
  Tensor candidate_weights_;
  CellStep cell_;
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

/// `x[steps[t, b], b]`.
Tensor take_steps(Tensor x, Tensor steps) {
  return take(merge_axes(x, 0, 2), steps * dim_of(x, 1) + iota(dim_of(x, 1)));
}

}  // namespace

CellStep::Lstm CellStep::lstm(const Tensors& sums, Tensor memory) const {
  const auto opening = [&](int i, Tensor seen) {
    return gate(peepholes.empty() ? sums[i] : sums[i] + peepholes[i] * seen);
  };
  Lstm next;
  next.input_gate = opening(0, memory);
  next.candidate = candidate(sums[3]);
  next.forget_gate = coupled_gates ? 1 - next.input_gate : opening(2, memory);
  next.memory = next.forget_gate * memory + next.input_gate * next.candidate;
  if (memory_clip > 0) next.memory = clip(next.memory, -memory_clip, memory_clip);
  next.output_gate = opening(1, next.memory);
  next.activated_memory = output(next.memory);
  next.hidden = next.output_gate * next.activated_memory;
  return next;
}

CellStep::Gru CellStep::gru(const Tensors& inputs, Tensor hidden,
                            const std::function<Tensor(int, Tensor)>& recall) const {
  const Tensor update = gate(inputs[0] + recall(0, hidden));
  const Tensor reset = gate(inputs[1] + recall(1, hidden));
  const Tensor proposed = candidate(inputs[2] + (reset_after ? reset * recall(2, hidden) : recall(2, reset * hidden)));
  return {reset, update, proposed, proposed + update * (hidden - proposed)};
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
    .decompose = [](const OpArgs& op) { return RecurrentLoop(op).run(); },
};

RecurrentOutputs recurrent(RecurrentInputs inputs, Recurrent how) {
  if (const Tensor mask = std::exchange(inputs.mask, {})) {
    // The op knows only lengths, while a mask may have holes. So the steps that count are first moved to the front.
    const Tensor seen = running_sum(cast(mask, DType::int64), 0, false, std::exchange(how.reverse, false));
    inputs.x = take_steps(inputs.x, argsort(where(mask, seen, dim_of(seen, 0) + 1), 0));
    inputs.lengths = sum(mask, {0});
    const auto [sequence, hidden, memory] = recurrent(inputs, how);
    return {take_steps(sequence, maximum(seen - 1, 0)), hidden, memory};
  }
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

Tensor reorder_gates(Tensor rows, const Axes& order) {
  const Tensor places = reshape(iota(dim_of(rows, 0)), {std::ssize(order), -1});
  return take(rows, reshape(take(places, Array(order)), {-1}));
}

RecurrentInputs with_keras_weights(RecurrentCell cell, Tensor x, Tensor kernel, Tensor recurrent_kernel, Tensor bias) {
  // An LSTM's are the input, forget, candidate and output gates.
  const auto in_order = [&](Tensor rows) {
    return rows && cell == RecurrentCell::lstm ? reorder_gates(rows, {0, 3, 1, 2}) : rows;
  };
  const bool has_two = bias && bias.rank() == 2;
  return {x, in_order(transpose(kernel, {1, 0})), in_order(transpose(recurrent_kernel, {1, 0})),
          in_order(has_two ? take(bias, 0) : bias), has_two ? take(bias, 1) : Tensor()};
}

}  // namespace regraft::ops
