// Reductions and running totals.
#include <algorithm>

#include "formats/tf/lower/common.h"
#include "ir/graph.h"
#include "nn/axes.h"
#include "nn/indexing.h"
#include "nn/special.h"

namespace regraft::tf {
namespace {

using namespace ops;

template <Tensor (*Reduce)(Tensor, const Over&, bool)>
Tensor reduction(const TfNode& n) {
  const Tensor y = reduce_over(n.input(0), n.input(1), n.attr("keep_dims", false), Reduce);
  return to_tensor(n.graph(), y, n.input(0).dtype());
}

/// Whether nothing can tell which axes of size 1 the node's result has.
bool is_only_reshaped(const ir::Node& node) {
  const Tensor result = node.output();
  return !result->users().empty() && std::ranges::all_of(result->users(), [&](const ir::Node* user) {
    return user->dialect == node.dialect && user->op == "Reshape" && user->inputs().back() != result;
  });
}

/// A backward pass undoes broadcasting by a Sum and a Reshape, over axes that depend on the shapes at run time.
Tensor total(const TfNode& n) {
  const Tensor x = n.input(0);
  const Tensor axes = n.input(1);
  if (axes->known() || !(n.attr("keep_dims", false) || is_only_reshaped(n.source()))) return reduction<sum>(n);
  const Tensor sizes = shape_of(x);
  const Tensor chosen = flatten(axes);
  return sum_to(x, put(sizes, chosen, full(n.graph(), shape_of(chosen), 1, DType::int64), 0, Combine::replace));
}

Tensor euclidean_norm(Tensor x, const Over& over, bool keep) {
  return to_tensor(graph_of(x), norm(x, over, keep), x.dtype());
}

template <Tensor (*Search)(Tensor, int64_t, bool)>
Tensor arg_reduction(const TfNode& n) {
  const Tensor found = Search(n.input(0), axis_of(n.input(1), n.input(0).rank()), false);
  return as_index_type(n, found, "output_type", DType::int64);
}

template <Tensor (*Scan)(Tensor, int64_t, bool, bool)>
Tensor running(const TfNode& n) {
  const int64_t axis = axis_of(n.input(1), n.input(0).rank());
  const Tensor y = Scan(n.input(0), axis, n.attr("exclusive", false), n.attr("reverse", false));
  return to_tensor(n.graph(), y, n.input(0).dtype());
}

constexpr Lowering kReductionOps[] = {
    {"Sum", total},
    {"Mean", reduction<truncated_mean>},
    {"Prod", reduction<prod>},
    {"Max", reduction<max>},
    {"Min", reduction<min>},
    {"All", reduction<all>},
    {"Any", reduction<any>},
    {"EuclideanNorm", reduction<euclidean_norm>},
    {"ArgMax", arg_reduction<argmax>},
    {"ArgMin", arg_reduction<argmin>},
    {"Cumsum", running<running_sum>},
    {"CumulativeLogsumexp", running<running_logsumexp>},
    {"Cumprod", running<running_product>},
};

}  // namespace

Lowerings reduction_lowerings() { return kReductionOps; }

}  // namespace regraft::tf
