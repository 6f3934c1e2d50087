#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "regraft/inspect.h"

// Finding sizes that a graph takes, by asking its shape rules.
namespace regraft::verify {

/// The most elements of an input that is made up.
inline constexpr double kLargestInput = 1 << 21;

using Symbols = std::map<std::string, int64_t>;
/// A shape for each input, in which each open size is a name.
using NamedSizes = std::vector<std::pair<Tensor, Dims>>;

/// Gives a name to each open size that has none.
NamedSizes with_names(NamedSizes inputs);

std::vector<Shape> shapes_for(const NamedSizes& inputs, const Symbols& symbols);
double count_elements(const Shape& shape);

/// Changes the symbols step by step, each time in the way that gets furthest through the graph, until no op refuses
/// them. Those in `fixed` stay. Nothing if that leads nowhere.
std::optional<Symbols> fit_sizes(const Graph& graph, const Tensors& outputs, const Feeds& given,
                                 const NamedSizes& inputs, Symbols symbols, const Symbols& fixed);

}  // namespace regraft::verify
