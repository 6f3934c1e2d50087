// Saving over the bytes of a file, which keeps all in it that regraft does not know.
#include "formats/tflite/update.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include "formats/tflite/storage.h"
#include "ir/calls.h"
#include "ir/queries.h"
#include "regraft/message.h"

namespace regraft::tflite {
namespace {

bool has_declared_shape(const Type& type, const TensorInfo& tensor) {
  const auto agree = [](const Dim& size, int64_t declared) {
    return declared < 0 ? !size.is_static() : size == declared;
  };
  return type.shape && std::ranges::equal(*type.shape, tensor.shape, agree);
}

/// Going to another batch size and back leaves a reshape with a new constant, but its old result.
bool is_restated_shape(const ir::Node& node, size_t input) {
  return node.op == "RESHAPE" && input == 1 && node.input(1)->producer().role == ir::Role::constant &&
         node.output()->type().is_static() && has_declared_shape(node.output()->type(), *record_of(node)->tensor);
}

/// Whether the file has it as a variable. A checkpoint also makes state of a constant that was trained by name.
bool is_variable(const ir::Node& leaf) { return leaf.role == ir::Role::state && leaf.op == kVariableOp; }

/// The stored tensors, if every node that the outputs need is as it was read.
std::optional<ir::Nodes> leaves_if_unedited(const ir::Graph& graph, const TfliteDialect& file) {
  const auto is_same = [](const auto& now, const auto& then) {
    return now.first == then.first && origin_of(now.second) == then.second;
  };
  if (!std::ranges::equal(graph.inputs, file.inputs, is_same) ||
      !std::ranges::equal(graph.outputs, file.outputs, is_same))
    return std::nullopt;
  ir::Nodes leaves;
  std::set<const Record*> seen;
  for (ir::Node* node : ir::nodes_behind(graph.outputs)) {
    // Its readers have been rewired.
    if (node->dialect.get() != &file) continue;
    const Record& record = *record_of(*node);
    if (!seen.insert(&record).second || node->attrs != record.attrs || ir::has_edited_body(*node) ||
        node->inputs().size() != record.inputs.size())
      return std::nullopt;
    for (size_t i = 0; i < record.inputs.size(); ++i) {
      if (origin_of(node->input(i)) != record.inputs[i] && !is_restated_shape(*node, i)) return std::nullopt;
    }
    if (node->role == ir::Role::input && !has_declared_shape(node->output()->declared, *record.tensor))
      return std::nullopt;
    if (node->cell && !is_variable(*node)) leaves.push_back(node);
  }
  return leaves;
}

/// The inputs of an op that are a filter, and the bias whose scale the runtime takes to follow that filter's.
std::vector<std::pair<size_t, size_t>> filters_with_biases(const Operator& op) {
  if (op.op == "UNIDIRECTIONAL_SEQUENCE_LSTM" || op.op == "LSTM") return {{1, 12}, {2, 13}, {3, 14}, {4, 15}, {16, 17}};
  if (op.op == "SVDF") return {{2, 3}};
  if (op.op == "TRANSPOSE_CONV") return {{1, 3}};
  if (op.op == "CONV_2D" || op.op == "DEPTHWISE_CONV_2D" || op.op == "FULLY_CONNECTED") return {{1, 2}};
  return {};
}

void check_range(const ir::Node& leaf, const TensorInfo& tensor, const Array& value) {
  const Array stored = tensor.quantization ? value : value.cast(tensor.dtype).cast(DType::float32);
  if (!std::ranges::all_of(stored.values<float>(), [](float number) { return std::isfinite(number); }))
    fail("{} has values that {} cannot hold", quote(leaf.output()->name()), tensor.dtype);
}

class Updater {
 public:
  explicit Updater(const TfliteDialect& file) : file_(file), model_(file.model()), bytes_(file.bytes()) {
    for (const Subgraph& subgraph : model_.subgraphs) {
      for (const TensorInfo& tensor : subgraph.tensors) sharers_[tensor.buffer].push_back(&tensor);
      for (const Operator& op : subgraph.operators) study(op, subgraph);
    }
  }

  /// Returns false for a change that the file cannot take.
  bool note(const ir::Node& leaf) {
    const TensorInfo& tensor = *record_of(leaf)->tensor;
    const Array value = leaf.cell->read();
    const Array old = old_value(tensor);
    if (value == old) return true;
    if (value.dtype() != old.dtype() || value.shape() != old.shape() || !is_float(value.dtype())) return false;
    if (value.dtype() != tensor.dtype) check_range(leaf, tensor, value);
    TensorInfo changed = tensor;
    // An int32 bias has room enough.
    if (tensor.quantization && size_of(tensor.dtype) < 4 && !pinned_.contains(tensor.buffer))
      changed.quantization = fitted_quantization(tensor, value);
    // Two variables may start from one tensor.
    return changes_.emplace(representative(tensor), Change{changed, value}).second;
  }

  std::string finish() && {
    for (const auto& [filter, bias] : biases_) follow_scales(*filter, *bias);
    for (const auto& [tensor, change] : changes_) write(*tensor, change);
    return added_.empty() ? std::move(bytes_) : append_buffers(bytes_, added_);
  }

 private:
  struct Change {
    TensorInfo tensor;
    Array value;
  };

  Array old_value(const TensorInfo& tensor) const { return decode_value(tensor, model_.buffers[tensor.buffer]); }

  /// The first of those that are one weight.
  const TensorInfo* representative(const TensorInfo& tensor) const {
    return *std::ranges::find_if(sharers_.at(tensor.buffer),
                                 [&](const TensorInfo* other) { return hold_the_same(*other, tensor); });
  }

  void study(const Operator& op, const Subgraph& subgraph) {
    const auto stored_levels = [&](size_t input) -> const TensorInfo* {
      const TensorInfo* tensor =
          input < op.inputs.size() && op.inputs[input] != kNoTensor ? &subgraph.tensors[op.inputs[input]] : nullptr;
      return tensor && tensor->quantization && !model_.buffers[tensor->buffer].empty() ? tensor : nullptr;
    };
    for (const auto& [filter, bias] : filters_with_biases(op)) {
      if (stored_levels(filter) && stored_levels(bias))
        biases_.emplace_back(stored_levels(filter), stored_levels(bias));
    }
    // An op that only moves levels needs the same scale on both sides, and a subgraph has its own copy of it.
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const TensorInfo* tensor = stored_levels(i);
      const auto is_alike = [&](int64_t output) {
        return subgraph.tensors[output].quantization == tensor->quantization;
      };
      if (tensor && (std::ranges::any_of(op.outputs, is_alike) || op.op == "IF" || op.op == "STABLEHLO_COMPOSITE"))
        pinned_.insert(tensor->buffer);
    }
  }

  void follow_scales(const TensorInfo& filter, const TensorInfo& bias) {
    const auto found = changes_.find(representative(filter));
    const std::vector<float>& before = filter.quantization.scales;
    const std::vector<float>& after = found == changes_.end() ? before : found->second.tensor.quantization.scales;
    std::vector<float> scales = bias.quantization.scales;
    for (size_t i = 0; i < scales.size(); ++i) {
      if (const size_t channel = i % before.size(); after[channel] != before[channel])
        scales[i] *= after[channel] / before[channel];
    }
    const bool is_new = followed_.insert(representative(bias)).second;
    if (scales == bias.quantization.scales && is_new) return;
    Change& change = changes_.try_emplace(representative(bias), Change{bias, old_value(bias)}).first->second;
    if (!is_new && change.tensor.quantization.scales != scales)
      unsupported("layers that share the bias {} now need different scales; save as ONNX", quote(bias.name));
    change.tensor.quantization.scales = std::move(scales);
  }

  template <class T>
  void overwrite(size_t place, std::span<const T> values) {
    std::memcpy(bytes_.data() + place, values.data(), values.size_bytes());
  }

  /// The converter stores equal bytes once, whatever they stand for. So a weight may have to move out of its buffer.
  void write(const TensorInfo& tensor, const Change& change) {
    std::vector<const TensorInfo*> copies = sharers_.at(tensor.buffer);
    const bool moves =
        std::erase_if(copies, [&](const TensorInfo* other) { return !hold_the_same(*other, tensor); }) > 0;
    std::string encoded = encode_value(change.tensor, change.value);
    const Quantization& levels = change.tensor.quantization;
    const Array scales = Array(levels.scales).cast(levels.block > 0 ? DType::float16 : DType::float32);
    const auto buffer = static_cast<uint32_t>(model_.buffers.size() + added_.size());
    for (const TensorInfo* copy : copies) {
      if (moves) overwrite(copy->places.buffer, std::span(&buffer, 1));
      if (levels) overwrite<char>(copy->places.scales, {static_cast<const char*>(scales.data()), scales.bytes()});
      if (levels.zero_points == tensor.quantization.zero_points) continue;
      if (copy->places.zero_points == 0)
        unsupported("the file has no room for new zero points of {}", quote(copy->name));
      overwrite<int64_t>(copy->places.zero_points, levels.zero_points);
    }
    if (moves) {
      added_.push_back(std::move(encoded));
    } else {
      overwrite<char>(model_.buffers[tensor.buffer].data() - file_.bytes().data(), encoded);
    }
  }

  const TfliteDialect& file_;
  const Model& model_;
  std::string bytes_;
  /// The tensors of each buffer.
  std::map<size_t, std::vector<const TensorInfo*>> sharers_;
  /// The buffers whose scales must stay.
  std::set<size_t> pinned_;
  std::vector<std::pair<const TensorInfo*, const TensorInfo*>> biases_;
  std::set<const TensorInfo*> followed_;
  std::map<const TensorInfo*, Change> changes_;
  std::vector<std::string> added_;
};

}  // namespace

bool round_as_stored(ir::Graph& graph) {
  bool has_any = false;
  for (ir::Node* leaf : graph.nodes()) {
    if (!leaf->cell || is_variable(*leaf) || !record_of(*leaf) || !record_of(*leaf)->tensor) continue;
    TensorInfo tensor = *record_of(*leaf)->tensor;
    const Array value = leaf->cell->read();
    if (value.dtype() != DType::float32 || size_of(tensor.dtype) >= 4 || value.shape() != tensor.shape) continue;
    check_range(*leaf, tensor, value);
    tensor.sparsity.reset();
    if (tensor.quantization) tensor.quantization = fitted_quantization(tensor, value);
    leaf->cell = std::make_shared<Cell>(decode_value(tensor, encode_value(tensor, value)));
    has_any = true;
  }
  graph.invalidate_facts();
  return has_any;
}

std::optional<std::string> updated_file(const ir::Graph& graph) {
  if (graph.outputs.empty() || !record_of(graph.outputs[0].second->producer())) return std::nullopt;
  const auto& file = static_cast<const TfliteDialect&>(*graph.outputs[0].second->producer().dialect);
  const std::optional<ir::Nodes> leaves = leaves_if_unedited(graph, file);
  if (!leaves) return std::nullopt;
  Updater updater(file);
  if (!std::ranges::all_of(*leaves, [&](const ir::Node* leaf) { return updater.note(*leaf); })) return std::nullopt;
  return std::move(updater).finish();
}

}  // namespace regraft::tflite
