#include "verify/samples.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "regraft/diff.h"
#include "regraft/message.h"
#include "regraft/named.h"
#include "regraft/ops.h"

namespace regraft::verify {
namespace {

/// What an open size becomes.
struct Sizes {
  int64_t first_axis;
  int64_t other_axes;
};

struct ValueRange {
  bool has_negatives;
  int64_t lowest_integer;
  int64_t highest_integer;
};

// The most telling comes first: a batch of 1 or positive values alone would hide faults.
constexpr Sizes kSizes[] = {{2, 8}, {2, 64}, {8, 8}, {1, 1}, {1, 224}};
constexpr ValueRange kValues[] = {{true, 1, 5}, {true, 0, 1}, {false, 1, 1}};

using Symbols = std::map<std::string, int64_t>;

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

/// An unknown rank is tried as a scalar, which is what old TensorFlow files mean by it.
Shape choose_shape(const PartialShape& like, const Sizes& sizes, Symbols& symbols) {
  Shape shape;
  for (const Dim& dim : like.value_or(Dims())) {
    const int64_t size = dim.is_static() ? dim.size() : shape.empty() ? sizes.first_axis : sizes.other_axes;
    const std::optional<std::string> name = dim.name();
    shape.push_back(name ? symbols.emplace(*name, size).first->second : size);
  }
  return shape;
}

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
  std::vector<Feeds> found;
  for (const Changes& changes : {larger, single}) {
    for (const auto& [first_axis, other_axes] : changes) {
      Feeds other = resized(feeds, open, first_axis, other_axes);
      if (std::ranges::equal(other, feeds, {}, shape_of, shape_of) || !runs_on(graph, outputs, other)) continue;
      found.push_back(std::move(other));
      break;
    }
  }
  return found;
}

Feeds with_samples(const Graph& graph, const Tensors& outputs, const Feeds& given, const std::vector<OpenInput>& open,
                   uint64_t seed) {
  if (open.empty()) return given;
  std::optional<Feeds> runnable;
  std::optional<Error> failure;
  for (const Sizes& sizes : kSizes) {
    for (const ValueRange& values : kValues) {
      Feeds feeds = given;
      Symbols symbols = symbols_bound_by(given);
      std::mt19937_64 random(open.size() + seed * 0x9e3779b9);
      for (const auto& [tensor, shape] : open) {
        if (is_sequence(tensor) || size_of(tensor.dtype()) == 0)
          unsupported("no values can be generated for {}", tensor);
        feeds.emplace_back(tensor, draw(tensor.dtype(), choose_shape(shape, sizes, symbols), values, random));
      }
      try {
        if (std::ranges::all_of(dry_run(graph, outputs, feeds, kBounded), is_telling)) return feeds;
        if (!runnable) runnable = feeds;
      } catch (const Error& error) {
        if (error.kind() == Error::Kind::unsupported) throw;
        if (!failure) failure = error;
      }
    }
    const auto is_static = [](const OpenInput& input) {
      return input.shape && std::ranges::all_of(*input.shape, &Dim::is_static);
    };
    if (std::ranges::all_of(open, is_static)) break;
  }
  if (runnable) return *runnable;
  throw failure.value().within("the model does not run on generated inputs, so give it some");
}

}  // namespace regraft::verify

regraft::Feeds regraft::generate_feeds(const Graph& graph, const Tensors& outputs, const Feeds& given) {
  std::vector<verify::OpenInput> open;
  for (const Tensor tensor : upstream(graph, outputs, given)) {
    if (role_of(tensor) == TensorRole::input && !is_fed(tensor, given)) open.push_back({tensor, tensor.shape()});
  }
  return verify::with_samples(graph, outputs, given, open);
}
