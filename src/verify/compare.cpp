#include "verify/compare.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <numeric>
#include <unordered_map>
#include "array/arrangement.h"
#include "array/convert.h"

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

/// A large array is read in pieces of this many elements, which stay in the cache.
constexpr int64_t kPiece = 2048;

/// The piece of a real array that starts at `first`.
template <class T>
std::vector<T> piece_of(const Array& array, int64_t first, int64_t length = kPiece) {
  std::vector<T> piece(std::min(length, array.size() - first));
  convert(static_cast<const std::byte*>(array.data()) + first * size_of(array.dtype()), array.dtype(), piece.data(),
          std::is_integral_v<T> ? DType::int64 : DType::float64, std::ssize(piece));
  return piece;
}

/// For a piece. The arrays are both real or both complex.
std::vector<double> distances(const Array& a, const Array& b, int64_t first, int64_t length = kPiece) {
  if (is_complex(a.dtype())) {
    std::vector<double> parts = distances(a.view_as_real(), b.view_as_real(), 2 * first, 2 * length);
    for (size_t i = 0; i < parts.size() / 2; ++i) parts[i] = std::hypot(parts[2 * i], parts[2 * i + 1]);
    parts.resize(parts.size() / 2);
    return parts;
  }
  std::vector<double> result = piece_of<double>(a, first, length);
  std::ranges::transform(result, piece_of<double>(b, first, length), result.begin(), distance);
  if (is_integer(a.dtype()) && is_integer(b.dtype())) {
    // Neighbours above 2^53 are the same double.
    const std::vector<int64_t> left = piece_of<int64_t>(a, first);
    const std::vector<int64_t> right = piece_of<int64_t>(b, first);
    for (size_t i = 0; i < result.size(); ++i) result[i] = std::max(result[i], left[i] == right[i] ? 0.0 : 1.0);
  }
  return result;
}

double largest_finite_magnitude(const Array& array) {
  double magnitude = 0;
  for (int64_t first = 0; first < array.size(); first += kPiece) {
    for (const double element : piece_of<double>(array, first)) {
      if (std::abs(element) > magnitude && std::isfinite(element)) magnitude = std::abs(element);
    }
  }
  return magnitude;
}

Comparison measured(Comparison pair, const DiffOptions& options) {
  const double magnitude = largest_finite_magnitude(pair.value.view_as_real());
  const Tolerance first = tolerance_for(pair.value.dtype());
  const Tolerance second = tolerance_for(pair.other_value.dtype());
  pair.tolerance = options.atol.value_or(std::max(first.absolute, second.absolute)) +
                   options.rtol.value_or(std::max(first.relative, second.relative)) * magnitude;
  pair.position = {};
  pair.error = pair.value.shape() == pair.other_value.shape() ? 0 : INFINITY;
  if (pair.error > 0 || pair.value.size() == 0) return pair;

  const bool is_mixed = is_complex(pair.value.dtype()) != is_complex(pair.other_value.dtype());
  const Array a = is_mixed ? pair.value.cast(DType::complex128) : pair.value;
  const Array b = is_mixed ? pair.other_value.cast(DType::complex128) : pair.other_value;
  int64_t worst = 0;
  for (int64_t start = 0; start < a.size(); start += kPiece) {
    const std::vector<double> errors = distances(a, b, start);
    if (std::ranges::none_of(errors, [&](double error) { return error > pair.error; })) continue;
    const auto largest = std::ranges::max_element(errors);
    pair.error = *largest;
    worst = start + (largest - errors.begin());
  }
  pair.position = position_of(worst, a.shape());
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
