#pragma once

#include "ops/builder.h"

// Recurrent layers, each running in one direction. They are composites whose decomposition is a loop.
namespace regraft::ops {

/// The inputs are those of RecurrentInputs that are present, in its order; the outputs are RecurrentOutputs.
extern const OpDef recurrent_op;

/// An elementwise function that a recurrent layer may be set up with.
struct Activation {
  enum class Kind : uint8_t {
    sigmoid,
    tanh,
    relu,
    softsign,
    softplus,
    affine,            ///< alpha * x + beta
    leaky_relu,        ///< x above zero, else alpha * x
    thresholded_relu,  ///< x above alpha, else 0
    scaled_tanh,       ///< alpha * tanh(beta * x)
    hard_sigmoid,      ///< alpha * x + beta, clipped to [0, 1]
    elu,               ///< x above zero, else alpha * (exp(x) - 1)
  };
  Kind kind;
  double alpha = 0;
  double beta = 0;

  bool operator==(const Activation&) const = default;
  Tensor operator()(Tensor x) const;
};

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
};

struct RecurrentOutputs {
  Tensor sequence;  ///< [steps, batch, units]
  Tensor hidden;
  Tensor memory;  ///< Null unless the cell is an LSTM.
};

RecurrentOutputs recurrent(RecurrentInputs inputs, Recurrent how);

}  // namespace regraft::ops
