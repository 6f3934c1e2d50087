#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regraft/array.h"

namespace regraft::data {

struct Csv {
  /// [rows, columns]: int64 if every value is whole, so that it can feed an integer input, and otherwise float64.
  Array numbers;
  /// How many lines of titles, column names and units came before the numbers.
  int heading_lines = 0;
  /// One for each column, if a line of the heading has as many.
  std::vector<std::string> names = {};
  /// For each column that is not all numbers, its first fault. That is left to the caller, who may not need the column.
  std::map<size_t, std::string> faults = {};
  /// For each of those that is all words, those words in order. `numbers` has their positions.
  std::map<size_t, std::vector<std::string>> words = {};
};

struct CsvOptions {
  /// Whether a first line that holds numbers names the columns.
  std::optional<bool> header = {};
  /// Whether the caller looks for a column of this name, which shows the line of names.
  std::function<bool(std::string_view)> is_name = [](std::string_view) { return false; };
};

/// Reads a table as programs and spreadsheets save it: split by commas, semicolons, tabs, bars or spaces, with or
/// without a heading. What could be read in two ways is an error that names the line.
Csv decode_csv(std::string_view bytes, const CsvOptions& options = {});

}  // namespace regraft::data
