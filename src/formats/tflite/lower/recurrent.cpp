// The ops that keep a state in variable tensors. Each gives its own results, and then the new value of each of those.
#include "formats/tflite/lower/table.h"
#include "nn/all.h"
#include "nn/quantization.h"
#include "ops/state.h"

namespace regraft::tflite {
namespace {

using namespace ops;

/// A quantised op keeps its state as levels between the steps.
Tensor as_state(const TfliteNode& n, size_t input, Tensor x) {
  const std::string prefix = state_prefix(input);
  if (!n.has(prefix + "scale")) return x;
  const auto first = [&](const Array& values) { return take(constant(n.graph(), values.cast(DType::float32)), 0); };
  const Tensor scale = first(Array(n.attr<std::vector<double>>(prefix + "scale")));
  const Tensor zero_point = first(Array(n.attr<Shape>(prefix + "zero_point")));
  return dequantize({quantize(x / scale, zero_point, n.attr<DType>(prefix + "dtype")), scale, zero_point});
}

/// One that was made for a single example serves each of a batch.
Tensor initial_state(const TfliteNode& n, size_t input, Tensor batch, Tensor size) {
  return broadcast_to(reshape(n.input(input), {-1, size}), {batch, size});
}

/// A batch of examples in training is no stream.
Tensors with_state(const TfliteNode& n, Tensors results, const Tensors& state) {
  const bool stores = n.flag(kStateful) && !n.lowerer().training();
  if (stores && n.graph().cursor.region && n.graph().cursor.region != &n.graph())
    unsupported("a state cannot be kept inside a loop or a branch; set the attribute 'stateful' to false");
  const std::vector<size_t> inputs = state_inputs(n.source().op);
  for (size_t i = 0; stores && i < state.size(); ++i) {
    const ir::Node& leaf = n.source().input(inputs[i])->producer();
    const std::shared_ptr<Cell>& variable = leaf.cell;
    // A state that is fed is the caller's to carry.
    if (leaf.role == ir::Role::input) continue;
    if (!variable) unsupported("a state that several ops share cannot be kept; set the attribute 'stateful' to false");
    const Type stored = Type::of(variable->read());
    if (!compatible(stored.element_count(), state[i]->type().element_count()))
      fail("its state is {}, but would become {}; set its attribute 'stateful' to false", stored, state[i]->type());
    const Tensor next = reshape(state[i], stored.static_shape());
    keep_for_effect(emit_typed(n.graph(), {.def = &assign_op, .cell = variable}, {next}, {}));
  }
  results.insert(results.end(), state.begin(), state.end());
  return results;
}

/// Between the file's layout and [steps, batch, features].
Tensor steps_first(const TfliteNode& n, Tensor x) {
  if (!n.has("time_major")) return expand_dims(with_rank(x, 2, "the input"), {0});
  return n.flag("time_major") ? with_rank(x, 3, "the sequence") : swapaxes(with_rank(x, 3, "the sequence"), 0, 1);
}

Tensor as_in_file(const TfliteNode& n, Tensor y) { return n.has("time_major") ? steps_first(n, y) : squeeze(y, {0}); }

/// Where one direction has its operands.
struct Direction {
  size_t weights;
  size_t state;
  /// For the second sequence of a stacked bidirectional op.
  std::optional<size_t> auxiliary_weights = {};
};

/// The sequence, and the second one or null. Both have their steps first.
struct Sequences {
  Tensor x;
  Tensor auxiliary = {};
};

using RunCell = Scanned (*)(const TfliteNode&, const Direction&, const Sequences&);

/// The weights are those of the input, the recurrent ones and the bias.
Scanned run_rnn(const TfliteNode& n, const Direction& at, const Sequences& in) {
  const auto activation = fused_activation(n, true);
  const Tensor recurrent_weights = n.input(at.weights + 1);
  Tensor sums = affine(in.x, n.input(at.weights), n.input(at.weights + 2));
  if (in.auxiliary) sums = affine(in.auxiliary, n.input(at.auxiliary_weights.value_or(0)), sums);
  const auto step = [&](const Tensors& state, const Tensors& rows) -> Scanned {
    const Tensor hidden = as_state(n, at.state, activation(affine(state[0], recurrent_weights, rows[0])));
    return {{hidden}, {hidden}};
  };
  return scan(step, {initial_state(n, at.state, dim_of(in.x, 1), dim_of(recurrent_weights, 1))}, {sums});
}

Scanned run_lstm(const TfliteNode& n, const Direction& at, const Sequences& in) {
  // Each of these starts a run of inputs, for the input, forget, candidate and output gates. The candidate has no
  // peephole.
  const size_t input_weights = at.weights;
  const size_t recurrent = at.weights + 4;
  const size_t peepholes = at.weights + 8;
  const size_t biases = at.weights + 11;
  const size_t projection = at.weights + 15;
  constexpr size_t kLayerNorms = 20;
  if (n.has("kernel_type") && n.integer("kernel_type") != 0) unsupported("the basic kernel is not supported");
  if (n.has("diagonal_recurrent_tensors") && n.flag("diagonal_recurrent_tensors"))
    unsupported("diagonal recurrent weights are not supported");
  if (!at.auxiliary_weights && n.optional_input(kLayerNorms + 1))
    unsupported("an LSTM with layer normalisation is not supported");

  // Without an input gate, one minus the forget gate stands for it.
  const bool is_coupled = !n.optional_input(input_weights);
  const auto gate = [&](size_t first, size_t which) {
    return which == 0 && is_coupled ? -n.input(first + 1) : n.input(first + which);
  };
  const auto joined = [&](size_t first) {
    return concatenate({gate(first, 0), gate(first, 3), gate(first, 1), gate(first, 2)});
  };
  CellStep cell{.candidate = fused_activation(n, true), .memory_clip = n.number("cell_clip")};
  if (n.optional_input(peepholes + 1)) cell.peepholes = {gate(peepholes, 0), gate(peepholes, 2), gate(peepholes, 1)};

  const Tensor recurrent_weights = joined(recurrent);
  const auto step = [&](const Tensors& state, const Tensors& rows) -> Scanned {
    const CellStep::Lstm next = cell.lstm(split(affine(state[0], recurrent_weights, rows[0]), 4, 1), state[1]);
    Tensor hidden = next.hidden;
    if (n.optional_input(projection)) {
      hidden = affine(hidden, n.input(projection), n.optional_input(projection + 1));
      if (const double bound = n.number("proj_clip"); bound > 0) hidden = clip(hidden, -bound, bound);
    }
    hidden = as_state(n, at.state, hidden);
    return {{hidden, as_state(n, at.state + 1, next.memory)}, {hidden}};
  };
  Tensor sums = affine(in.x, joined(input_weights), joined(biases));
  if (in.auxiliary) sums = affine(in.auxiliary, joined(at.auxiliary_weights.value_or(0)), sums);
  const Tensor batch = dim_of(in.x, 1);
  return scan(step,
              {initial_state(n, at.state, batch, dim_of(recurrent_weights, 1)),
               initial_state(n, at.state + 1, batch, dim_of(n.input(recurrent + 1), 0))},
              {sums});
}

Tensors one_way(const TfliteNode& n, RunCell cell, const Direction& at) {
  const Scanned result = cell(n, at, {steps_first(n, n.input(0))});
  return with_state(n, {as_in_file(n, result.outputs[0])}, result.state);
}

/// A second sequence that has no weights of its own is what the backward direction reads.
Tensors both_ways(const TfliteNode& n, RunCell cell, const Direction& forward, const Direction& backward,
                  size_t second) {
  const Tensor x = steps_first(n, n.input(0));
  const Tensor other = n.optional_input(second) ? steps_first(n, n.input(second)) : Tensor();
  // The first of an LSTM's may be left out.
  const bool has_weights = static_cast<bool>(n.optional_input(second + 2));
  const bool adds_other = other && has_weights;
  Scanned ahead = cell(n, forward, {x, adds_other ? other : Tensor()});
  const Scanned back =
      cell(n, backward, {flip(other && !has_weights ? other : x, {0}), adds_other ? flip(other, {0}) : Tensor()});
  Tensors results{as_in_file(n, ahead.outputs[0]), as_in_file(n, flip(back.outputs[0], {0}))};
  if (n.flag("merge_outputs")) results = {concatenate({results[0], results[1]}, 2)};
  ahead.state.insert(ahead.state.end(), back.state.begin(), back.state.end());
  return with_state(n, results, ahead.state);
}

Tensors rnn(const TfliteNode& n) { return one_way(n, run_rnn, {1, 4}); }
Tensors lstm(const TfliteNode& n) { return one_way(n, run_lstm, {1, 18}); }
Tensors bidirectional_rnn(const TfliteNode& n) { return both_ways(n, run_rnn, {1, 4, 10}, {5, 8, 11}, 9); }
Tensors bidirectional_lstm(const TfliteNode& n) { return both_ways(n, run_lstm, {1, 35, 40}, {18, 37, 44}, 39); }

/// (x, filters over the features, filters over time, bias, state). The state has each feature filter's last results,
/// and a unit adds up `rank` pairs of filters.
Tensors svdf(const TfliteNode& n) {
  const Tensor x = with_rank(n.input(0), 2, "the input");
  const Tensor over_time = with_rank(n.input(2), 2, "the filters over time");
  const int64_t rank = n.integer("rank");
  if (rank < 1) fail("its rank is {}", rank);
  const Tensor batch = dim_of(x, 0);
  const Tensor past = reshape(initial_state(n, 4, batch, count_over(over_time, {0, 1})), {batch, shape_of(over_time)});
  const Tensor latest = as_state(n, 4, affine(x, n.input(1), {}));
  const Tensor memory = concatenate({slice(past, {1}, {kPastEnd}, {2}), expand_dims(latest, {2})}, 2);
  const Tensor sums = sum(reshape(memory * over_time, {batch, -1, rank * dim_of(over_time, 1)}), {2});
  return with_state(n, {fused_activation(n, true)(add_bias(sums, n.optional_input(3)))}, {merge_axes(memory, 1, 3)});
}

constexpr Lowering kRecurrent[] = {
    {"RNN UNIDIRECTIONAL_SEQUENCE_RNN", rnn, kAllInputs, {1, 2, 3}, {}, true},
    {"LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", lstm, kAllInputs, Operands::from(1), {}, true},
    {"BIDIRECTIONAL_SEQUENCE_RNN", bidirectional_rnn, kAllInputs, Operands::from(1), {}, true},
    {"BIDIRECTIONAL_SEQUENCE_LSTM", bidirectional_lstm, kAllInputs, Operands::from(1), {}, true},
    {"SVDF", svdf, kAllInputs, {1, 2, 3}, {}, true},
};

}  // namespace

Lowerings recurrent_lowerings() { return kRecurrent; }

}  // namespace regraft::tflite
