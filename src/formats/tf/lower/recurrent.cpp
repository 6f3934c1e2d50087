// The fused recurrent cells of `tf.contrib.rnn`, which give every gate as an output, and cuDNN's layers.
#include <algorithm>
#include <utility>

#include "formats/tf/lower/common.h"

namespace regraft::tf {
namespace {

using namespace ops;

double cell_limit(const TfNode& n) { return n.attr("cell_clip", n.op().ends_with("V2") ? 0.0 : 3.0); }

/// Where the gates of the core cell lie. The first version has the candidate before the forget gate.
Axes gate_order(const TfNode& n) { return n.op().ends_with("V2") ? Axes{0, 3, 1, 2} : Axes{0, 3, 2, 1}; }
double forget_bias(const TfNode& n) { return n.op().ends_with("V2") ? 0 : n.attr("forget_bias", 1.0); }

/// The node's last five inputs are the weights, three peepholes and the bias.
Tensors lstm_step(const TfNode& n, Tensor x, Tensor memory, Tensor hidden) {
  const Tensors sums = split(matmul(concatenate({x, hidden}, 1), n.input(-5)) + n.input(-1), 4, 1);
  const Axes at = gate_order(n);
  CellStep cell{.memory_clip = cell_limit(n)};
  if (n.attr("use_peephole", false)) cell.peepholes = {n.input(-4), n.input(-2), n.input(-3)};
  const auto [i, cs, f, o, ci, co, h] =
      cell.lstm({sums[0], sums[3], sums[at[2]] + forget_bias(n), sums[at[3]]}, memory);
  return {i, cs, f, o, ci, co, h};
}

Tensors lstm_cell(const TfNode& n) { return lstm_step(n, n.input(0), n.input(1), n.input(2)); }

/// The sequence of hidden states, from the core op that other formats have a layer for.
Tensor hidden_states(const TfNode& n, Tensor x) {
  const Tensor weights = reorder_gates(transpose(n.input(4), {1, 0}), gate_order(n));
  const Tensors biases = split(reorder_gates(n.input(8), gate_order(n)), 4);
  const Tensor peepholes = n.attr("use_peephole", false) ? concatenate({n.input(5), n.input(7), n.input(6)}) : Tensor();
  return recurrent({.x = x,
                    .input_weights = slice(weights, {0}, {dim_of(x, 2)}, {1}),
                    .recurrent_weights = slice(weights, {dim_of(x, 2)}, {kPastEnd}, {1}),
                    .input_bias = concatenate({biases[0], biases[1], biases[2] + forget_bias(n), biases[3]}),
                    .hidden = n.input(3),
                    .memory = n.input(2),
                    .peepholes = peepholes},
                   {.cell = RecurrentCell::lstm})
      .sequence;
}

/// Runs for as many steps as input 0 says, and gives zeros for the rest.
Tensors block_lstm(const TfNode& n) {
  const Tensor x = with_rank(n.input(1), 3, "the input");
  const Tensor steps = scalar_index(n.input(0));
  require(x, (steps >= 0) & (steps <= dim_of(x, 0)), "`seq_len_max` is out of range");
  const auto step = [&](const Tensors& state, const Tensors& rows) {
    const Tensors gates = lstm_step(n, rows[0], state[0], state[1]);
    return Scanned{{gates[1], gates[6]}, gates};
  };
  const Tensor taken = slice(x, {0}, {steps}, {0});
  Tensors outputs = scan(step, {n.input(2), n.input(3)}, {taken}).outputs;
  // The core op gives no other sequence, and does not clip the memory.
  const auto is_read = [](Tensor output) { return output->index() != 6 && !output->users().empty(); };
  if (cell_limit(n) <= 0 && std::ranges::none_of(n.source().outputs(), is_read)) outputs[6] = hidden_states(n, taken);
  for (Tensor& output : outputs) {
    output = reshape(pad(output, {0, 0, 0}, {dim_of(x, 0) - steps, 0, 0}), {dim_of(x, 0), shape_of(n.input(3))});
  }
  return outputs;
}

Tensors gru_cell(const TfNode& n) {
  const auto product = [&](Tensor hidden, int weights) {
    return matmul(concatenate({n.input(0), hidden}, 1), n.input(weights));
  };
  const Tensors sums = split(product(n.input(1), 2), 2, 1);
  const Tensors biases = split(n.input(4), 2);
  const auto [r, u, c, h] =
      CellStep().gru({biases[1], biases[0], n.input(5)}, n.input(1),
                     [&](int gate, Tensor hidden) { return gate < 2 ? sums[1 - gate] : product(hidden, 3); });
  return {r, u, c, h};
}

/// Hands out consecutive pieces of cuDNN's one vector of parameters, with their gates in the order of core cells.
class CudnnParameters {
 public:
  CudnnParameters(Tensor all, RecurrentCell cell, Tensor units) : all_(all), cell_(cell), units_(units) {}

  Tensor take_matrix(const Operand& columns) {
    const Tensor end = start_ + gate_count(cell_) * units_ * columns;
    const Tensor gates = reshape(slice(all_, {start_}, {end}, {0}), {gate_count(cell_), units_, columns});
    start_ = end;
    if (cell_ == RecurrentCell::simple) return squeeze(gates, {0});
    return merge_axes(take(gates, Array(cell_ == RecurrentCell::gru ? Axes{1, 0, 2} : Axes{0, 3, 1, 2})), 0, 2);
  }

  Tensor take_vector() { return squeeze(take_matrix(1), {1}); }

 private:
  Tensor all_;
  RecurrentCell cell_;
  Tensor units_;
  Operand start_ = 0;
};

Recurrent cudnn_cell(const TfNode& n) {
  if (n.attr("input_mode", "linear_input") != "linear_input" || n.attr("num_proj", 0) != 0) {
    unsupported("only cells with a linear input and without a projection are supported");
  }
  if (n.attr("is_training", true) && n.attr("dropout", 0.0) != 0)
    unsupported("dropout between layers is not supported");
  return n.choice<Recurrent>("rnn_mode",
                             {{"lstm", {.cell = RecurrentCell::lstm}},
                              {"gru", {.cell = RecurrentCell::gru, .reset_after = true}},
                              {"rnn_tanh", {.cell = RecurrentCell::simple}},
                              {"rnn_relu", {.cell = RecurrentCell::simple, .candidate = {Activation::Kind::relu}}}});
}

/// A stack of layers. The states are [layers * directions, batch, units], and all weights precede all biases.
Tensors cudnn_rnn(const TfNode& n) {
  Recurrent how = cudnn_cell(n);
  const bool has_memory = how.cell == RecurrentCell::lstm;
  const int64_t directions = n.attr("direction", "unidirectional") == "bidirectional" ? 2 : 1;
  const auto reordered = [&](Tensor x) { return n.attr("time_major", true) ? x : swapaxes(x, 0, 1); };
  Tensor x = reordered(with_rank(n.input(0), 3, "the input"));
  const Tensor hidden = reordered(with_rank(n.input(1), 3, "the hidden state"));
  const Tensor units = dim_of(hidden, 2);
  const int64_t count = constant_integer(dim_of(hidden, 0), "the number of layers");
  if (count == 0 || count % directions != 0) fail("{} states do not fit {} direction(s)", count, directions);

  CudnnParameters parameters(n.input(3), how.cell, units);
  std::vector<RecurrentInputs> layers(count);
  for (int64_t i = 0; i < count; ++i) {
    layers[i].input_weights = parameters.take_matrix(i < directions ? dim_of(x, 2) : directions * units);
    layers[i].recurrent_weights = parameters.take_matrix(units);
  }
  Tensors sequences;
  Tensors hiddens;
  Tensors memories;
  for (int64_t i = 0; i < count; ++i) {
    RecurrentInputs& layer = layers[i];
    layer.x = x;
    layer.input_bias = parameters.take_vector();
    layer.recurrent_bias = parameters.take_vector();
    layer.hidden = take(hidden, i);
    if (has_memory) layer.memory = take(reordered(n.input(2)), i);
    if (n.inputs().size() > 4) layer.lengths = n.input(4);
    how.reverse = i % directions == 1;
    const RecurrentOutputs result = recurrent(layer, how);
    sequences.push_back(result.sequence);
    hiddens.push_back(result.hidden);
    memories.push_back(result.memory);
    if (std::ssize(sequences) == directions) x = concatenate(to_operands(std::exchange(sequences, {})), 2);
  }
  const auto stacked = [&](const Tensors& states) { return reordered(stack(to_operands(states))); };
  // What follows the states is scratch space.
  Tensors outputs{reordered(x), stacked(hiddens),
                  has_memory ? stacked(memories) : full(n.graph(), Shape{}, 0, x.dtype()),
                  full(n.graph(), {0}, 0, x.dtype())};
  if (n.op() != "CudnnRNN") outputs.push_back(full(n.graph(), {0}, 0, DType::int8));
  return outputs;
}

constexpr std::string_view kCudnnOutputs = "output output_h output_c reserve_space host_reserved";
constexpr std::string_view kLstmOutputs = "i cs f o ci co h";

constexpr Lowering kRecurrent[] = {
    {"LSTMBlockCell", lstm_cell, kAllInputs, kLstmOutputs, "b_,bc,bc"},
    {"BlockLSTM BlockLSTMV2", block_lstm, kAllInputs, kLstmOutputs, ",_b_,bc,bc"},
    {"GRUBlockCell", gru_cell, kAllInputs, "r u c h", "b_,bc,_r,_c,r,c"},
    {"CudnnRNN", cudnn_rnn, kAllInputs, "output output_h output_c reserve_space"},
    {"CudnnRNNV2 CudnnRNNV3", cudnn_rnn, kAllInputs, kCudnnOutputs},
};

}  // namespace

Lowerings recurrent_lowerings() { return kRecurrent; }

}  // namespace regraft::tf
