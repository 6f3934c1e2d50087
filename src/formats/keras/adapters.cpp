#include "formats/keras/adapters.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "formats/keras/dialect.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft::keras {
namespace {

/// The first layer with an adapter that reads the leaf, and the slot in which it does.
std::pair<const ir::Node*, std::string> adapted_reader(const ir::Node& leaf) {
  for (const ir::Node* layer : leaf.output()->users()) {
    if (!is_keras(*layer) || !layer->attrs.contains("lora_rank")) continue;
    return {layer,
            signature_of(*layer).slots[std::ranges::find(layer->inputs(), leaf.output()) - layer->inputs().begin()]};
  }
  return {};
}

}  // namespace

Weights with_adapter(const Config& layer, Weights weights) {
  if (!layer.flag("lora_rank") || weights.empty()) return weights;
  weights[0].trainable = false;
  // Those of a subclass come after them.
  const auto place = weights.begin() + (weights.size() > 1 && weights[1].name == "bias" ? 2 : 1);
  weights.insert(place, {{.name = factor_name(weights[0].name, 'a'), .storage = Weight::Storage::merged},
                         {.name = factor_name(weights[0].name, 'b'), .storage = Weight::Storage::merged}});
  return weights;
}

void start_adapter(const Config& layer, Weights& weights, const std::string& seed) {
  const auto first = std::ranges::find(weights, Weight::Storage::merged, &Weight::storage);
  if (first == weights.end()) return;
  const int64_t rank = layer.integer("lora_rank");
  Shape shape = weights[0].value.shape();
  if (rank < 1 || shape.size() < 2) fail("an adapter of rank {} does not fit a weight of {}", rank, shape);
  first[1].value = Array::zeros(DType::float32, {rank, std::exchange(shape.back(), rank)});
  first[0].value = Array::empty(DType::float32, shape);
  // He's uniform distribution, as in Keras.
  const double bound = std::sqrt(6.0 * static_cast<double>(rank) / static_cast<double>(element_count(shape)));
  std::seed_seq sequence(seed.begin(), seed.end());
  std::mt19937 draw(sequence);
  for (float& element : first[0].value.mutable_values<float>())
    element = static_cast<float>((std::ldexp(draw(), -31) - 1) * bound);
}

char which_factor(const ir::Node& leaf) {
  const std::string slot = adapted_reader(leaf).second;
  return slot.starts_with("lora_") ? slot.back() : '\0';
}

Array merged_value(const ir::Node& leaf) {
  Array value = leaf.cell->read();
  const auto [layer, slot] = adapted_reader(leaf);
  if (!layer || !input_named(*layer, factor_name(slot, 'a'))) return value;
  Graph scratch;
  Tensors factors;
  for (const char which : {'a', 'b'}) {
    const ir::Node& factor = input_named(*layer, factor_name(slot, which))->producer();
    if (!factor.cell) unsupported("the adapter of {} has been edited; save a SavedModel instead", quote(layer->name()));
    factors.push_back(scratch.constant(factor.cell->read()));
  }
  const Tensor change = adapter_scale(config_of(*layer)) * ops::matmul(factors[0], factors[1]);
  return scratch.run(scratch.constant(value) + change, {}).cast(value.dtype());
}

}  // namespace regraft::keras
