#pragma once

#include <optional>
#include <string>

#include "ir/graph.h"

// Strings are not computed on, but most models have them only at one end.
namespace regraft {

/// As its file declares it.
bool holds_strings(Tensor tensor);

/// A run can be fed any tensor, and a file only its inputs.
enum class AdviceFor { run, file };

/// If one of `results` holds strings, or needs an input that does: a message that names the tensors which will do in
/// their place. What lies before one of `feeds` is not needed.
std::optional<std::string> advice_on_strings(const ir::Graph& graph, const Tensors& results, const Tensors& feeds,
                                             AdviceFor purpose = AdviceFor::run);

}  // namespace regraft
