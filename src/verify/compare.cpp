#include "verify/compare.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <numeric>
#include <unordered_map>
#include "array/arrangement.h"

namespace regraft::verify {
namespace {

constexpr std::string_view kAxesMark = "/axes_";

struct Parts {
  std::string_view base;
  std::string_view axes;
};

Parts split(std::string_view name) {
  const auto without_port = [](std::string_view whole) {
    return whole.ends_with(":0") ? whole.substr(0, whole.size() - 2) : whole;
  };
  name = without_port(name);
  const size_t mark = name.rfind(kAxesMark);
  if (mark == std::string_view::npos) return {name, {}};
  const std::string_view axes = name.substr(mark + kAxesMark.size());
  const std::string_view in_order = std::string_view("0123456789").substr(0, axes.size());
  if (axes.empty() || !std::ranges::is_permutation(axes, in_order)) return {name, {}};
  return {without_port(name.substr(0, mark)), axes};
}

std::string as_it_is(const std::string& name) { return name; }
std::string without_port(const std::string& name) {
  const auto [base, axes] = split(name);
  return std::string(base) + '\0' + std::string(axes);
}
std::string base_of(const std::string& name) { return std::string(split(name).base); }

/// The runs of letters and digits, which every format allows.
std::string words_of(const std::string& name) {
  std::string words;
  for (const char character : split(name).base) {
    if (std::isalnum(static_cast<unsigned char>(character))) {
      words += character;
    } else if (!words.empty() && words.back() != ' ') {
      words += ' ';
    }
  }
  if (words.ends_with(' ')) words.pop_back();
  return words;
}

/// The transpose that a name such as "x/axes_0312" says was applied to x, or else the identity of this rank.
Shape axes_in(const std::string& name, int rank) {
  const std::string_view digits = split(name).axes;
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  if (std::ssize(digits) == rank) std::ranges::transform(digits, axes.begin(), [](char digit) { return digit - '0'; });
  return axes;
}

struct Tolerance {
  double relative;
  double absolute;
};

/// Room for another order of summation, through a deep network.
Tolerance tolerance_for(DType dtype) {
  switch (real_dtype(dtype)) {
    // Files hold their attributes in float32, whatever the dtype.
    case DType::float64: return {1e-6, 1e-9};
    case DType::float32: return {1e-4, 1e-6};
    case DType::float16: return {1e-2, 1e-3};
    case DType::bfloat16: return {5e-2, 1e-2};
    default: return {0, 0};
  }
}

/// From the axis order that the name `from` states to that of `to`.
Shape axes_between(const std::string& from, const std::string& to, int rank) {
  const Shape stored = axes_in(from, rank);
  Shape axes = axes_in(to, rank);
  for (int64_t& axis : axes) axis = std::ranges::find(stored, axis) - stored.begin();
  return axes;
}

double distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a - b) ? INFINITY : std::abs(a - b);
}

std::vector<double> distances(const Array& a, const Array& b) {
  if (is_complex(a.dtype()) || is_complex(b.dtype())) {
    const auto pairs = [](const Array& z) { return z.cast(DType::complex128).view_as_real(); };
    std::vector<double> parts = distances(pairs(a), pairs(b));
    for (int64_t i = 0; i < a.size(); ++i) parts[i] = std::hypot(parts[2 * i], parts[2 * i + 1]);
    parts.resize(a.size());
    return parts;
  }
  std::vector<double> result = a.to_doubles();
  std::ranges::transform(result, b.to_doubles(), result.begin(), distance);
  if (is_integer(a.dtype()) && is_integer(b.dtype())) {
    // Neighbours above 2^53 are the same double.
    const std::vector<int64_t> left = a.to_integers();
    const std::vector<int64_t> right = b.to_integers();
    for (size_t i = 0; i < result.size(); ++i) result[i] = std::max(result[i], left[i] == right[i] ? 0.0 : 1.0);
  }
  return result;
}

Comparison measured(Comparison pair, const DiffOptions& options) {
  double magnitude = 0;
  for (const double element : pair.value.view_as_real().to_doubles()) {
    if (std::isfinite(element)) magnitude = std::max(magnitude, std::abs(element));
  }
  const Tolerance first = tolerance_for(pair.value.dtype());
  const Tolerance second = tolerance_for(pair.other_value.dtype());
  pair.tolerance = options.atol.value_or(std::max(first.absolute, second.absolute)) +
                   options.rtol.value_or(std::max(first.relative, second.relative)) * magnitude;
  pair.position = {};
  pair.error = pair.value.shape() == pair.other_value.shape() ? 0 : INFINITY;
  if (pair.error > 0 || pair.value.size() == 0) return pair;

  const std::vector<double> errors = distances(pair.value, pair.other_value);
  const auto largest = std::ranges::max_element(errors);
  pair.error = *largest;
  pair.position = position_of(largest - errors.begin(), pair.value.shape());
  return pair;
}

/// The transposes that move the channels to the front and to the back.
std::vector<Shape> channel_moves(int rank) {
  if (rank < 3) return {};
  std::vector<Shape> moves(2, Shape(rank));
  for (Shape& axes : moves) std::iota(axes.begin(), axes.end(), 0);
  std::rotate(moves[0].begin() + 1, moves[0].end() - 1, moves[0].end());
  std::rotate(moves[1].begin() + 1, moves[1].begin() + 2, moves[1].end());
  return moves;
}

}  // namespace

std::vector<std::pair<size_t, size_t>> match_names(const std::vector<std::string>& a,
                                                   const std::vector<std::string>& b) {
  std::vector<std::pair<size_t, size_t>> pairs;
  std::vector<bool> a_taken(a.size());
  std::vector<bool> b_taken(b.size());
  for (const auto key_of : {as_it_is, without_port, base_of, words_of}) {
    std::unordered_map<std::string, std::pair<std::vector<size_t>, std::vector<size_t>>> groups;
    for (size_t i = 0; i < a.size(); ++i) {
      if (!a_taken[i]) groups[key_of(a[i])].first.push_back(i);
    }
    for (size_t i = 0; i < b.size(); ++i) {
      if (!b_taken[i]) groups[key_of(b[i])].second.push_back(i);
    }
    for (const auto& [key, group] : groups) {
      if (key.empty() || group.first.size() != 1 || group.second.size() != 1) continue;
      pairs.emplace_back(group.first[0], group.second[0]);
      a_taken[group.first[0]] = b_taken[group.second[0]] = true;
    }
  }
  std::ranges::sort(pairs);
  return pairs;
}

Array in_form_of(const Array& array, DType dtype) {
  if (!is_complex(dtype)) return array.view_as_real();
  const bool holds_pairs = array.dtype() == real_dtype(dtype) && array.rank() > 0 && array.shape().back() == 2;
  return holds_pairs ? array.view_as_complex() : array;
}

Comparison compare(Comparison pair, const DiffOptions& options, bool any_layout) {
  if (pair.other_value.rank() != pair.value.rank()) pair.other_value = in_form_of(pair.other_value, pair.value.dtype());
  const int rank = pair.other_value.rank();
  pair.other_value = transposed(pair.other_value, axes_between(pair.other_name, pair.name, rank));
  Comparison best = measured(pair, options);
  if (!any_layout || !best.differs()) return best;
  const Array stored = pair.other_value;
  for (const Shape& axes : channel_moves(rank)) {
    pair.other_value = transposed(stored, axes);
    const Comparison moved = measured(pair, options);
    const bool gains_the_shape =
        moved.other_value.shape() == pair.value.shape() && stored.shape() != pair.value.shape();
    if (!moved.differs() || (gains_the_shape && moved.error <= best.error)) best = moved;
  }
  return best;
}

}  // namespace regraft::verify
