#pragma once

#include "io/examples.h"
#include "io/table.h"

// Which columns of a table are the labels, and which feed each input.
namespace regraft::data {

/// Shares the columns among `wanted`, and adds them to `examples`.
void add_table(Table table, const Wanted& wanted, const LoadOptions& options, Examples& examples);

/// The words in the column of labels, if it is one of words.
std::vector<std::string> classes_in(Table table, const LoadOptions& options);

}  // namespace regraft::data
