#pragma once

#include "nn/activation.h"

// Recurrent layers, each running in one direction. They are composites whose decomposition is a loop.
namespace regraft::ops {

/// The inputs are those of RecurrentInputs that are present, in its order; the outputs are RecurrentOutputs.
extern const OpDef recurrent_op;

/// The kind of cell, which also says how the rows of the weights are grouped into gates.
enum class RecurrentCell : uint8_t {
  simple,
  gru,   ///< update, reset, candidate
  lstm,  ///< input, output, forget, candidate
};

int64_t gate_count(RecurrentCell cell);

struct Recurrent {
  RecurrentCell cell;
  bool reverse = false;
  Activation gate = {Activation::Kind::sigmoid};
  /// Also the one activation of a simple cell.
  Activation candidate = {Activation::Kind::tanh};
  /// What an LSTM applies to its memory to get its output.
  Activation output = {Activation::Kind::tanh};
  /// Bounds the inputs of `gate` and `candidate`.
  std::optional<double> clip = {};
  /// A GRU applies its reset gate after the recurrent product, not before it.
  bool reset_after = false;
  /// An LSTM's forget gate is one minus its input gate.
  bool coupled_gates = false;

  // Set by the builder.
  bool has_peepholes = false;
  bool has_lengths = false;

  bool operator==(const Recurrent&) const = default;
  Attributes describe() const;
};

struct RecurrentInputs {
  Tensor x;                  ///< [steps, batch, features]
  Tensor input_weights;      ///< [gates * units, features]
  Tensor recurrent_weights;  ///< [gates * units, units]
  Tensor input_bias = {};    ///< [gates * units]; zeros by default, like the next three
  Tensor recurrent_bias = {};
  Tensor hidden = {};     ///< [batch, units]
  Tensor memory = {};     ///< [batch, units], for an LSTM
  Tensor peepholes = {};  ///< [3 * units], for an LSTM's input, output and forget gates
  /// [batch] integers. Steps past a sequence's length give zeros and leave its state alone.
  Tensor lengths = {};
  /// [steps, batch] booleans, in place of lengths. A masked step repeats the one before it, and is unspecified if none
  /// has counted yet.
  Tensor mask = {};
};

struct RecurrentOutputs {
  Tensor sequence;  ///< [steps, batch, units]
  Tensor hidden;
  Tensor memory;  ///< Null unless the cell is an LSTM.
};

RecurrentOutputs recurrent(RecurrentInputs inputs, Recurrent how);

/// Puts the gates along the first axis in this order.
Tensor reorder_gates(Tensor rows, const Axes& order);
/// From Keras's kernels, whose gates are columns, and its bias, which may be null or have a second, recurrent row.
RecurrentInputs with_keras_weights(RecurrentCell cell, Tensor x, Tensor kernel, Tensor recurrent_kernel, Tensor bias);

/// One step of a cell, whatever products feed its gates.
struct CellStep {
  struct Lstm {
    Tensor input_gate, memory, forget_gate, output_gate, candidate, activated_memory, hidden;
  };
  struct Gru {
    Tensor reset_gate, update_gate, candidate, hidden;
  };

  /// `sums` has what arrives at each gate.
  Lstm lstm(const Tensors& sums, Tensor memory) const;
  /// `inputs` has what the sequence gives each gate, and `recall(gate, hidden)` what a state does.
  Gru gru(const Tensors& inputs, Tensor hidden, const std::function<Tensor(int, Tensor)>& recall) const;

  // As in Recurrent.
  std::function<Tensor(Tensor)> gate = sigmoid;
  std::function<Tensor(Tensor)> candidate = Activation{Activation::Kind::tanh};
  std::function<Tensor(Tensor)> output = candidate;
  bool reset_after = false;
  bool coupled_gates = false;
  Tensors peepholes = {};
  /// Bounds an LSTM's memory, if it is above 0.
  double memory_clip = 0;
};

}  // namespace regraft::ops
