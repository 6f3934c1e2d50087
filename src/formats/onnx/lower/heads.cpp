#include "formats/onnx/lower/heads.h"

#include <limits>

#include "nn/all.h"

namespace regraft::onnx {

using namespace ops;

Tensor split_heads(Tensor x, int64_t heads) {
  if (x.rank() == 4) return x;
  if (x.rank() != 3 || heads < 1) fail("cannot split {} into {} heads", x, heads);
  return swapaxes(reshape(x, {dims_between(x, 0, 2), heads, truncate_divide(dim_of(x, 2), heads)}), 1, 2);
}

Tensor merge_heads(Tensor x) { return merge_axes(swapaxes(x, 1, 2), 2, 4); }

Tensor repeat_heads(Tensor x, Tensor like) {
  if (x->type().dim(1) == like->type().dim(1)) return x;
  const Tensor heads = dim_of(like, 1);
  x = require(x, equal(fmod(heads, dim_of(x, 1)), 0), "the number of heads must be a multiple of that of the keys");
  return take(x, truncate_divide(iota(heads) * dim_of(x, 1), heads), 1);
}

Tensor after_past(Tensor past, Tensor x) { return past ? concatenate({past, x}, 2) : x; }

Tensor attention_scores(const OnnxNode& n, Tensor queries, Tensor keys) {
  const double scale = n.attr("scale", 0.0f);
  const Tensor scaled = scale != 0 ? queries * scale : queries / sqrt(cast(dim_of(queries, 3), queries.dtype()));
  return matrix_product(scaled, as(repeat_heads(keys, queries), queries.dtype()), {.transpose_b = true});
}

Tensor soft_capped(const OnnxNode& n, Tensor scores) {
  const double cap = n.attr("softcap", 0.0f);
  return cap > 0 ? tanh(scores / cap) * cap : scores;
}

Tensor steps_ahead(Tensor scores, Tensor offset) {
  return iota_along(scores, 3) - iota_along(scores, 2) - (offset.rank() > 0 ? align_with_axis(offset, 0, 4) : offset);
}

Tensor masked(Tensor scores, Tensor visible) {
  return where(visible, scores, -std::numeric_limits<double>::infinity());
}

Tensor rotate(Tensor x, Tensor cosines, Tensor sines, bool interleaved) {
  const Tensor pairs = dim_of(cosines, 2);
  const Tensor end = 2 * pairs;
  const Tensor first = interleaved ? slice(x, {0}, {end}, {3}, {2}) : slice(x, {0}, {pairs}, {3});
  const Tensor second = interleaved ? slice(x, {1}, {end}, {3}, {2}) : slice(x, {pairs}, {end}, {3});
  cosines = expand_dims(cosines, {1});
  sines = expand_dims(sines, {1});
  const Tensor both = stack({first * cosines - second * sines, first * sines + second * cosines}, interleaved ? 4 : 3);
  const Tensor turned = merge_axes(both, 3, 5);
  return turned->type().dim(3) == x->type().dim(3) ? turned
                                                   : concatenate({turned, slice(x, {end}, {kPastEnd}, {3})}, 3);
}

}  // namespace regraft::onnx
