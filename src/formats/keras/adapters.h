#pragma once

#include "formats/keras/lower/table.h"
#include "ir/node.h"

// Keras's own LoRA. A layer with `lora_rank` has a frozen weight, and trains two factors whose product is added to it.
// A .h5 file has all three, and a .keras archive only their sum.
namespace regraft::keras {

/// Freezes the first weight, and adds its factors, if the layer asks for that.
Weights with_adapter(const Config& layer, Weights weights);
/// Gives factors that have no value those of a fresh adapter, which adds nothing yet.
void start_adapter(const Config& layer, Weights& weights, const std::string& seed);

/// 'a' or 'b' for the leaf of a factor, and else 0.
char which_factor(const ir::Node& leaf);
/// The value of a leaf, with the product of its factors if it has any.
Array merged_value(const ir::Node& leaf);

}  // namespace regraft::keras
