#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regraft/graph.h"

// Small parsers and look-ups that the commands share.
namespace regraft::cli {

/// "1, 2,3" has three items and "" has none.
std::vector<std::string> split_list(std::string_view list);

std::optional<int64_t> parse_integer(std::string_view digits);

/// The tensors with these names, each name once.
NamedTensors look_up(const Graph& graph, const std::vector<std::string>& names);

/// Makes these the only outputs of the graph.
void set_outputs(Graph& graph, const NamedTensors& outputs);

/// Those that `--fetch` names, or else the model's outputs, of which there must be some.
NamedTensors choose_outputs(const Graph& graph, const std::vector<std::string>& fetches);

}  // namespace regraft::cli
