#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "regraft/train.h"

// The data of `regraft train`: from files to arrays that have a row for each example.
namespace regraft::cli {

/// What the files must provide.
struct Wanted {
  NamedTensors inputs;
  /// The name of the output that needs labels, if one does.
  std::optional<std::string> labelled;
};

struct Examples {
  Feeds arrays;
  /// Null unless they are wanted.
  Array labels;
  /// If the labels were words or folders, what each number stands for.
  std::vector<std::string> classes;

  /// Files for one input, which are decoded batch by batch.
  std::vector<std::string> images;
  Tensor image_input;
  /// If any of it came from a table: the names, if it has any, of the columns that were taken in order.
  std::optional<std::vector<std::string>> columns;
  /// For each input that a table with names fed, the names of its columns.
  std::vector<std::pair<Tensor, std::vector<std::string>>> column_names;
};

/// Each source is [NAME=]PATH.
Examples load_examples(const Graph& graph, const Wanted& wanted, const std::vector<std::string>& sources,
                       const DataArguments& arguments);

/// The labels, if there are any, must be among the arrays by now.
train::Dataset to_dataset(const Examples& examples, const ImageArguments& arguments);

/// Whether an array or a column of this name holds the labels, if the user does not say which does.
bool names_labels(const std::string& name, const Wanted& wanted);

/// Whether `--labels` is a path, as opposed to a key or a list of columns.
bool names_a_file(const std::optional<std::string>& labels);

/// Shares the columns of a table among `wanted`, and adds them to `examples`.
void add_table(std::string_view bytes, const Wanted& wanted, const DataArguments& arguments, Examples& examples);

/// The rows of an array in the shape that `like` has for one example, if they have as many elements.
Array shaped_like(const Array& rows, const PartialShape& like);

}  // namespace regraft::cli
