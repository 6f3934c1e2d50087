#include "formats/formulas.h"

#include "ops/all.h"
#include "ops/cases.h"
#include "passes/activations.h"

namespace regraft::raising {

using namespace ops;

/// Each step joins every stretch of the recurrence to the one before it, which doubles their length.
Tensor raise_recurrence(const CoreNode& n) {
  const Running& running = n.params<Running>();
  const Tensor size = dim_of(n.input(0), running.axis);
  const Tensor position = iota(size);
  const auto step = [&](Tensor iteration, const Tensors& state) -> Tensors {
    const Tensor distance = left_shift(1, iteration);
    const Tensor source = running.reverse ? position + distance : position - distance;
    const Tensor has_source = (source >= 0) & (source < size);
    const auto earlier = [&](Tensor x) { return take(x, where(has_source, source, 0), running.axis); };
    const Tensor joins = align_with_axis(has_source, running.axis, state[0].rank());
    return {where(joins, state[0] * earlier(state[0]), state[0]),
            where(joins, state[0] * earlier(state[1]) + state[1], state[1])};
  };
  const Tensor steps = sum(left_shift(1, iota(to_indices(n.graph(), 62))) < size);
  if (!steps->known()) return repeat(steps, n.inputs(), step)[1];
  Tensors state = n.inputs();
  for (int64_t iteration = 0; iteration < steps->known().to_integers()[0]; ++iteration)
    state = step(to_indices(n.graph(), iteration), state);
  return state[1];
}

Tensor regroup_gelu(const ir::Node& node) {
  const auto [x, approximate] = has_ranks(node) ? match_gelu(node) : GeluMatch{};
  return x && !approximate && x.dtype() == DType::float32 ? gelu(x) : Tensor();
}

}  // namespace regraft::raising
