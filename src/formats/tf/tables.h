#pragma once

#include <functional>

#include "formats/tf/model_file.h"
#include "ir/graph.h"

// Lookup tables of numbers. One is filled when its file is read, and is a constant from then on. As with a variable,
// its handle stands for its contents: an int64 matrix with a row for each key, in order, that holds the key and then
// the bits of each of its values.
namespace regraft::tf {

bool is_table(const ir::Node& node);
/// Whether the node makes or reads a table that has contents.
bool uses_filled_table(const ir::Node& node);
/// Whether a table has strings or changes, which only TensorFlow can do.
bool has_foreign_tables(const ir::Graph& graph);

/// For a table without contents.
std::string why_unfilled(const ir::Node& table);

/// The table that a handle stands for, even if a function makes it. Null for any other tensor.
ir::Node* table_behind(Tensor handle);

Array table_contents(const Array& keys, const Array& values);
Array keys_in(const Array& contents);
/// A vector, or a matrix if there are several for each key.
Array values_in(const Array& contents, DType dtype);

/// Leaves a table alone that is not of numbers.
void fill_table(ir::Node& table, const Array& keys, const Array& values);

/// Computes tensors of the graph that is being read.
using Fetcher = std::function<std::vector<Array>(const Tensors&)>;

/// Fills the tables that the graph initialises from tensors, or from a text file among a SavedModel's assets.
void initialize_tables(ModelFile& file, const ir::Graph& graph, const Fetcher& fetch);

}  // namespace regraft::tf
