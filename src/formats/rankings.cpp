#include "formats/rankings.h"

#include "ops/all.h"

namespace regraft::raising {

using namespace ops;

Tensor by_first_extreme(const CoreNode& n, const std::function<Tensor(Tensor x, int axis, bool largest)>& find) {
  const auto [axis, largest, last] = n.params<Ranking>();
  const Tensor x = n.input(0);
  return last ? dim_of(x, axis) - 1 - find(flip(x, {axis}), axis, largest) : find(x, axis, largest);
}

Tensor by_top_k(const CoreNode& n, std::string_view op, Attributes attrs) {
  const Ranking& ranking = n.params<Ranking>();
  Tensor x = moveaxis(n.input(0), ranking.axis, -1);
  if (!ranking.largest) x = is_float(x.dtype()) ? -x : ~x;
  Dims dims = x->type().dims();
  dims.back() = n.type().dim(ranking.axis);
  const Tensor count = to_tensor(n.graph(), reshape(n.input(1), Shape{}), DType::int32);
  const Tensors top =
      standard_node(n.graph(), op, {x, count}, std::move(attrs), {{x.dtype(), dims}, {DType::int32, dims}});
  return moveaxis(cast(top[1], DType::int64), -1, ranking.axis);
}

}  // namespace regraft::raising
