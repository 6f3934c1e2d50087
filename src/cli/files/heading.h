#pragma once

#include <string>
#include <vector>

#include "cli/files/csv.h"
#include "cli/files/records.h"

namespace regraft::files {

struct Heading {
  /// How many lines of titles, names and units there are. Comments do not count.
  int lines = 0;
  /// One for each column, or none.
  std::vector<std::string> names = {};
};

/// Takes all but the data out of a table.
Heading take_heading(Records& records, const CsvOptions& options);

}  // namespace regraft::files
