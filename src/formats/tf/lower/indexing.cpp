// Gathering and scattering.
#include "nn/indexing.h"
#include "formats/tf/lower/common.h"
#include "ops/cases.h"

namespace regraft::tf {
namespace {

using namespace ops;

int64_t batch_dims_of(const TfNode& n) {
  const int64_t count = n.attr("batch_dims", 0);
  return count < 0 ? count + n.input(1).rank() : count;
}

Tensor gather(const TfNode& n) { return gather_batches(n.input(0), n.input(1), batch_dims_of(n), batch_dims_of(n)); }

Tensor gather_v2(const TfNode& n) {
  return gather_batches(n.input(0), n.input(1), axis_of(n.input(2), n.input(0).rank()), batch_dims_of(n));
}

Tensor checked_coordinates(const TfNode& n, Tensor coordinates) {
  const std::string policy = n.attr("bad_indices_policy", "");
  if (!policy.empty() && policy != "DEFAULT" && policy != "ERROR") {
    unsupported("the policy {} for bad indices is not supported", quote(policy));
  }
  return checked_indices(coordinates);
}

Tensor gather_at(const TfNode& n) { return gather_nd(n.input(0), checked_coordinates(n, n.input(1))); }

/// Unlike for GatherNd, a vector holds one coordinate for each update.
Tensor scatter_into(const TfNode& n, Tensor base, Tensor coordinates, Tensor updates, Combine combine) {
  return scatter_nd(base, extend_to_rank(checked_coordinates(n, coordinates), 2), updates, combine);
}

Tensor scatter_into_zeros(const TfNode& n) {
  const Tensor updates = n.input(1);
  const Combine combine = updates.dtype() == DType::boolean ? Combine::maximum : Combine::add;
  return scatter_into(n, full(n.graph(), n.input(2), 0, updates.dtype()), n.input(0), updates, combine);
}

template <Combine How>
Tensor tensor_scatter(const TfNode& n) {
  return scatter_into(n, n.input(0), n.input(1), n.input(2), How);
}

Tensor tensor_scatter_sub(const TfNode& n) {
  return scatter_into(n, n.input(0), n.input(1), -n.input(2), Combine::add);
}

Tensors dynamic_partition(const TfNode& n) {
  const auto count = n.attr<int64_t>("num_partitions");
  const Tensor rows = merge_axes(n.input(0), 0, n.input(1).rank());
  const Tensor partitions = reshape(n.input(1), {dim_of(rows, 0)});
  require(rows, all((partitions >= 0) & (partitions < count)), "a partition is out of range");
  Tensors parts;
  for (int64_t i = 0; i < count; ++i) parts.push_back(compress(rows, equal(partitions, i)));
  return parts;
}

/// The inputs are all the indices and then all the data. Of several rows for one place, the last wins.
Tensor dynamic_stitch(const TfNode& n) {
  const int count = static_cast<int>(n.inputs().size()) / 2;
  Tensors places;
  Tensors rows;
  for (int i = 0; i < count; ++i) {
    places.push_back(flatten(n.input(i)));
    rows.push_back(merge_axes(n.input(count + i), 0, n.input(i).rank()));
  }
  const Tensor indices = checked_indices(concatenate(to_operands(places)));
  const Tensor data = concatenate(to_operands(rows));
  const Tensor zeros = full(n.graph(), {count_of_ids(indices), dims_between(data, 1, data.rank())}, 0, data.dtype());
  return put(zeros, indices, data, 0, Combine::replace);
}

Tensor sparse_to_dense(const TfNode& n) {
  const Tensor coordinates = extend_to_rank(checked_indices(n.input(0)), 2);
  const Tensor base = broadcast_to(n.input(3), n.input(1));
  return scatter_nd(base, coordinates, broadcast_to(n.input(2), {dim_of(coordinates, 0)}), Combine::replace);
}

/// Whatever their names say, these give a new tensor.
template <Combine How, int Sign = 1>
Tensor change_rows(const TfNode& n) {
  const Tensor rows = to_indices(n.graph(), n.input(1)) % dim_of(n.input(0), 0);
  return put(n.input(0), rows, Sign > 0 ? n.input(2) : -n.input(2), 0, How);
}

constexpr Lowering kIndexingOps[] = {
    {"Gather ResourceGather", gather},
    {"GatherV2", gather_v2},
    {"GatherNd ResourceGatherNd", gather_at},
    {"ScatterNd", scatter_into_zeros},
    {"ScatterNdNonAliasingAdd TensorScatterAdd", tensor_scatter<Combine::add>},
    {"TensorScatterUpdate", tensor_scatter<Combine::replace>},
    {"TensorScatterSub", tensor_scatter_sub},
    {"TensorScatterMax", tensor_scatter<Combine::maximum>},
    {"TensorScatterMin", tensor_scatter<Combine::minimum>},
    {"Where", unary<argwhere>, kNoInputs},
    {"DynamicPartition", dynamic_partition, kAllInputs, "outputs*num_partitions"},
    {"DynamicStitch ParallelDynamicStitch", dynamic_stitch},
    {"SparseToDense", sparse_to_dense},
    {"InplaceUpdate", change_rows<Combine::replace>},
    {"InplaceAdd", change_rows<Combine::add>},
    {"InplaceSub", change_rows<Combine::add, -1>},
};

}  // namespace

Lowerings indexing_lowerings() { return kIndexingOps; }

}  // namespace regraft::tf
