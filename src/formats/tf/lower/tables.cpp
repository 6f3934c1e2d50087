// Lookup tables. A handle stands for the table's contents; see tf/tables.h.
#include "formats/tf/tables.h"

#include "formats/tf/lower/common.h"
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

constexpr Lowering kTables[] = {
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
