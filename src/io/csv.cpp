#include "io/csv.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/limits.h"
#include "io/records.h"
#include "regraft/message.h"

namespace regraft::data {
namespace {

/// Whether a comma has exactly three digits after it, as it would between thousands.
bool may_separate_thousands(std::string_view cell) {
  const size_t comma = cell.find(',');
  const size_t first_digit = cell.find_first_not_of("+-");
  return cell.size() == comma + 4 && comma - first_digit <= 3 && cell[first_digit] != '0';
}

/// Semicolons are what spreadsheets use where the comma is the decimal mark. Elsewhere it takes a value to prove it.
char decimal_mark_of(const Records& records) {
  for (const Record& row : records.rows) {
    for (const std::string_view cell : row.cells) {
      const size_t comma = cell.rfind(',');
      const bool is_last_mark = comma != std::string::npos && cell.find('.', comma) == std::string::npos &&
                                cell.find_first_not_of("+-0123456789.,eE") == std::string::npos && !is_words(cell);
      if (is_last_mark && (records.delimiter == ';' || !may_separate_thousands(cell))) return ',';
    }
  }
  return '.';
}

/// The different cells of a column, in order, if all of them are words.
std::vector<std::string> words_in(const std::vector<Record>& rows, size_t column) {
  std::set<std::string_view> words;
  for (const Record& row : rows) {
    if (words.insert(row[column]).second && !is_words(row[column])) return {};
  }
  return {words.begin(), words.end()};
}

/// Under names, a row may leave out the empty cells at its end.
size_t common_width(const std::vector<Record>& rows, const std::vector<std::string>& names) {
  if (!names.empty()) return names.size();
  const Record& longest = *std::ranges::max_element(rows, {}, [](const Record& row) { return row.cells.size(); });
  const size_t width = longest.cells.size();
  for (const Record& row : rows) {
    if (row.spans(width)) continue;
    if (&row == rows.data())
      fail("line {}: expected {} values, as on line {}, got {}", longest.line, row.cells.size(), row.line, width);
    fail("line {}: expected {} values, as on line {}, got {}", row.line, width, longest.line, row.cells.size());
  }
  return width;
}

}  // namespace

Csv decode_csv(std::string_view bytes, const CsvOptions& options) {
  Records records = read_records(bytes);
  const CsvHeader heading = take_header(records, options);
  const std::vector<Record>& rows = records.rows;
  Csv csv{.heading_lines = heading.lines, .names = heading.names};
  // pandas and R write the row labels under an empty name.
  const size_t first_column = csv.names.size() > 1 && csv.names[0].empty() ? 1 : 0;
  const size_t width = common_width(rows, csv.names) - first_column;
  if (first_column > 0) csv.names.erase(csv.names.begin());
  const Shape shape = {std::ssize(rows), static_cast<int64_t>(width)};
  // Short rows under many names can stand for a huge table.
  check_memory(element_count(shape) * 2 * sizeof(double));

  for (size_t column = 0; column < width; ++column) {
    if (std::vector<std::string> words = words_in(rows, first_column + column); !words.empty())
      csv.words.emplace(column, std::move(words));
  }
  const char decimal_mark = decimal_mark_of(records);
  std::set<size_t> gaps;
  std::vector<double> reals;
  std::vector<int64_t> integers;
  for (const Record& row : rows) {
    for (size_t column = 0; column < width; ++column) {
      const std::string_view cell = row[first_column + column];
      std::optional<double> value = parse_number(cell, decimal_mark);
      // In a column of words, it is the gap that is at fault.
      const bool is_first_gap = cell.empty() && gaps.insert(column).second;
      if (is_first_gap) {
        csv.faults[column] = text("line {}, column {}: the cell is empty", row.line, first_column + column + 1);
      } else if (!value && !csv.faults.contains(column)) {
        csv.faults[column] = text("line {}, column {}: expected a plain number such as 1234{}5, got {}", row.line,
                                  first_column + column + 1, decimal_mark, quote(cell.substr(0, 40)));
      }
      if (const auto words = csv.words.find(column); words != csv.words.end())
        value = static_cast<double>(std::ranges::lower_bound(words->second, cell, std::less()) - words->second.begin());
      const double real = reals.emplace_back(value.value_or(0));
      if (const std::optional<int64_t> exact = parse_whole(cell)) {
        integers.push_back(*exact);
      } else if (real == std::trunc(real) && std::abs(real) < 0x1p63) {
        integers.push_back(static_cast<int64_t>(real));
      }
    }
  }
  csv.numbers = integers.size() == reals.size() ? Array(integers, shape) : Array(reals, shape);
  return csv;
}

}  // namespace regraft::data
