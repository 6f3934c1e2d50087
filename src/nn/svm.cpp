#include "nn/svm.h"

#include <algorithm>

#include "ops/all.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

/// [classes, classes]: where the chance of one class against another is, among those of the first of each duel, those
/// of the second, and a last entry that stands for none.
Array duel_places(int64_t classes) {
  const int64_t duels = classes * (classes - 1) / 2;
  Shape places(classes * classes, 2 * duels);
  for (int64_t first = 0, duel = 0; first < classes; ++first) {
    for (int64_t second = first + 1; second < classes; ++second, ++duel) {
      places[first * classes + second] = duel;
      places[second * classes + first] = duels + duel;
    }
  }
  return {places, {classes, classes}};
}

/// From [rows, duels] to [classes, opponents, rows].
Tensor by_opponent(Tensor of_first, int64_t classes) {
  const Tensor rows = transpose(of_first, {1, 0});
  return take(pad(concatenate({rows, 1 - rows}), {0, 0}, {1, 0}), duel_places(classes));
}

/// The largest squared distance of a row from the mean of all.
double spread_of(const Array& vectors) {
  const std::vector<double> entries = vectors.to_doubles();
  const auto width = static_cast<size_t>(vectors.shape()[1]);
  std::vector<double> centre(width);
  std::vector<double> distances(vectors.shape()[0] + 1);
  for (size_t i = 0; i < entries.size(); ++i) centre[i % width] += entries[i] / static_cast<double>(vectors.shape()[0]);
  for (size_t i = 0; i < entries.size(); ++i)
    distances[i / width] += (entries[i] - centre[i % width]) * (entries[i] - centre[i % width]);
  return std::ranges::max(distances);
}

}  // namespace

Tensor squared_distances(Tensor x, Tensor y) {
  // Less cancels around the centre.
  const Tensor centre = stop_gradient(mean(y, {0}));
  x = x - centre;
  y = y - centre;
  const Tensor products = matrix_product(-2 * x, y, {.transpose_b = true});
  return maximum(products + sum(square(y), {1}) + sum(square(x), {1}, keep_dims), 0);
}

Tensor SvmKernel::operator()(Tensor x, Tensor vectors) const {
  if (kind == Kind::radial) {
    // A narrow kernel on features that were never scaled would see little but the rounding of their squares.
    const bool needs_precision = vectors->known() && gamma * spread_of(vectors->known()) > 256;
    const DType dtype = needs_precision ? DType::float64 : x.dtype();
    const Tensor exponent = as(-gamma * squared_distances(as(x, dtype), as(vectors, dtype)), x.dtype());
    // Subnormal numbers would slow the next product down.
    return exp(maximum(exponent, -60));
  }
  const Tensor products = matrix_product(x, vectors, {.transpose_b = true});
  if (kind == Kind::linear) return products;
  const Tensor shifted = gamma * products + offset;
  if (kind == Kind::sigmoid) return tanh(shifted);
  return degree == 2 ? square(shifted) : degree == 3 ? square(shifted) * shifted : power(shifted, degree);
}

Tensor duel_scores(Tensor kernels, Tensor coefficients, const Shape& vectors_per_class) {
  const auto classes = std::ssize(vectors_per_class);
  const Tensors own_kernels = split_sizes(kernels, vectors_per_class, 1);
  const Tensors own_coefficients = split_sizes(coefficients, vectors_per_class, 1);
  std::vector<Operand> shares;
  Shape of_first;
  Shape of_second;
  for (int64_t first = 0; first < classes; ++first) {
    shares.emplace_back(matrix_product(own_kernels[first], own_coefficients[first], {.transpose_b = true}));
    for (int64_t second = first + 1; second < classes; ++second) {
      of_first.push_back(first * (classes - 1) + second - 1);
      of_second.push_back(second * (classes - 1) + first);
    }
  }
  const Tensor joined = concatenate(shares, 1);
  return take(joined, Array(of_first), 1) + take(joined, Array(of_second), 1);
}

Tensor duel_wins(Tensor scores, int64_t classes) {
  return transpose(sum(by_opponent(cast(scores > 0, DType::int32), classes), {1}), {1, 0});
}

// Minimises p Q p by coordinates. It stops where LIBSVM does, well short of the minimum, and so gives its numbers.
Tensor couple_probabilities(Tensor pairwise, int64_t classes) {
  constexpr int kMostSweeps = 100;
  ir::Graph& graph = graph_of(pairwise);
  const Tensor wins = by_opponent(clip(pairwise, 1e-7, 1 - 1e-7), classes);
  const Tensor losses = swapaxes(wins, 0, 1);
  const Tensor count = to_indices(graph, classes);
  const Tensor unit = expand_dims(one_hot(iota(count), count, pairwise.dtype()), {2});
  const Tensor diagonal = sum(square(losses), {1});
  const Tensor q = unit * diagonal - wins * losses;
  const auto is_unsettled = [&](Tensor p) {
    const Tensor qp = sum(q * p, {1});
    return max(abs(qp - sum(p * qp, {0})), {0}) >= 0.005 / static_cast<double>(classes);
  };
  const auto move_class = [&](Tensor i, const Tensors& state) -> Tensors {
    const Tensor step = (sum(state[0] * state[1], {0}) - take(state[1], i)) / take(diagonal, i);
    return {(state[0] + take(unit, i) * step) / (1 + step), (state[1] + take(q, i) * step) / (1 + step)};
  };
  const auto sweep = [&](Tensor done, const Tensors& state) -> Iteration {
    const Tensor p = where(state[1], repeat(count, {state[0], sum(q * state[0], {1})}, move_class)[0], state[0]);
    const Tensor unsettled = state[1] & is_unsettled(p);
    return {any(unsettled) & (done + 1 < kMostSweeps), {p, unsettled}};
  };
  const Tensor even = full_like(diagonal, 1 / static_cast<double>(classes));
  const Tensor unsettled = is_unsettled(even);
  // As a softmax, a loss can tell that these are probabilities.
  return softmax(log(transpose(loop(any(unsettled), {even, unsettled}, sweep).variables[0], {1, 0})));
}

}  // namespace regraft::ops
