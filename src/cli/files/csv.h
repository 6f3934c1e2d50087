#pragma once

#include <string_view>

#include "regraft/array.h"

namespace regraft::files {

struct Csv {
  /// [rows, columns]: int64 if every value is whole, so that it can feed an integer input, and otherwise float64.
  Array numbers;
  /// How many lines of titles and column names came before the numbers.
  int heading_lines = 0;
};

/// Reads a table of numbers as programs and spreadsheets save it: split by commas, semicolons, tabs or spaces, with or
/// without a heading, in UTF-8 or UTF-16. What could be read in two ways is an error that names the line.
Csv decode_csv(std::string_view bytes);

}  // namespace regraft::files
