#include "explain/probing.h"

#include <algorithm>

#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft::explain {
namespace {

using namespace ops;

/// Points run together until there are this many, or their largest activation has this many elements.
constexpr int64_t kPointsAtOnce = 16;
constexpr int64_t kElementsAtOnce = int64_t{1} << 22;

Tensor divide_up(const Operand& a, const Operand& b) { return floor_divide(add(a, b) - 1, b); }

Tensor score_at(Tensor score, Tensor x, Tensor point) {
  std::vector<std::pair<Tensor, Tensor>> replacements{{x, point}};
  for (const Tensor choice : held_choices(score)) replacements.emplace_back(choice, choice);
  return score.graph().copy_with({score}, replacements)[0];
}

/// Good for comparing tensors of one model.
double rough_size(Tensor tensor) {
  double size = 1;
  for (const Dim& length : tensor.shape().value_or(Dims{}))
    size *= length.is_static() ? static_cast<double>(length.size()) : 32;
  return std::max(size, 1.0);
}

}  // namespace

Tensor points_at_once(Tensor score, Tensor x) {
  // The largest activation, as a multiple of x. Those inside calls and loops cannot be seen, and are seldom smaller.
  double growth = 5;
  for (const Node node : forward_walk({x}, {.within = backward_walk({score}, {.bodies = false}), .bodies = false})) {
    for (const Tensor output : node.outputs()) growth = std::max(growth, rough_size(output) / rough_size(x));
  }
  const Tensor elements = prod(shape_of(x)) * static_cast<int64_t>(std::min<double>(growth, kElementsAtOnce));
  return clip(floor_divide(kElementsAtOnce, maximum(elements, 1)), 1, kPointsAtOnce);
}

void check_explainable(Tensor score, Tensor x) {
  const Dims sizes = score.shape().value_or(Dims{});
  // Of a batch of one, a vector can only be the classes.
  const Dims of_x = x.shape().value_or(Dims{});
  for (size_t axis = !of_x.empty() && of_x[0] == 1 ? 0 : 1; axis < sizes.size(); ++axis) {
    if (sizes[axis].is_static() && sizes[axis] != 1)
      fail("the score must be one number for each example, but is {}; pick a class with class_score", score);
  }
  if (score != x && std::ranges::count(forward_walk({x}, {.bodies = false}), score.node()) == 0)
    fail("the score, {}, is not computed from {}", score, x);
}

Tensors held_choices(Tensor score) {
  Tensors choices;
  for (const Node node : backward_walk({score}, {.bodies = false})) {
    if (node.dialect() == "core" && node.op() == "stop_gradient" && is_integer(node.outputs()[0].dtype()))
      choices.push_back(node.outputs()[0]);
  }
  return choices;
}

Tensor gradient_of(Tensor score, Tensor x) {
  const Tensor gradient = score.graph().gradients({score}, {x})[0];
  if (gradient) return gradient;
  if (!is_float(x.dtype()))
    fail(Error::Kind::dtype, "{} has no gradient; explain the floats that are made from it, such as embeddings", x);
  fail("no gradient passes from the score, {}, to {}; occlusion needs none", score, x);
}

Tensor scores_at(Tensor score, Tensor x, Tensor points) {
  return vmap([&](const Tensors& point) { return Tensors{reshape(score_at(score, x, point[0]), {-1})}; }, {points})[0];
}

Tensor gradients_at(Tensor score, Tensor x, Tensor points) {
  const auto gradient_at = [&](const Tensors& point) -> Tensors {
    return {gradient_of(score_at(score, x, point[0]), point[0])};
  };
  return vmap(gradient_at, {points})[0];
}

Tensor per_point(Tensor values, Tensor x) {
  while (values.rank() <= x.rank()) values = expand_dims(values, {-1});
  return values;
}

Tensor sum_over(const Operand& count, Tensor at_once, Tensor zeros, const std::function<Tensor(Tensor)>& terms) {
  // Chunks of one size share a program, so the last is filled up with repeats.
  const Tensor size = divide_up(count, divide_up(count, at_once));
  const auto add_chunk = [&](const Tensors& total, const Tensors& start) -> Scanned {
    const Tensor indices = start[0] + arange(0, size);
    const Tensor counts = per_point(indices < count, zeros);
    const Tensor chunk = terms(minimum(indices, add(count, zeros_like(size)) - 1));
    return {{total[0] + sum(where(counts, chunk, 0), {0})}};
  };
  return scan(add_chunk, {zeros}, {arange(0, count, size)}).state[0];
}

}  // namespace regraft::explain
