#include "formats/input_ranks.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "ir/emit.h"
#include "passes/cases.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft {
namespace {

/// A model that takes this rank too is taken to have no limit.
constexpr int kHighestRank = 6;
/// Every combination of their ranks is lowered.
constexpr size_t kMostOpenInputs = 3;

using Ranks = std::vector<int>;

/// Old TensorFlow files have one spelling for a scalar and for an unknown shape, and mostly mean the scalar.
bool may_mean_scalar(Tensor input) {
  const Attributes& attrs = input->producer().attrs;
  return attrs.contains("shape") && attrs.at("shape") == Attribute(PartialShape(Dims{}));
}

void declare(const Tensors& inputs, const Ranks& ranks) {
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i]->declared.shape = Dims(ranks[i], Dim::unknown());
}

/// Nothing if the model does not take its inputs as they are declared.
std::optional<Ranks> ranks_of_outputs(const ir::Graph& graph) {
  std::vector<Facts> feeds;
  for (const auto& [name, input] : graph.inputs) feeds.push_back(facts_for(input->declared));
  try {
    const std::shared_ptr<ir::Graph> snapshot =
        ir::snapshot(graph, values_of(graph.inputs), values_of(graph.outputs), {});
    restructure(*snapshot);
    const std::shared_ptr<ir::Graph> lowered =
        lower_by_cases(*snapshot, feeds, {.duplicates_tails = true}, ops::Coincidences::ignored);
    Ranks ranks;
    for (const Tensor result : lowered->results()) ranks.push_back(result && result.has_rank() ? result.rank() : -1);
    return ranks;
  } catch (const Error& error) {
    // A run would take them.
    if (error.kind() == Error::Kind::needs_constant) return Ranks();
    return std::nullopt;
  }
}

/// Steps to the next combination, and returns false after the last.
bool advance(Ranks& ranks) {
  return std::ranges::any_of(ranks, [](int& rank) { return (rank = (rank + 1) % (kHighestRank + 1)) > 0; });
}

/// Declares the ranks that the model demands. An input that only broadcasts, beside one that has data, is a scalar.
bool find_ranks(const ir::Graph& graph, const Tensors& open) {
  if (open.size() > kMostOpenInputs) return false;
  std::optional<Ranks> lowest;
  std::optional<Ranks> outputs;
  Ranks ranks(open.size());
  bool has_choice = false;
  do {
    declare(open, ranks);
    const std::optional<Ranks> found = ranks_of_outputs(graph);
    if (!found) continue;
    if (std::ranges::count(ranks, kHighestRank) > 0 || (outputs && outputs != found)) return false;
    has_choice = lowest.has_value();
    if (!lowest) std::tie(lowest, outputs) = std::pair(ranks, found);
    for (size_t i = 0; i < ranks.size(); ++i) {
      if (ranks[i] != (*lowest)[i] && (*lowest)[i] > 0) return false;
    }
  } while (advance(ranks));
  if (!lowest) return false;
  declare(open, *lowest);
  const auto has_axes = [](Tensor input) { return !input->declared.shape.value_or(Dims()).empty(); };
  return !has_choice || std::ranges::any_of(values_of(graph.inputs), has_axes);
}

}  // namespace

std::optional<Error> settle_ranks(ir::Graph& graph, const std::function<bool(const ir::Node&)>& keeps) {
  NamedTensors unranked = graph.inputs;
  std::erase_if(unranked, [&](const auto& input) {
    const ir::Node& node = input.second->producer();
    return input.second->declared.shape || input.second->declared.is_list() || (node.dialect && keeps(node));
  });
  if (unranked.empty()) return {};
  const Tensors all = values_of(unranked);
  const Ranks scalars(all.size());
  std::erase_if(unranked, [](const auto& input) { return may_mean_scalar(input.second); });

  declare(all, scalars);
  if (find_ranks(graph, values_of(unranked)) || (unranked.size() < all.size() && find_ranks(graph, all))) return {};
  declare(all, scalars);
  if (unranked.empty()) return {};
  for (const auto& [name, input] : unranked) input->declared.shape.reset();
  return Error(Error::Kind::invalid,
               text("the rank of the input {} is unknown; give it a shape, as with input_shapes (--shape)",
                    quote(unranked[0].first)));
}

}  // namespace regraft
