#pragma once

#include <string>
#include <vector>

#include "formats/tflite/model.h"
#include "ir/node.h"

namespace regraft::tflite {

// The ops of nodes that are no operators of the file.
inline constexpr std::string_view kInputOp = "Input";
inline constexpr std::string_view kConstantOp = "Constant";
inline constexpr std::string_view kVariableOp = "Variable";
/// Passes an output on once the variables have been assigned.
inline constexpr std::string_view kOutputOp = "Output";

// After the name of a quantised tensor: the floats that it is rounded from, and those that it stands for.
inline constexpr std::string_view kUnquantizedSuffix = "/unquantized";
inline constexpr std::string_view kDequantizedSuffix = "/dequantized";

inline constexpr const char* kFusedActivation = "fused_activation_function";

/// An attribute of an op with a state: whether a run stores its new value.
inline constexpr const char* kStateful = "stateful";

/// The inputs that an op changes in place.
inline std::vector<size_t> state_inputs(std::string_view op) {
  if (op == "LSTM" || op == "UNIDIRECTIONAL_SEQUENCE_LSTM") return {18, 19};
  if (op == "RNN" || op == "UNIDIRECTIONAL_SEQUENCE_RNN" || op == "SVDF") return {4};
  if (op == "BIDIRECTIONAL_SEQUENCE_RNN") return {4, 8};
  if (op == "BIDIRECTIONAL_SEQUENCE_LSTM") return {35, 36, 37, 38};
  return {};
}

/// Starts the attributes that give the quantisation of such an input.
inline std::string state_prefix(size_t input) { return "state_" + std::to_string(input) + "_"; }

struct Record;

/// An output of a node as it was read. Unlike a Tensor, it is the same in every copy of the graph.
using Origin = std::pair<const Record*, int>;

/// What a node keeps from its file.
struct Record {
  std::vector<DType> dtypes = {};
  std::string obstacle = {};
  bool is_custom = false;
  /// For a stored tensor, an input, and the first output of an operator.
  const TensorInfo* tensor = nullptr;

  // As they were read, to tell whether the node has been edited.
  std::vector<Origin> inputs = {};
  Attributes attrs = {};
};

/// Null for a node of another dialect.
inline const Record* record_of(const ir::Node& node) {
  return node.dialect && node.dialect->name() == "tflite" ? static_cast<const Record*>(node.extra.get()) : nullptr;
}

inline Origin origin_of(Tensor tensor) {
  return tensor ? Origin(record_of(tensor->producer()), tensor->index()) : Origin();
}

}  // namespace regraft::tflite
