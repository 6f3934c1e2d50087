#include "verify/samples.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <set>

#include "regraft/diff.h"
#include "regraft/message.h"
#include "regraft/named.h"
#include "regraft/ops.h"
#include "verify/sizes.h"

namespace regraft::verify {
namespace {

/// What an open size becomes.
struct Sizes {
  int64_t first_axis;
  int64_t other_axes;
  /// If it differs from the other axes.
  std::optional<int64_t> last_axis = {};
};

struct ValueRange {
  bool has_negatives;
  int64_t lowest_integer;
  int64_t highest_integer;
  /// Whether a scalar or a vector of integers holds the length of a signal, or its rate.
  bool holds_lengths = false;
};

// The most telling comes first: a batch of 1 or positive values alone would hide faults.
constexpr Sizes kSizes[] = {{2, 8}, {2, 64}, {8, 8}, {1, 1}, {1, 224}};
constexpr ValueRange kValues[] = {{true, 1, 5}, {true, 0, 1}, {false, 1, 1}, {true, 1, 5, true}};
/// Then signals, from a frame to ten seconds. Many models of audio take only multiples of their hop.
constexpr int64_t kSignalLengths[] = {256, 512, 1024, 4096, 16'000, 16'384, 44'100, 48'000, 1 << 17, 160'000};
/// For an input that has none. Old TensorFlow files mean a scalar by that, so 0 comes first.
constexpr int kRanks[] = {0, 2, 1, 3, 4, 5};

std::vector<Sizes> sizes_to_try() {
  std::vector<Sizes> all(std::begin(kSizes), std::end(kSizes));
  for (const int64_t length : kSignalLengths)
    all.insert(all.end(), {{2, length}, {2, 2, length}, {1, length}, {length, 1}});
  return all;
}

Symbols symbols_bound_by(const Feeds& feeds) {
  Symbols symbols;
  for (const auto& [tensor, array] : feeds) {
    const Dims dims = tensor.shape().value_or(Dims());
    for (size_t axis = 0; axis < std::min(dims.size(), array.shape().size()); ++axis) {
      if (const auto name = dims[axis].name()) symbols.emplace(*name, array.shape()[axis]);
    }
  }
  return symbols;
}

/// The ways to give ranks to the inputs that have none: the same to all, or one to a single input among scalars.
std::vector<NamedSizes> with_ranks(const std::vector<OpenInput>& open) {
  std::vector<NamedSizes> all;
  const auto add = [&](int rank, Tensor only) {
    NamedSizes inputs;
    for (const auto& [input, shape] : open)
      inputs.emplace_back(input, shape.value_or(Dims(!only || only == input ? rank : 0, Dim::unknown())));
    inputs = with_names(std::move(inputs));
    if (std::ranges::count(all, inputs) == 0) all.push_back(std::move(inputs));
  };
  for (const int rank : kRanks) {
    add(rank, {});
    for (const auto& [input, shape] : open) {
      if (!shape) add(rank, input);
    }
  }
  return all;
}

/// Whether there is more to learn from the graph than the size of a batch.
bool has_open_sides(const OpenInput& input) {
  if (!input.shape) return true;
  return !input.shape->empty() &&
         !std::all_of(input.shape->begin() + 1, input.shape->end(), std::mem_fn(&Dim::is_static));
}

/// Adds the symbols that are not bound yet.
Symbols choose_sizes(const NamedSizes& inputs, const Sizes& sizes, Symbols symbols) {
  for (const auto& [input, dims] : inputs) {
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      const int64_t later = axis + 1 == dims.size() ? sizes.last_axis.value_or(sizes.other_axes) : sizes.other_axes;
      if (const auto name = dims[axis].name()) symbols.emplace(*name, axis == 0 ? sizes.first_axis : later);
    }
  }
  return symbols;
}

bool may_hold_lengths(DType dtype, const Shape& shape) { return is_integer(dtype) && shape.size() <= 1; }

Array draw(DType dtype, const Shape& shape, const ValueRange& values, std::mt19937_64& random) {
  if (is_complex(dtype)) {
    Shape pairs = shape;
    pairs.push_back(2);
    return draw(real_dtype(dtype), pairs, values, random).view_as_complex();
  }
  Array array = Array::empty(DType::float64, shape);
  const auto fill = [&](auto distribution) {
    for (double& element : array.mutable_values<double>()) element = static_cast<double>(distribution(random));
  };
  if (dtype == DType::boolean) {
    // A lone flag is most likely `is_training`.
    fill(std::bernoulli_distribution(array.size() == 1 ? 0 : values.has_negatives ? 0.5 : 1));
  } else if (dtype == DType::uint8 && array.rank() > 2) {
    fill(std::uniform_int_distribution<int>(0, UINT8_MAX));
  } else if (is_integer(dtype)) {
    fill(std::uniform_int_distribution(values.lowest_integer, values.highest_integer));
  } else if (values.has_negatives) {
    fill(std::normal_distribution<double>());
  } else {
    fill(std::uniform_real_distribution(0.1, 0.9));
  }
  return array.cast(dtype);
}

bool is_telling(const Array& result) {
  return result.size() > 0 &&
         std::ranges::none_of(result.view_as_real().to_doubles(), [](double x) { return std::isnan(x); });
}

/// What becomes of an open size: `factor * size + term`.
struct Change {
  int64_t factor;
  int64_t term;
};

constexpr Change kSame{1, 0};
constexpr Change kOneMore{1, 1};
constexpr Change kTwice{2, 0};
constexpr Change kOne{0, 1};

/// Repeats or drops rows, so the values stay of the kind that the model takes.
Feeds resized(Feeds feeds, const std::vector<OpenInput>& open, Change first_axis, Change other_axes) {
  for (const auto& [tensor, shape] : open) {
    Array& array = std::ranges::find(feeds, tensor, &Feeds::value_type::first)->second;
    for (int axis = 0; axis < array.rank() && array.size() > 0; ++axis) {
      if (shape && shape->at(axis).is_static()) continue;
      const auto [factor, term] = axis == 0 ? first_axis : other_axes;
      const int64_t size = array.shape()[axis];
      Shape positions(factor * size + term);
      for (int64_t i = 0; i < std::ssize(positions); ++i) positions[i] = i % size;
      array = taken_from({array}, axis, positions);
    }
  }
  return feeds;
}

bool runs_on(const Graph& graph, const Tensors& outputs, const Feeds& feeds) {
  try {
    dry_run(graph, outputs, feeds, kBounded);
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// Nothing if that kind of values is no new one for these inputs.
std::optional<Feeds> draw_all(Feeds feeds, const std::vector<OpenInput>& open, const std::vector<Shape>& shapes,
                              const ValueRange& values, int64_t length, uint64_t seed) {
  std::mt19937_64 random(open.size() + seed * 0x9e3779b9);
  bool is_new = !values.holds_lengths;
  for (size_t i = 0; i < open.size(); ++i) {
    const Tensor input = open[i].tensor;
    if (is_sequence(input) || size_of(input.dtype()) == 0) unsupported("no values can be generated for {}", input);
    const bool is_length = values.holds_lengths && may_hold_lengths(input.dtype(), shapes[i]);
    is_new |= is_length;
    feeds.emplace_back(input,
                       draw(input.dtype(), shapes[i], is_length ? ValueRange{false, length, length} : values, random));
  }
  return is_new ? std::optional(std::move(feeds)) : std::nullopt;
}

/// Closes the sizes that the graph demands to be as they are in `feeds`.
std::vector<OpenInput> without_demanded(const Graph& graph, const Tensors& outputs, Feeds feeds,
                                        std::vector<OpenInput> open) {
  if (std::ranges::none_of(open, has_open_sides)) return open;
  NamedSizes inputs;
  std::vector<Shape> shapes;
  for (const auto& [input, shape] : open) {
    const auto feed = std::ranges::find(feeds, input, &Feeds::value_type::first);
    shapes.push_back(feed->second.shape());
    inputs.emplace_back(input, shape.value_or(Dims(feed->second.rank(), Dim::unknown())));
    feeds.erase(feed);
  }
  inputs = with_names(std::move(inputs));
  const Symbols demanded = try_shapes(graph, outputs, feeds, inputs).demanded;
  for (size_t i = 0; i < open.size(); ++i) {
    Dims& dims = open[i].shape.emplace(inputs[i].second);
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      const auto found = demanded.find(dims[axis].name().value_or(""));
      if (found != demanded.end() && found->second == shapes[i][axis]) dims[axis] = found->second;
    }
  }
  return open;
}

/// Tries shapes and values until the graph gives results that tell something.
class Sampler {
 public:
  Sampler(const Graph& graph, const Tensors& outputs, const Feeds& given, const std::vector<OpenInput>& open,
          uint64_t seed)
      : graph_(graph), outputs_(outputs), given_(given), open_(open), seed_(seed), bound_(symbols_bound_by(given)) {}

  Feeds find() {
    const std::vector<NamedSizes> choices = with_ranks(open_);
    for (const NamedSizes& inputs : choices) {
      ShapeTrial trial;
      if (std::ranges::any_of(open_, has_open_sides)) trial = try_shapes(graph_, outputs_, given_, inputs);
      if (trial.is_refused && choices.size() > 1) continue;
      Symbols known = bound_;
      known.merge(trial.demanded);
      // Once the graph runs, other ranks are unlikely to tell more.
      if (best_ ? try_first_sizes(inputs, known) : try_all_sizes(inputs, known)) return best_.value();
    }
    // Only a run has the last word, and says what is wrong.
    for (size_t i = 0; i < choices.size() && !best_; ++i) try_first_sizes(choices[i], bound_);
    if (best_) return *best_;
    throw failure_.value().within("the model does not run on generated inputs, so give it some with feeds (-i)");
  }

 private:
  bool try_all_sizes(const NamedSizes& inputs, const Symbols& known) {
    if (try_usual_sizes(inputs, known)) return true;
    // A branch that is not taken may have made the demands in `known`.
    return !best_ && (try_fitted_sizes(inputs, known) || try_usual_sizes(inputs, bound_));
  }

  bool try_first_sizes(const NamedSizes& inputs, const Symbols& known) {
    return try_values(shapes_for(inputs, choose_sizes(inputs, kSizes[0], known)), kSizes[0].other_axes);
  }

  bool try_usual_sizes(const NamedSizes& inputs, const Symbols& known) {
    return std::ranges::any_of(sizes_to_try(), [&](const Sizes& sizes) {
      const std::vector<Shape> shapes = shapes_for(inputs, choose_sizes(inputs, sizes, known));
      const int64_t length = std::max({sizes.first_axis, sizes.other_axes, sizes.last_axis.value_or(0)});
      const bool is_signal = length >= kSignalLengths[0];
      const auto is_worthless = [&](const Shape& shape) {
        // The first sizes are tried however large the fixed ones are.
        if (!is_signal) return length > kSizes[0].other_axes && count_elements(shape) > 8 * kLargestInput;
        // A picture in which nothing is detected would not tell more for being long.
        const auto long_axes = std::ranges::count_if(shape, [](int64_t size) { return size > 2; });
        return count_elements(shape) > kLargestInput ||
               (best_ && shape.size() > 2 && std::ranges::count(shape, length) > 0 && long_axes > 1);
      };
      return std::ranges::none_of(shapes, is_worthless) && try_values(shapes, length);
    });
  }

  bool try_fitted_sizes(const NamedSizes& inputs, const Symbols& known) {
    const auto fitting = fit_sizes(graph_, outputs_, given_, inputs, choose_sizes(inputs, kSizes[0], known), known);
    return fitting && try_values(shapes_for(inputs, *fitting), kSizes[0].other_axes);
  }

  bool try_values(const std::vector<Shape>& shapes, int64_t length) {
    if (!tried_.insert(shapes).second) return false;
    for (const ValueRange& values : kValues) {
      const std::optional<Feeds> feeds = draw_all(given_, open_, shapes, values, length, seed_);
      if (!feeds) continue;
      try {
        const bool tells = std::ranges::all_of(dry_run(graph_, outputs_, *feeds, kBounded), is_telling);
        if (tells || !best_) best_ = feeds;
        if (tells) return true;
      } catch (const Error& error) {
        if (error.kind() == Error::Kind::unsupported) throw;
        if (!failure_) failure_ = error;
      }
    }
    return false;
  }

  const Graph& graph_;
  const Tensors& outputs_;
  const Feeds& given_;
  const std::vector<OpenInput>& open_;
  uint64_t seed_;
  Symbols bound_;
  std::set<std::vector<Shape>> tried_;
  /// The first on which the graph runs, until some tell more.
  std::optional<Feeds> best_;
  std::optional<Error> failure_;
};

}  // namespace

Array taken_from(const std::vector<Array>& arrays, int axis, const Shape& positions) {
  Graph graph;
  std::vector<ops::Operand> parts;
  for (const Array& array : arrays) parts.emplace_back(graph.variable(text("part{}", parts.size()), array));
  return graph.run(ops::take(ops::concatenate(parts, axis), Array(positions), axis));
}

std::vector<Feeds> at_other_sizes(const Graph& graph, const Tensors& outputs, const Feeds& feeds,
                                  const std::vector<OpenInput>& open) {
  using Changes = std::vector<std::pair<Change, Change>>;
  const Changes larger{{kOneMore, kOneMore}, {kOneMore, kTwice}, {kSame, kOneMore}, {kSame, kTwice}, {kOneMore, kSame}};
  const Changes single{{kOne, kOne}, {kOne, kSame}};
  const auto shape_of = [](const Feeds::value_type& feed) { return feed.second.shape(); };
  const std::vector<OpenInput> free = without_demanded(graph, outputs, feeds, open);
  std::vector<Feeds> found;
  for (const Changes& changes : {larger, single}) {
    for (const auto& [first_axis, other_axes] : changes) {
      Feeds other = resized(feeds, free, first_axis, other_axes);
      if (std::ranges::equal(other, feeds, {}, shape_of, shape_of) || !runs_on(graph, outputs, other)) continue;
      found.push_back(std::move(other));
      break;
    }
  }
  return found;
}

Feeds with_samples(const Graph& graph, const Tensors& outputs, const Feeds& given, const std::vector<OpenInput>& open,
                   uint64_t seed) {
  return open.empty() ? given : Sampler(graph, outputs, given, open, seed).find();
}

}  // namespace regraft::verify

regraft::Feeds regraft::generate_feeds(const Graph& graph, const Tensors& outputs, const Feeds& given) {
  std::vector<verify::OpenInput> open;
  for (const Tensor tensor : upstream(graph, outputs, given)) {
    if (role_of(tensor) == TensorRole::input && !is_fed(tensor, given)) open.push_back({tensor, tensor.shape()});
  }
  return verify::with_samples(graph, outputs, given, open);
}
