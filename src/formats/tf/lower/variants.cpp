// Ragged tensors packed into variants, which is how `tf.map_fn` passes their rows through its loop.
//
// A variant is one dense tensor. Along its first axis come a header, the row lengths of each ragged axis from the
// outermost on, and the values. The header is the number of ragged axes and the outermost size. The other axes are
// those of the values, and the integers are repeated along them.
#include <utility>
#include <vector>

#include "formats/tf/lower/lists.h"
#include "formats/tf/lower/ragged.h"
#include "formats/tf/nodes.h"

namespace regraft::tf {
namespace {

using namespace ops;

constexpr int64_t kHeaderLength = 2;

Tensor stored_exactly(Tensor values) {
  const Tensor stored = to_tensor(graph_of(values), values, kVariantDType);
  if (!is_integer(values.dtype()) || size_of(values.dtype()) < 8) return stored;
  return require(stored, all(abs(stored) < 0x1p53), "integers of more than 53 bits are not supported");
}

/// Packs a variant for each of the `outer` rows, back to back. Returns them with their lengths.
std::pair<Tensor, Tensor> pack(const Rows& outer, const std::vector<Rows>& axes, Tensor values) {
  struct Section {
    Rows rows;
    Tensor items;
  };
  const Tensor counts = outer.lengths();
  const Tensor headers = flatten(stack({full_like(counts, std::ssize(axes)), counts}, 1));
  std::vector<Section> sections{{Rows::from_lengths(full_like(counts, kHeaderLength)), headers}};
  Rows rows = outer;
  for (const Rows& axis : axes) {
    require(values, equal(rows.item_count(), axis.count()), "the row splits do not fit each other");
    sections.push_back({rows, axis.lengths()});
    rows = rows.through(axis);
  }
  require(values, equal(rows.item_count(), dim_of(values, 0)), "the row splits do not fit the values");
  sections.push_back({rows, stored_exactly(values)});

  Tensor lengths = zeros_like(counts);
  for (const Section& section : sections) lengths = lengths + section.rows.lengths();
  const Rows variants = Rows::from_lengths(lengths);
  const Tensor inner = dims_between(values, 1, values.rank());
  Tensor packed = full(graph_of(values), {variants.item_count(), inner}, 0, kVariantDType);
  Tensor starts = variants.starts();
  for (const Section& section : sections) {
    const Tensor positions = section.rows.positions_from(starts);
    const Tensor items = extend_to_rank(cast(section.items, kVariantDType), values.rank());
    packed = put(packed, positions, broadcast_to(items, {dim_of(positions, 0), inner}), 0, Combine::replace);
    starts = starts + section.rows.lengths();
  }
  return {packed, lengths};
}

/// The inputs are the splits of each ragged axis, and the values.
Tensor to_variant(const TfNode& n) {
  Tensor values = n.input(-1);
  if (values.rank() == 0) unsupported("a variant that holds a scalar is not supported");
  std::vector<Rows> axes;
  for (const Tensor splits : n.inputs_from(0, 1)) axes.push_back(Rows::from_splits(splits));
  if (!n.attr<bool>("batched_input")) {
    const Tensor size = axes.empty() ? dim_of(values, 0) : axes[0].count();
    return pack(Rows::from_lengths(expand_dims(size, {0})), axes, values).first;
  }
  if (axes.empty()) {
    if (values.rank() == 1) unsupported("variants that hold scalars are not supported");
    axes.push_back(Rows::from_lengths(broadcast_to(dim_of(values, 1), dims_of(values, {0}))));
    values = merge_axes(values, 0, 2);
  }
  const auto [packed, lengths] = pack(axes[0], {axes.begin() + 1, axes.end()}, values);
  return list_split(packed, lengths, 0);
}

/// Variants back to back, and their lengths.
Tensors joined(Tensor variants) {
  if (!variants->type().is_list()) return {variants, dims_of(variants, {0})};
  return cond(
      list_size(variants) > 0, [&] { return concatenate_with_lengths(variants); },
      [&]() -> Tensors {
        return {merge_axes(list_stack(variants), 0, 2), full(graph_of(variants), {0}, 0, DType::int64)};
      });
}

Tensors from_variant(const TfNode& n) {
  const bool is_batch = n.input(0)->type().is_list();
  const int64_t ragged_axes = n.attr<int64_t>("output_ragged_rank") - (is_batch ? 1 : 0);
  const int64_t stated = n.attr("input_ragged_rank", -1);
  if (ragged_axes < 0 || (stated >= 0 && stated != ragged_axes)) fail("the ragged ranks do not fit the variants' rank");
  const Tensors parts = joined(n.input(0));
  const Tensor packed = parts[0];
  const Tensor first_column = flatten(slice(flatten_2d(packed, 1), {0}, {1}, {1}));
  const auto integers_at = [&](Tensor positions) { return cast(take(first_column, positions), DType::int64); };

  Tensor starts = Rows::from_lengths(parts[1]).starts();
  require(packed, all(equal(integers_at(starts), ragged_axes)), "a variant has another ragged rank");
  Rows rows = Rows::from_lengths(integers_at(starts + 1));
  Tensors outputs = is_batch ? Tensors{rows.splits()} : Tensors{};
  starts = starts + kHeaderLength;
  for (int64_t i = 0; i < ragged_axes; ++i) {
    const Rows axis = Rows::from_lengths(integers_at(rows.positions_from(starts)));
    outputs.push_back(axis.splits());
    starts = starts + rows.lengths();
    rows = rows.through(axis);
  }
  for (Tensor& splits : outputs) splits = as_index_type(n, splits, "Tsplits", DType::int64);
  outputs.push_back(cast(take(packed, rows.positions_from(starts)), n.dtype("Tvalues")));
  return outputs;
}

constexpr Lowering kVariants[] = {
    {"RaggedTensorToVariant", to_variant},
    {"RaggedTensorFromVariant", from_variant, kAllInputs,
     "output_nested_splits*output_ragged_rank output_dense_values"},
};

}  // namespace

bool is_batch_of_variants(const TfNode& n, int input) {
  return n.input(input)->type().is_list() &&
         is_op(definition_of(n.source().input(input))->producer(), {"RaggedTensorToVariant", "TensorListStack"});
}

Lowerings variant_lowerings() { return kVariants; }

}  // namespace regraft::tf
