#include "formats/tf/lower/keras_layers.h"

#include <algorithm>

#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "nn/all.h"

namespace regraft::tf {
namespace {

using namespace ops;

struct Mark {
  RecurrentCell cell;
  bool is_time_major;
  bool goes_backwards;
};

std::optional<Mark> mark_of(const ir::Node& call) {
  const auto& functions = model_of(call).meta_graph->graph_def().library().function();
  const auto function = std::ranges::find(functions, attribute_or(call, "f", call.op),
                                          [](const proto::FunctionDef& each) { return each.signature().name(); });
  if (function == functions.end()) return std::nullopt;
  const auto& attrs = function->attr();
  for (const char* name : {"api_implements", "api_preferred_device", "time_major", "go_backwards"}) {
    if (!attrs.contains(name)) return std::nullopt;
  }
  const std::string& layer = attrs.at("api_implements").s();
  // The function of a backward pass has the same marks.
  if (attrs.contains("forward_function_name") || (!layer.starts_with("lstm_") && !layer.starts_with("gru_")))
    return std::nullopt;
  return Mark{layer.starts_with("lstm_") ? RecurrentCell::lstm : RecurrentCell::gru, attrs.at("time_major").b(),
              attrs.at("go_backwards").b()};
}

/// Without `return_sequences`, the function's sequence is only the last step.
bool stacks_one_step(const ir::Graph& function) {
  return std::ranges::any_of(function.nodes(), [](const ir::Node* node) {
    return is_op(*node, "TensorListStack") && attribute_or<int64_t>(*node, "num_elements", -1) == 1;
  });
}

}  // namespace

/// The function takes the sequence, the states, two kernels and a bias. It gives the last output, the sequence, the
/// states, and things for TensorFlow's own use. One that also takes a mask is left to its loop.
Tensors lower_marked_layer(const ir::Node& call, const Tensors& inputs) {
  const std::optional<Mark> mark = inputs.size() == 5 || inputs.size() == 6 ? mark_of(call) : std::nullopt;
  if (!mark) return {};
  const bool is_lstm = mark->cell == RecurrentCell::lstm;
  const size_t states = is_lstm ? 2 : 1;
  if (inputs.size() != states + 4 || call.output_count() < states + 2) return {};
  for (size_t i = 0; i < call.output_count(); ++i) {
    const bool is_given = i == 1 ? !stacks_one_step(call.region()) : i < states + 2;
    if (!is_given && !call.output(i)->users().empty()) return {};
  }

  const auto time_first = [&](Tensor steps) { return mark->is_time_major ? steps : swapaxes(steps, 0, 1); };
  RecurrentInputs layer =
      with_keras_weights(mark->cell, time_first(inputs[0]), inputs[states + 1], inputs[states + 2], inputs.back());
  layer.hidden = inputs[1];
  if (is_lstm) layer.memory = inputs[2];
  const RecurrentOutputs outputs =
      recurrent(layer, {.cell = mark->cell, .reverse = mark->goes_backwards, .reset_after = !is_lstm});
  // Keras gives the steps in the order in which it made them.
  const Tensor sequence = mark->goes_backwards ? flip(outputs.sequence, {0}) : outputs.sequence;
  return {outputs.hidden, time_first(sequence), outputs.hidden, outputs.memory};
}

}  // namespace regraft::tf
