#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "io/records.h"

namespace regraft::data {

struct CsvOptions {
  /// Whether a first line that holds numbers names the columns.
  std::optional<bool> header = {};
  /// Whether the caller looks for a column of this name, which shows the line of names.
  std::function<bool(std::string_view)> is_name = [](std::string_view) { return false; };
};

struct CsvHeader {
  /// How many lines of titles, names and units there are. Comments do not count.
  int lines = 0;
  /// One for each column, or none.
  std::vector<std::string> names = {};
};

/// Takes all but the data out of a table.
CsvHeader take_header(Records& records, const CsvOptions& options);

}  // namespace regraft::data
