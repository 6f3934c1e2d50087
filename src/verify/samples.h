#pragma once

#include <vector>

#include "ir/type.h"
#include "regraft/graph.h"

namespace regraft::diffing {

/// Made-up values may well keep a loop from ending.
inline constexpr int64_t kMostIterations = 100'000;

/// An input to make up values for, and all that is known of its type.
struct OpenInput {
  Tensor tensor;
  Type type;
};

/// `given`, with random arrays for the open inputs. A file does not say which sizes and values make sense, so a few
/// kinds are tried until the graph computes `outputs` from one, if possible without a NaN.
Feeds with_samples(const Graph& graph, const Tensors& outputs, const Feeds& given, const std::vector<OpenInput>& open,
                   uint64_t seed = 0);

/// `feeds` with the open sizes of `open` larger, and again with those at 1, as far as the graph runs on that.
std::vector<Feeds> at_other_sizes(const Graph& graph, const Tensors& outputs, const Feeds& feeds,
                                  const std::vector<OpenInput>& open);

/// These positions along an axis of the arrays, once they are joined along it.
Array taken_from(const std::vector<Array>& arrays, int axis, const Shape& positions);

}  // namespace regraft::diffing
