#include "nn/lookup.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/elementwise.h"
#include "ops/operands.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

template <class T>
Shape positions_in_order(const std::vector<T>& keys) {
  std::vector<std::pair<T, int64_t>> entries;
  entries.reserve(keys.size());
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    if (!std::isnan(keys[i])) entries.emplace_back(keys[i], i);
  }
  if (!std::ranges::is_sorted(entries)) std::ranges::sort(entries);
  Shape positions;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (i + 1 == entries.size() || entries[i + 1].first != entries[i].first) positions.push_back(entries[i].second);
  }
  return positions;
}

template <class T>
Array picked(const std::vector<T>& elements, const Shape& positions) {
  std::vector<T> chosen(positions.size());
  std::ranges::transform(positions, chosen.begin(), [&](int64_t position) { return elements[position]; });
  return Array(chosen);
}

/// The keys to search, which start elsewhere for each element.
struct Stretch {
  Tensor first;
  int64_t length;
};

/// Cuts the range of the keys into equal parts. Unless the keys crowd together, few lie in each.
Stretch stretch_around(Tensor x, std::span<const int64_t> keys) {
  const uint64_t range = static_cast<uint64_t>(keys.back()) - static_cast<uint64_t>(keys.front());
  const auto width = static_cast<int64_t>(range / (2 * keys.size() + 16) + 1);
  const int64_t lowest = keys.front() / width;
  Shape firsts(keys.back() / width - lowest + 2);
  for (const int64_t key : keys) ++firsts[key / width - lowest];
  const int64_t longest = std::ranges::max(firsts);
  std::exclusive_scan(firsts.begin(), firsts.end(), firsts.begin(), int64_t{0});
  for (int64_t& first : firsts) first = std::min(first, std::ssize(keys) - longest);
  const Tensor inside = clip(as(x, DType::int64), keys.front(), keys.back());
  const Tensor part = (width == 1 ? inside : truncate_divide(inside, width)) - lowest;
  return {take(constant(graph_of(x), Array(firsts)), part), longest};
}

/// Where each element of `x` is among the keys, or else -1.
Tensor positions_among(Tensor x, const Array& keys) {
  ir::Graph& graph = graph_of(x);
  const Shape order = sorted_positions(keys);
  const auto count = std::ssize(order);
  if (count == 0) return full(graph, shape_of(x), -1, DType::int64);
  const Array sorted = is_float(keys.dtype()) ? picked(keys.to_doubles(), order) : picked(keys.to_integers(), order);
  const Tensor table = constant(graph, sorted.cast(x.dtype()));
  const auto [first, length] =
      is_float(keys.dtype()) ? Stretch{{}, count} : stretch_around(x, sorted.values<int64_t>());
  const Tensor nearest = search_sorted(table, length, x, first);
  const bool is_in_order = count == keys.size() && std::ranges::is_sorted(order);
  return where(equal(take(table, nearest), x), is_in_order ? nearest : take(constant(graph, Array(order)), nearest),
               -1);
}

}  // namespace

Tensor search_sorted(Tensor keys, int64_t count, Tensor x, Tensor first) {
  if (!first) first = full(graph_of(x), shape_of(x), 0, DType::int64);
  for (; count > 1; count -= count / 2) {
    const Tensor middle = first + count / 2;
    first = where(take(keys, middle) <= x, middle, first);
  }
  return first;
}

Shape sorted_positions(const Array& keys) {
  return is_float(keys.dtype()) ? positions_in_order(keys.to_doubles()) : positions_in_order(keys.to_integers());
}

Tensor look_up(Tensor x, const Array& keys, Tensor values, const Operand& fallback) {
  if (x.dtype() != keys.dtype()) fail(Error::Kind::dtype, "the keys are {}, but it is given {}", keys.dtype(), x);
  merge_dims(keys.size(), values->type().dim(0), "the numbers of keys and of values");
  if (keys.size() == 0) {
    const Tensor filler = to_tensor(graph_of(x), fallback, values.dtype());
    return broadcast_to(filler, {shape_of(x), dims_between(values, 1, values.rank())});
  }
  Tensor positions = positions_among(x, keys);
  const std::vector<double> floats = is_float(keys.dtype()) ? keys.to_doubles() : std::vector<double>();
  const auto last_nan = std::find_if(floats.rbegin(), floats.rend(), [](double key) { return std::isnan(key); });
  if (last_nan != floats.rend()) positions = where(isnan(x), floats.rend() - last_nan - 1, positions);
  const Tensor rows = take(values, maximum(positions, 0));
  return where(extend_to_rank(positions >= 0, rows.rank()), rows, to_tensor(graph_of(x), fallback, values.dtype()));
}

}  // namespace regraft::ops
