#pragma once

#include <regraft/array.h>

#include <span>
#include <string>

// The demo's figure. Each picture is float32 [height, width, 3], with values in [0, 1].
namespace figure {

struct Classified {
  regraft::Array picture;
  regraft::Array probabilities;
};

/// Writes a PNG of three panels: the picture before, the gradient, and the picture after `steps` steps.
void write(const std::string& path, std::span<const char* const> labels, const Classified& before,
           const regraft::Array& gradient, const Classified& after, int steps);

}  // namespace figure
