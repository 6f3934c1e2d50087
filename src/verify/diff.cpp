// Pairs the tensors of one graph with those of another, or with recorded arrays.
#include "regraft/diff.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "regraft/inspect.h"
#include "regraft/message.h"
#include "regraft/named.h"
#include "verify/compare.h"
#include "verify/samples.h"

namespace regraft {
namespace verify {
namespace {

using NamedTensor = NamedTensors::value_type;
using Pairs = std::vector<std::pair<NamedTensor, NamedTensor>>;

NamedTensors under_own_names(const Tensors& tensors) {
  NamedTensors named;
  for (const Tensor tensor : tensors) named.emplace_back(tensor.name(), tensor);
  return named;
}

NamedTensors all_tensors(const Graph& graph) {
  Tensors tensors;
  for (const Node node : graph.nodes()) std::ranges::copy(node.outputs(), std::back_inserter(tensors));
  return under_own_names(tensors);
}

bool is_input(Tensor tensor) { return role_of(tensor) == TensorRole::input; }

/// Moves the entries whose names match from `a` and `b` to the end of `pairs`.
template <class T>
void pair_up(NamedTensors& a, std::vector<std::pair<std::string, T>>& b,
             std::vector<std::pair<NamedTensor, std::pair<std::string, T>>>& pairs) {
  for (const auto& [i, j] : match_names(keys_of(a), keys_of(b))) {
    pairs.emplace_back(std::exchange(a[i], {}), std::exchange(b[j], {}));
  }
  const auto is_taken = [](const auto& named) { return !named.second; };
  std::erase_if(a, is_taken);
  std::erase_if(b, is_taken);
}

/// Pairs the inputs or the outputs of two graphs: by their keys, then with any tensor of the other graph, and last by
/// elimination. `wanted` keeps those that are left.
Pairs pair_interface(const Graph& a, NamedTensors& wanted, const Graph& b, NamedTensors offered) {
  Pairs pairs;
  pair_up(wanted, offered, pairs);
  NamedTensors inner = all_tensors(b);
  pair_up(wanted, inner, pairs);
  for (const auto& [ours, theirs] : pairs) {
    const Tensor taken = theirs.second;
    std::erase_if(offered, [&](const NamedTensor& each) { return each.second == taken; });
  }
  // A name that A knows belongs to another of its tensors.
  if (wanted.size() == 1 && offered.size() == 1 && !a.contains(offered[0].first)) {
    pairs.emplace_back(wanted[0], offered[0]);
    wanted.clear();
  }
  return pairs;
}

/// The shape of an input of A, with the sizes that only B fixes.
PartialShape common_shape(Tensor input, const Pairs& inputs) {
  PartialShape shape = input.shape();
  const auto pair = std::ranges::find(inputs, input, [](const auto& each) { return each.first.second; });
  PartialShape other = pair == inputs.end() ? std::nullopt : pair->second.second.shape();
  if (!shape) return other;
  if (!other || other->size() != shape->size()) return shape;
  std::ranges::transform(*shape, *other, shape->begin(), [](const Dim& ours, const Dim& theirs) {
    return !ours.is_static() && theirs.is_static() ? theirs : ours;
  });
  return shape;
}

/// An input of B that stands for a variable of A, and the output that has its next value.
struct CarriedState {
  Tensor input;
  Tensor next;
  Array first_value;
};

/// How the inputs of two graphs correspond.
class Inputs {
 public:
  Inputs(const Graph& a, const Graph& b, const Feeds& given) {
    NamedTensors wanted = a.inputs();
    for (const auto& [tensor, array] : given) {
      if (!is_input(tensor) && std::ranges::count(wanted, tensor, &NamedTensor::second) == 0)
        wanted.emplace_back(tensor.name(), tensor);
    }
    NamedTensors offered = b.inputs();
    find_carried_state(a, b, offered);
    pairs_ = pair_interface(a, wanted, b, offered);
  }

  /// The inputs that A's outputs need, and that are among the feeds, or with `fed` false are not.
  std::vector<OpenInput> needed(const Graph& a, const Feeds& feeds, bool fed) const {
    // A signature may start inside the graph, as at the end of an input pipeline.
    Feeds cuts = feeds;
    for (const auto& [ours, theirs] : pairs_) {
      if (!is_input(ours.second) && is_input(theirs.second) && !is_fed(ours.second, cuts) &&
          std::ranges::count(values_of(a.inputs()), ours.second) > 0 && role_of(ours.second) == TensorRole::computed)
        cuts.emplace_back(ours.second, Array());
    }
    Tensors tensors = upstream(a, values_of(a.outputs()), cuts);
    std::unordered_set<Tensor> unlisted(tensors.begin(), tensors.end());
    // A SavedModel's call takes all its inputs, even those that it does not read.
    for (const auto& [ours, theirs] : pairs_) {
      if (is_input(theirs.second) && !theirs.second.consumers().empty()) unlisted.insert(ours.second);
    }
    std::vector<OpenInput> inputs;
    for (const auto& [name, input] : a.inputs()) {
      if ((is_input(input) || is_fed(input, cuts)) && is_fed(input, feeds) == fed && unlisted.erase(input) > 0)
        inputs.push_back({input, common_shape(input, pairs_)});
    }
    return inputs;
  }

  /// B's feeds for the last of `calls` calls, in each of which A gets `ours`.
  Feeds translate(const Graph& b, const Feeds& ours, int calls, const std::string& device) const {
    Feeds theirs;
    Tensors next;
    for (const CarriedState& state : carried_) {
      theirs.emplace_back(state.input, in_form_of(state.first_value, state.input.dtype()));
      next.push_back(state.next);
    }
    for (const auto& [mine, other] : pairs_) {
      const auto feed = std::ranges::find(ours, mine.second, &Feeds::value_type::first);
      if (feed != ours.end()) theirs.emplace_back(other.second, in_form_of(feed->second, other.second.dtype()));
    }
    for (int call = 1; call < calls && !next.empty(); ++call) {
      const std::vector<Array> values = dry_run(b, next, theirs, {.device = device});
      for (size_t i = 0; i < values.size(); ++i) theirs[i].second = values[i];
    }
    return theirs;
  }

 private:
  /// Takes those inputs out of `offered`.
  void find_carried_state(const Graph& a, const Graph& b, NamedTensors& offered) {
    NamedTensors variables = variables_of(a);
    NamedTensors candidates = offered;
    Pairs pairs;
    pair_up(variables, candidates, pairs);
    const NamedTensors outputs = b.outputs();
    for (const auto& [variable, input] : pairs) {
      const auto next = std::ranges::find(outputs, "next/" + input.first, &NamedTensor::first);
      if (next == outputs.end()) continue;
      carried_.push_back({input.second, next->second, variable.second.value()});
      std::erase(offered, input);
    }
  }

  Pairs pairs_;
  std::vector<CarriedState> carried_;
};

/// What leads to `roots` and is worth comparing, apart from the tensors that are `paired` already.
NamedTensors inner_tensors(const Graph& graph, const Tensors& roots, const Feeds& feeds, const Tensors& paired) {
  const std::unordered_set<Tensor> taken(paired.begin(), paired.end());
  Tensors tensors = upstream(graph, roots, feeds);
  std::erase_if(tensors, [&](Tensor each) { return is_input(each) || is_fed(each, feeds) || taken.contains(each); });
  NamedTensors named = under_own_names(fetchable(graph, tensors, feeds));
  // A TensorFlow variable's name is not that of its tensor.
  std::unordered_map<Tensor, std::string> weight_names;
  for (const auto& [name, weight] : graph.weights()) weight_names.emplace(weight, name);
  for (auto& [name, tensor] : named) {
    if (const auto found = weight_names.find(tensor); found != weight_names.end()) name = found->second;
  }
  return named;
}

/// If both graphs write their names with a port, one that lacks it was made up by a writer and is alike by chance.
Pairs pair_inner(NamedTensors ours, NamedTensors theirs) {
  Pairs pairs;
  pair_up(ours, theirs, pairs);
  const auto count_ports = [](const Pairs::value_type& pair) {
    const auto has_port = [](const NamedTensor& named) { return named.first.find(":0") != std::string::npos; };
    return (has_port(pair.first) ? 1 : 0) + (has_port(pair.second) ? 1 : 0);
  };
  if (std::ranges::count(pairs, 2, count_ports) > 0) {
    std::erase_if(pairs, [&](const auto& pair) { return count_ports(pair) == 1; });
  }
  return pairs;
}

/// Runs A, and completes and sorts `pairs`, which hold B's side. The first `output_count` of them are outputs.
Diff conclude(const Graph& a, std::vector<Comparison> pairs, size_t output_count, const Feeds& feeds,
              const DiffOptions& options, int calls = 1) {
  Tensors tensors(pairs.size());
  std::ranges::transform(pairs, tensors.begin(), &Comparison::tensor);
  const DryRunOptions running{.calls = calls, .device = options.device};
  const std::vector<Array> values = dry_run(a, tensors, feeds, running);
  for (size_t i = 0; i < pairs.size(); ++i) {
    pairs[i].value = values[i];
    pairs[i] = compare(pairs[i], options, /*any_layout=*/i >= output_count);
  }
  // A few random bits may come out alike several times, and a random size far more often.
  const auto may_be_random = [](const Comparison& pair, int runs) {
    return pair.differs() && runs < (pair.is_random ? 256 : pair.value.size() <= 64 ? 32 : 1);
  };
  for (int runs = 0; std::ranges::any_of(pairs, [&](const auto& pair) { return may_be_random(pair, runs); }); ++runs) {
    const std::vector<Array> again = dry_run(a, tensors, feeds, running);
    for (size_t i = 0; i < pairs.size(); ++i) {
      pairs[i].is_random |= again[i] != values[i];
      pairs[i].has_random_shape |= again[i].shape() != values[i].shape();
    }
  }

  Diff result = {.feeds = feeds, .call = calls, .graph = a};
  for (size_t i = 0; i < pairs.size(); ++i) {
    const Comparison& pair = pairs[i];
    if (i < output_count) result.outputs.push_back(pair);
    if (i < output_count || !is_stored(pair.tensor)) {
      result.tensors.push_back(pair);
    } else if (pair.value.shape() == pair.other_value.shape()) {
      result.weights.push_back(pair);
    }
  }
  std::unordered_map<Tensor, size_t> order;
  for (const Tensor tensor : upstream(a, tensors, feeds)) order.emplace(tensor, order.size());
  std::ranges::stable_sort(result.tensors, {}, [&](const Comparison& pair) { return order.at(pair.tensor); });
  return result;
}

Diff diff_call(const Graph& a, const Graph& b, const Inputs& inputs, const Feeds& a_feeds, const DiffOptions& options,
               int calls) {
  const Feeds b_feeds = inputs.translate(b, a_feeds, calls, options.device);
  NamedTensors unmatched = a.outputs();
  Pairs pairs = pair_interface(a, unmatched, b, b.outputs());
  const size_t output_count = pairs.size();

  Tensors a_tensors;
  Tensors b_tensors;
  for (const auto& [ours, theirs] : pairs) {
    a_tensors.push_back(ours.second);
    b_tensors.push_back(theirs.second);
  }
  if (!options.outputs_only) {
    const Tensors b_roots = pairs.empty() ? values_of(b.outputs()) : b_tensors;
    for (const auto& pair : pair_inner(inner_tensors(a, values_of(a.outputs()), a_feeds, a_tensors),
                                       inner_tensors(b, b_roots, b_feeds, b_tensors))) {
      b_tensors.push_back(pairs.emplace_back(pair).second.second);
    }
  }

  const std::vector<Array> values = dry_run(b, b_tensors, b_feeds, {.calls = calls, .device = options.device});
  std::vector<Comparison> comparisons;
  for (const auto& [ours, theirs] : pairs) {
    comparisons.push_back({ours.second, ours.first, theirs.first, {}, values[comparisons.size()]});
  }
  Diff result = conclude(a, std::move(comparisons), output_count, a_feeds, options, calls);
  if (result.tensors.empty()) {
    fail(Error::Kind::not_found, "the two have no tensor in common: the first computes {}, and the second {}",
         quote_names(a.outputs()), quote_names(b.outputs()));
  }
  result.unmatched = keys_of(unmatched);
  return result;
}

Diff diff_graphs(const Graph& a, const Graph& b, const DiffOptions& options) {
  const Tensors outputs = values_of(a.outputs());
  if (outputs.empty()) fail("the first graph declares no outputs to compare");
  const Inputs inputs(a, b, options.feeds);
  const Feeds feeds = with_samples(a, outputs, options.feeds, inputs.needed(a, options.feeds, false));
  Diff result = diff_call(a, b, inputs, feeds, options, 1);
  if (result.first()) return result;

  // One call says nothing of state, and one size nothing of sizes that a conversion has frozen.
  if (changes_variables(a, outputs, feeds)) {
    if (Diff second = diff_call(a, b, inputs, feeds, options, 2); second.first()) return second;
  }
  if (!options.feeds.empty() && !options.resizes_feeds) return result;
  for (const Feeds& resized : at_other_sizes(a, outputs, feeds, inputs.needed(a, feeds, true))) {
    if (Diff other = diff_call(a, b, inputs, resized, options, 1); other.first()) return other;
  }
  return result;
}

Diff diff_recorded(const Graph& a, NamedArrays recorded, const DiffOptions& options) {
  const std::vector<std::string> given = keys_of(recorded);
  std::vector<std::pair<NamedTensor, NamedArrays::value_type>> pairs;
  for (NamedTensors candidates : {a.outputs(), a.inputs(), a.weights(), all_tensors(a)}) {
    pair_up(candidates, recorded, pairs);
  }

  Feeds feeds = options.feeds;
  const Tensors declared = values_of(a.outputs());
  std::vector<Comparison> outputs;
  std::vector<Comparison> inner;
  for (const auto& [ours, theirs] : pairs) {
    const Comparison pair = {ours.second, ours.first, theirs.first, {}, theirs.second};
    if (is_input(pair.tensor) && !is_fed(pair.tensor, feeds)) {
      feeds.emplace_back(pair.tensor, pair.other_value);
    } else if (std::ranges::count(declared, pair.tensor) > 0) {
      outputs.push_back(pair);
    } else if (!options.outputs_only) {
      inner.push_back(pair);
    }
  }
  const size_t output_count = outputs.size();
  outputs.insert(outputs.end(), inner.begin(), inner.end());
  if (std::ranges::all_of(outputs, [](const auto& pair) { return is_input(pair.tensor) || is_stored(pair.tensor); })) {
    fail(Error::Kind::not_found, "the model computes none of the recorded tensors ({}); its outputs are {}",
         quote_all(given), quote_names(a.outputs()));
  }
  Diff result = conclude(a, std::move(outputs), output_count, feeds, options);
  result.unmatched = keys_of(recorded);
  return result;
}

void check_tolerances(const DiffOptions& options) {
  for (const double tolerance : {options.rtol.value_or(0), options.atol.value_or(0)}) {
    if (!std::isfinite(tolerance) || tolerance < 0)
      fail("a tolerance must be 0 or more, and finite; got {}", tolerance);
  }
}

}  // namespace
}  // namespace verify

Diff diff(const Graph& a, const Graph& b, const DiffOptions& options) {
  verify::check_tolerances(options);
  return verify::diff_graphs(a, b, options);
}

Diff diff(const Graph& a, const NamedArrays& recorded, const DiffOptions& options) {
  verify::check_tolerances(options);
  return verify::diff_recorded(a, recorded, options);
}

}  // namespace regraft
