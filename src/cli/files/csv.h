#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "regraft/array.h"

namespace regraft::files {

struct Csv {
  /// [rows, columns]: int64 if every value is whole, so that it can feed an integer input, and otherwise float64.
  Array numbers;
  /// How many lines of titles and column names came before the numbers.
  int heading_lines = 0;
  /// One for each column, if the last line of the heading has as many.
  std::vector<std::string> names = {};
  /// For each column of words, those words in order. `numbers` has their positions.
  std::map<size_t, std::vector<std::string>> words = {};
  /// For each column that is neither all numbers nor all words, what is wrong with it. Its `numbers` mean nothing.
  std::map<size_t, std::string> faults = {};
};

/// Whether a column may consist of words, such as the names of classes. If so, any other is left to the caller
/// too, in `faults`, since it may be one to drop.
enum class Words : bool { refused, allowed };

/// Reads a table of numbers as programs and spreadsheets save it: split by commas, semicolons, tabs or spaces, with or
/// without a heading, in UTF-8 or UTF-16. What could be read in two ways is an error that names the line.
Csv decode_csv(std::string_view bytes, Words words = Words::refused);

}  // namespace regraft::files
