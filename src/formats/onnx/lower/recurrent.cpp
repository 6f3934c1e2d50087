#include <algorithm>
#include <cctype>

#include "formats/onnx/activations.h"
#include "formats/onnx/lower/table.h"
#include "nn/all.h"
#include "nn/quantization.h"

namespace regraft::onnx {
namespace {

using namespace ops;

enum RecurrentInput { kX, kW, kR, kBias, kLengths, kHidden, kMemory, kPeepholes };

/// Those of all directions. Each that has an alpha or a beta takes the next from that list.
std::vector<Activation> activations_of(const OnnxNode& n) {
  const std::vector<double> alphas = n.floats("activation_alpha");
  const std::vector<double> betas = n.floats("activation_beta");
  if (!n.has("activations")) return {};
  auto alpha = alphas.begin();
  auto beta = betas.begin();
  std::vector<Activation> activations;
  for (const std::string& name : n.attr<std::vector<std::string>>("activations")) {
    const auto* found = std::ranges::find_if(kNamedActivations, [&](const NamedActivation& candidate) {
      return std::ranges::equal(name, candidate.name,
                                [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); });
    });
    if (found == std::end(kNamedActivations)) unsupported("the activation {} is not supported", quote(name));
    Activation& activation = activations.emplace_back(found->activation);
    if (found->parameter_count > 0 && alpha != alphas.end()) activation.alpha = *alpha++;
    if (found->parameter_count > 1 && beta != betas.end()) activation.beta = *beta++;
  }
  return activations;
}

/// The settings of each direction.
std::vector<Recurrent> directions_of(const OnnxNode& n, RecurrentCell cell) {
  Recurrent common{cell};
  if (n.has("clip")) common.clip = n.attr<double>("clip");
  if (cell == RecurrentCell::gru) common.reset_after = n.attr("linear_before_reset", 0) != 0;
  if (cell == RecurrentCell::lstm) common.coupled_gates = n.flag("input_forget");
  const auto reversed = n.choice<std::vector<bool>>(
      "direction", {{"forward", {false}}, {"reverse", {true}}, {"bidirectional", {false, true}}});

  const std::vector<Activation> activations = activations_of(n);
  auto next = activations.begin();
  const auto assign = [&](Activation& slot) {
    if (next == activations.end() && !activations.empty()) fail("the attribute 'activations' is too short");
    if (next != activations.end()) slot = *next++;
  };
  std::vector<Recurrent> directions;
  for (const bool reverse : reversed) {
    Recurrent& how = directions.emplace_back(common);
    how.reverse = reverse;
    if (cell != RecurrentCell::simple) assign(how.gate);
    assign(how.candidate);
    if (cell == RecurrentCell::lstm) assign(how.output);
  }
  return directions;
}

Tensors recurrent_layer(const OnnxNode& n, RecurrentCell cell, Tensor x, Tensor input_weights,
                        Tensor recurrent_weights) {
  n.ignore("output_sequence");  // Only says whether the first output may be omitted.
  const bool batch_first = n.flag("layout");
  const auto time_first = [&](Tensor x) { return batch_first ? swapaxes(x, 0, 1) : x; };
  const std::vector<Recurrent> directions = directions_of(n, cell);
  const Type& weights = recurrent_weights->type();
  merge_dims(weights.dim(0), directions.size(), "the numbers of directions and of weight matrices");
  if (n.has("hidden_size")) merge_dims(weights.dim(-1), n.attr<int64_t>("hidden_size"), "hidden_size and the weights");

  std::vector<Operand> sequences;
  std::vector<Operand> hiddens;
  std::vector<Operand> memories;
  for (size_t direction = 0; direction < directions.size(); ++direction) {
    const auto part = [&](RecurrentInput input, int64_t axis = 0) {
      return n.optional_input(input) ? take(n.input(input), direction, axis) : Tensor();
    };
    const Tensors biases = n.optional_input(kBias) ? split(part(kBias), 2) : Tensors(2);
    const RecurrentOutputs outputs = recurrent({.x = time_first(x),
                                                .input_weights = take(input_weights, direction),
                                                .recurrent_weights = take(recurrent_weights, direction),
                                                .input_bias = biases[0],
                                                .recurrent_bias = biases[1],
                                                .hidden = part(kHidden, batch_first),
                                                .memory = part(kMemory, batch_first),
                                                .peepholes = part(kPeepholes),
                                                .lengths = n.optional_input(kLengths)},
                                               directions[direction]);
    sequences.emplace_back(time_first(outputs.sequence));
    hiddens.emplace_back(outputs.hidden);
    if (outputs.memory) memories.emplace_back(outputs.memory);
  }
  return {stack(sequences, batch_first ? 2 : 1), stack(hiddens, batch_first),
          memories.empty() ? Tensor() : stack(memories, batch_first)};
}

template <RecurrentCell Cell>
Tensors layer(const OnnxNode& n) {
  return recurrent_layer(n, Cell, n.input(kX), n.input(kW), n.input(kR));
}

/// The gates are the weights' columns, whose scales and zero points come last. onnxruntime rounds the state too, over
/// whichever rows a thread has.
Tensors quantized_lstm(const OnnxNode& n) {
  const auto weights_at = [&](size_t input, size_t scale) {
    const auto spread = [&](size_t part) { return extend_to_rank(n.input(part), 3); };
    return (as(swapaxes(n.input(input), 1, 2), DType::float32) - spread(scale + 1)) * spread(scale);
  };
  return recurrent_layer(n, RecurrentCell::lstm, dequantize(quantize_dynamically(n.input(kX))),
                         weights_at(kW, kPeepholes + 1), weights_at(kR, kPeepholes + 3));
}

constexpr Operands kWeights = {kW, kR, kBias, kPeepholes};

constexpr Lowering kRecurrentOps[] = {
    {"RNN", 1, layer<RecurrentCell::simple>, kAllInputs, kWeights, ",d__,d__,d_"},
    {"GRU", 1, layer<RecurrentCell::gru>, kAllInputs, kWeights, ",d__,d__,d_"},
    {"LSTM", 1, layer<RecurrentCell::lstm>, kAllInputs, kWeights, ",d__,d__,d_,,*,*,d_"},
    {"com.microsoft.DynamicQuantizeLSTM", 1, quantized_lstm, kAllInputs, {kBias, kPeepholes}, ",d__,d__,d_,,*,*,d_"},
};

}  // namespace

Lowerings recurrent_lowerings() { return kRecurrentOps; }

}  // namespace regraft::onnx
