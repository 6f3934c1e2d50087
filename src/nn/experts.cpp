#include "nn/experts.h"

#include "ops/all.h"
#include "ops/arrays.h"

namespace regraft::ops {

Tensor dispatch_to_experts(Tensor x, Tensor choices, Tensor experts, Tensor width,
                           const std::function<Tensor(Tensor, Tensor)>& expert) {
  const Tensor flat =
      require(merge_axes(choices, 0, 2), all((choices >= 0) & (choices < experts)), "a group index is out of range");
  const Tensor chosen = squeeze(argwhere(occurrences(flat, experts) > 0), {1});
  const Tensor zeros = full(graph_of(x), {dim_of(flat, 0), width}, 0, x.dtype());
  const Tensor rows = repeat(dim_of(chosen, 0), {zeros}, [&](Tensor turn, const Tensors& done) -> Tensors {
    const Tensor index = take(chosen, turn);
    const Tensor members = squeeze(argwhere(equal(flat, index)), {1});
    const Tensor inputs = take(x, truncate_divide(members, maximum(dim_of(choices, 1), 1)));
    return {put(done[0], members, expert(index, inputs), 0, Combine::add)};
  })[0];
  return reshape(rows, {shape_of(choices), width});
}

}  // namespace regraft::ops
