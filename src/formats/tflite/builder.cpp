#include "formats/tflite/builder.h"

#include <algorithm>
#include <utility>

namespace regraft::tflite {
namespace {

void remove_unused_in(Subgraph& subgraph) {
  std::vector<bool> is_used(subgraph.tensors.size());
  const auto use = [&](const Shape& indices) {
    for (const int64_t index : indices) is_used[index] = true;
  };
  use(subgraph.outputs);
  std::vector<Operator> operators;
  std::for_each(subgraph.operators.rbegin(), subgraph.operators.rend(), [&](Operator& op) {
    if (std::ranges::none_of(op.outputs, [&](int64_t index) { return is_used[index]; })) return;
    use(op.inputs);
    use(op.outputs);
    operators.push_back(std::move(op));
  });
  use(subgraph.inputs);
  subgraph.operators = {operators.rbegin(), operators.rend()};

  Shape places;
  std::vector<TensorInfo> tensors;
  for (size_t i = 0; i < is_used.size(); ++i) {
    places.push_back(std::ssize(tensors));
    if (is_used[i]) tensors.push_back(std::move(subgraph.tensors[i]));
  }
  subgraph.tensors = std::move(tensors);
  const auto renumber = [&](Shape& indices) {
    for (int64_t& index : indices) index = places[index];
  };
  renumber(subgraph.inputs);
  renumber(subgraph.outputs);
  for (Operator& op : subgraph.operators) {
    renumber(op.inputs);
    renumber(op.outputs);
  }
}

}  // namespace

int64_t ModelBuilder::add_tensor(Subgraph& subgraph, TensorInfo tensor) {
  tensor.name = names_.claim_like(tensor.name);
  subgraph.tensors.push_back(std::move(tensor));
  return std::ssize(subgraph.tensors) - 1;
}

size_t ModelBuilder::add_buffer(const Array& value) {
  return index_of({static_cast<const char*>(arrays_.emplace_back(value).data()), value.bytes()});
}

size_t ModelBuilder::add_buffer(std::string bytes) { return index_of(encoded_.emplace_back(std::move(bytes))); }

size_t ModelBuilder::index_of(std::string_view bytes) {
  if (bytes.empty()) return 0;
  const auto [entry, is_new] = buffers_.emplace(bytes, model.buffers.size());
  if (is_new) model.buffers.push_back(bytes);
  return entry->second;
}

void ModelBuilder::remove_unused() {
  const std::vector<std::string_view> old = std::exchange(model.buffers, {{}});
  buffers_.clear();
  for (Subgraph& subgraph : model.subgraphs) {
    remove_unused_in(subgraph);
    for (TensorInfo& tensor : subgraph.tensors) tensor.buffer = index_of(old[tensor.buffer]);
  }
}

}  // namespace regraft::tflite
