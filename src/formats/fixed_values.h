#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>

#include "ir/graph.h"

// For files that do not say which of their tensors were trained: the signs of one that was not.
namespace regraft {

/// Whether all elements are the same, as in a bias or a scale that has not been trained yet.
bool is_uniform(const Array& value);

/// Whether the value is a table of the sines and cosines of positions.
bool is_sinusoidal(const Array& value);

/// A mask has two values: 0 and 1 to multiply by, or 0 and something hugely negative to add.
bool is_mask(const Array& array);

/// Whether a tensor of this name is a mean, a variance or a deviation.
bool is_named_as_statistic(std::string_view name);

enum class Arithmetic : uint8_t { other, add, subtract, multiply, divide, nonlinear };

/// The stored leaves that shift or scale an input on its way to the first layer. `nodes` are in order.
std::unordered_set<const ir::Node*> input_normalizers(const ir::Nodes& nodes,
                                                      const std::function<Arithmetic(const ir::Node&)>& arithmetic_of);

/// What regraft writes beside a stored tensor in such a file, so as not to have to tell again. Empty if it need not.
std::string word_for_role(const ir::Node& leaf);
std::optional<ir::Role> role_for_word(std::string_view word);

}  // namespace regraft
