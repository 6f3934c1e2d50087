#pragma once

#include "ops/builder.h"

// Support vector machines, as LIBSVM defines them.
namespace regraft::ops {

struct SvmKernel {
  enum class Kind : uint8_t { linear, polynomial, radial, sigmoid };
  Kind kind;
  double gamma;
  double offset;
  double degree;

  /// Between each row of `x` and each of `vectors`.
  Tensor operator()(Tensor x, Tensor vectors) const;
};

/// The squared distance from each row of `x` to each of `y`.
Tensor squared_distances(Tensor x, Tensor y);

// With several classes there is a duel for each pair: 0 against 1, 0 against 2, and so on. Above zero, the first wins.

/// [rows, duels]. The vectors are in the order of their classes, and have a coefficient against each other class.
Tensor duel_scores(Tensor kernels, Tensor coefficients, const Shape& vectors_per_class);
/// [rows, classes]: how many duels each class wins.
Tensor duel_wins(Tensor scores, int64_t classes);
/// [rows, classes], from the probability that the first class wins each duel: the second method of Wu, Lin and Weng.
Tensor couple_probabilities(Tensor pairwise, int64_t classes);

}  // namespace regraft::ops
