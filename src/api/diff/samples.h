#pragma once

#include <vector>

#include "graph/type.h"
#include "regraft/graph.h"

namespace regraft::diffing {

/// An input to make up values for, and all that is known of its type.
struct OpenInput {
  Tensor tensor;
  Type type;
};

/// `given`, with random arrays for the open inputs. A file does not say which sizes and values make sense, so a few
/// kinds are tried until the graph computes `outputs` from one, if possible without a NaN.
Feeds with_samples(const Graph& graph, const Tensors& outputs, const Feeds& given, const std::vector<OpenInput>& open);

}  // namespace regraft::diffing
