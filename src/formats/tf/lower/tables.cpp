// Lookup tables and hashed bins. A handle stands for the table's contents; see tf/tables.h.
#include "formats/tf/tables.h"

#include <algorithm>

#include "formats/tf/lower/common.h"
#include "formats/unusable.h"
#include "nn/hashing.h"
#include "nn/lookup.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor unfilled_table(const TfNode& n) { unsupported("{}", why_unfilled(n.source())); }

Array contents_of_table(const TfNode& n) {
  const Array& known = n.input(0)->known();
  if (known.dtype() != DType::int64 || known.rank() != 2 || known.shape()[1] < 2)
    unsupported("its table is fed or computed, and cannot be read; feed or replace its outputs");
  return known;
}

Tensor find_in_table(const TfNode& n) {
  const Array contents = contents_of_table(n);
  const Tensor keys = n.input(1);
  const Tensor fallback = n.input(2);
  if (!is_integer(keys.dtype())) fail(Error::Kind::dtype, "expected integer keys, got {}", keys);
  Array values = values_in(contents, fallback.dtype());
  // A table of vectors may have only one number in each.
  if (values.rank() == 1 && fallback.rank() == 1 && fallback->type().dim(0) == 1)
    values = values.reshaped({values.size(), 1});
  return look_up(keys, keys_in(contents).cast(keys.dtype()), constant(n.graph(), values), fallback);
}

Tensor table_size(const TfNode& n) { return to_indices(n.graph(), contents_of_table(n).shape()[0]); }

Tensors export_table(const TfNode& n) {
  const Array contents = contents_of_table(n);
  return {constant(n.graph(), keys_in(contents).cast(n.dtype("Tkeys"))),
          constant(n.graph(), values_in(contents, n.dtype("Tvalues")))};
}

/// Loading has filled the table. An import may also be meant to change it.
Tensors already_filled(const TfNode& n) {
  contents_of_table(n);
  const ir::Node* table = table_behind(n.source().input(0));
  const Array keys = n.inputs().size() == 3 ? n.input(1)->known() : Array();
  const Array values = keys ? n.input(2)->known() : Array();
  const bool is_static = n.op().starts_with("Initialize") || (table && table->op.starts_with("HashTable"));
  if (!is_static && (!values || !(table_contents(keys, values) == contents_of_table(n))))
    unsupported("a table cannot be changed");
  return {};
}

/// Integers as strings, which is how TensorFlow hashes them. Nothing but a hash can read these.
constinit const OpDef decimal_op{
    .name = "decimal",
    .infer =
        [](const InferArgs& op) {
          return Types{{DType::string, op.input(0).shape}};
        },
    .decompose =
        [](const OpArgs& op) {
          const Tensor x = op.input(0);
          return Tensors{unusable(graph_of(x), {DType::string, x->type().shape}, "strings are not supported")};
        },
};

/// The dialect has refused all but plain integers.
Tensor as_string(const TfNode& n) {
  const Tensor x = n.input(0);
  // `emit` would try to fold it.
  return emit_typed(n.graph(), {.def = &decimal_op}, {x}, {facts_for({DType::string, x->type().shape})}).output();
}

Tensor hash_to_bucket(const TfNode& n) {
  const ir::Node* decimal = n.input(0)->produced_by(decimal_op);
  if (!decimal)
    unsupported("of strings, only those that AsString makes of integers can be hashed; feed or replace its outputs");
  const auto buckets = n.attr<int64_t>("num_buckets");
  if (buckets < 1) fail("expected at least one bucket, got {}", buckets);
  return bin_of(fingerprint_decimal(decimal->input(0)), buckets);
}

/// Every combination of one column from each dense feature, as a sparse tensor.
Tensors cross_features(const TfNode& n) {
  const auto is_dense_feature = [](Tensor x) { return x.dtype() == DType::int64 && x.rank() == 2; };
  if (n.attr("N", 0) != 0 || !n.attr<bool>("hashed_output") || n.attr<int64_t>("hash_key") != kCrossKey ||
      !std::ranges::all_of(n.inputs(), is_dense_feature))
    unsupported("only dense integers can be crossed, and hashed with the default key; feed or replace its outputs");
  const Tensor rows = dim_of(n.input(0), 0);
  const int64_t count = std::ssize(n.inputs());
  Tensors features;
  for (int64_t i = 0; i < count; ++i) features.push_back(expand_dims(n.input(i), all_but({0, i + 1}, count + 1)));
  const auto buckets = n.attr<int64_t>("num_buckets");
  if (buckets < 1) unsupported("a cross without buckets is not supported; feed or replace its outputs");
  const Tensor bins = merge_axes(bin_of(fingerprint_cross(features), buckets), 1, count + 1);
  const Tensor columns = dim_of(bins, 1);
  const Tensor places = iota(rows * columns);
  return {stack({truncate_divide(places, columns), fmod(places, columns)}, 1), reshape(bins, {-1}), shape_of(bins)};
}

constexpr Lowering kTables[] = {
    {"SparseCross", cross_features, kNoInputs, "output_indices output_values output_shape"},
    {"AsString", as_string, kNoInputs},
    {"StringToHashBucketFast", hash_to_bucket, kNoInputs},
    {"HashTable HashTableV2 MutableHashTable MutableHashTableV2", unfilled_table},
    {"MutableHashTableOfTensors MutableHashTableOfTensorsV2", unfilled_table},
    {"InitializeTable InitializeTableV2 LookupTableImport LookupTableImportV2", already_filled, kNoInputs, ""},
    {"InitializeTableFromTextFile InitializeTableFromTextFileV2", already_filled, kNoInputs, ""},
    {"LookupTableFind LookupTableFindV2", find_in_table, {2}},
    {"LookupTableSize LookupTableSizeV2", table_size, kNoInputs},
    {"LookupTableExport LookupTableExportV2", export_table, kNoInputs, "keys values"},
};

}  // namespace

Lowerings table_lowerings() { return kTables; }

}  // namespace regraft::tf
