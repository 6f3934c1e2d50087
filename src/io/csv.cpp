#include "io/csv.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>
#include "base/limits.h"
#include "io/records.h"
#include "regraft/message.h"

namespace regraft::data {
namespace {

// Telling the data of a table from its comments, titles, names and units.

using Rows = std::span<const Record>;

bool has_number(const Record& row) { return std::ranges::any_of(row.cells, is_number); }

/// How spreadsheets, R and databases write a value that they lack.
bool is_missing(std::string_view cell) {
  constexpr std::string_view kMarks[] = {"n/a", "na", "null", "?"};
  return (cell.starts_with('#') && !is_words(cell)) || std::ranges::count(kMarks, folded(cell)) > 0;
}

/// An example whose numbers are all missing is no heading, and must be refused like any other.
bool is_all_words(const Record& row) {
  return !has_number(row) && std::ranges::any_of(row.cells, is_words) &&
         2 * std::ranges::count_if(row.cells, is_missing) <= std::ssize(row.cells);
}

/// The length of the longest row of numbers that cannot be a comment.
size_t width_of(Rows rows) {
  size_t width = 0;
  for (const Record& row : rows) {
    if (row.cells.size() > width && !row[0].starts_with('#') && has_number(row)) width = row.cells.size();
  }
  return width > 0 || rows.empty() ? width : rows.back().cells.size();
}

/// Ids, colours and tags start with `#` too, so what looks like a row is one.
bool is_comment(const Record& row, size_t width, char delimiter) {
  if (starts_with_hash(row, delimiter)) return row[0] == "#" || !row.spans(width) || !has_number(row);
  return row[0].starts_with('#') && is_all_words(row) && row.fields < width;
}

/// pandas numbers the columns that have no names, and starts again for each frame that was joined on.
bool counts_from_zero(const Cells& numbers) {
  size_t next = 0;
  for (size_t i = 0; i < numbers.size(); ++i, ++next) {
    if (i > 2 && numbers[i] == "0") next = 0;
    if (numbers[i] != std::to_string(next)) return false;
  }
  return !numbers.empty();
}

/// Whether a first row that holds numbers names the columns. It is an error if it may as well be an example.
bool names_the_columns(const Record& row, Rows below, const CsvOptions& options) {
  if (options.header) return *options.header;
  below = {std::ranges::find_if_not(below, is_all_words), below.end()};
  if (below.empty()) return false;

  Cells numbers;
  Cells words;
  std::string_view word_above_numbers;
  // Programs write every float of a column with its decimal mark, so a bare integer above them stands out.
  size_t above_floats = 0;
  for (size_t column = 0; column < row.cells.size(); ++column) {
    const std::string_view cell = row[column];
    const auto all_below = [&](const auto& test) {
      return std::ranges::all_of(below, [&](const Record& other) { return test(other[column]); });
    };
    if (is_number(cell)) {
      numbers.push_back(cell);
      if (parse_integer(cell) && all_below([](std::string_view other) { return !parse_integer(other); }))
        ++above_floats;
    } else if (is_words(cell)) {
      if (!all_below([&](std::string_view other) { return other != cell; })) return false;
      words.push_back(cell);
      if (all_below(is_number)) word_above_numbers = cell;
    }
  }

  const bool is_numbered = counts_from_zero(numbers);
  const auto is_name = [&](std::string_view word) { return options.is_name(word) && (word.size() > 1 || is_numbered); };
  if (std::ranges::any_of(words, is_name) || (is_numbered && row[0].empty())) return true;
  const bool stands_out = above_floats == numbers.size();
  if (is_numbered && numbers.size() > 1) {
    if (stands_out || !word_above_numbers.empty() || (above_floats > 0 && numbers.size() > 2)) return true;
  } else if (word_above_numbers.empty()) {
    // Years and wavelengths rise.
    const bool rises = numbers.size() > 2 && (below.size() > 3 || !words.empty()) &&
                       std::ranges::adjacent_find(numbers, std::greater_equal(), parse_integer) == numbers.end();
    if (!stands_out || !(is_numbered || rises)) return false;
  }
  const std::string cause = word_above_numbers.empty() ? quote_all({row.cells.begin(), row.cells.end()}, 4)
                                                       : quote(word_above_numbers) + " above numbers";
  fail("line {} ({}) is ambiguous: pass --header if it names the columns, or --no-header if it is data", row.line,
       cause);
}

/// Units lie below the names, and the names of groups above. Both repeat themselves and have gaps.
std::vector<std::string> names_among(const std::vector<Record>& heading, size_t width, char delimiter,
                                     const CsvOptions& options) {
  Cells best;
  std::tuple<ptrdiff_t, bool, size_t> best_score;
  for (const Record& row : heading) {
    Cells names = row.cells;
    // As numpy.savetxt writes them.
    if (names[0] == "#" && delimiter == ' ') {
      names.erase(names.begin());
    } else if (names[0].starts_with('#') && names[0] != "#") {
      names[0].remove_prefix(std::min(names[0].find_first_not_of("# "), names[0].size()));
    }
    const bool is_comment = starts_with_hash(row, delimiter);
    if (names.size() < width || (is_comment && names.size() > width)) continue;
    std::set<std::string_view> distinct(names.begin(), names.end());
    distinct.erase("");
    const std::tuple score(std::ranges::count_if(distinct, options.is_name), !is_comment, distinct.size());
    if (score > best_score) std::tie(best, best_score) = std::pair(names, score);
  }
  return {best.begin(), best.end()};
}

/// Takes all but the data out of a table, and gives its `heading_lines` and `names`.
Csv take_header(Records& records, const CsvOptions& options) {
  std::vector<Record>& rows = records.rows;
  const size_t width = width_of(rows);
  const auto is_remark = [&](const Record& row) { return is_comment(row, width, records.delimiter); };
  std::vector<Record> heading;
  // Only the last comment at the top may name the columns.
  if (const auto first = std::ranges::find_if_not(rows, is_remark); first != rows.begin() && is_all_words(first[-1]))
    heading.push_back(first[-1]);
  std::erase_if(rows, is_remark);

  // Details such as `Rows,150` are narrower than the table, and belong to the heading if names follow them.
  auto first = rows.begin();
  bool has_names = false;
  for (auto row = first; row != rows.end(); ++row) {
    const bool is_narrow = row->cells.size() < width;
    if (is_all_words(*row) && (row == first || !is_narrow)) {
      first = row + 1;
      has_names |= !is_narrow;
    } else if (has_names || !is_narrow || !is_words(row->cells[0])) {
      break;
    }
  }
  if (!has_names && first != rows.end() && names_the_columns(*first, {first + 1, rows.end()}, options))
    first = std::find_if_not(first + 1, rows.end(), is_all_words);
  if (first == rows.end()) fail("expected rows of numbers, found none");

  const auto lines = static_cast<int>(first - rows.begin());
  heading.insert(heading.end(), rows.begin(), first);
  rows.erase(rows.begin(), first);
  size_t longest = 0;
  size_t fields = 0;
  for (const Record& row : rows) {
    longest = std::max(longest, row.cells.size());
    fields = std::max(fields, row.fields);
  }
  // A title can be cut into more pieces than there are columns.
  std::erase_if(heading, [&](const Record& row) { return row.cells.size() > fields + (row[0] == "#" ? 1 : 0); });
  return {.heading_lines = lines, .names = names_among(heading, longest, records.delimiter, options)};
}

// From its cells to numbers.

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
  Csv csv = take_header(records, options);
  const std::vector<Record>& rows = records.rows;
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
  reals.reserve(element_count(shape));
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
      if (integers.size() + 1 < reals.size()) continue;  // A fraction came before.
      if (const std::optional<int64_t> exact = parse_integer(cell)) {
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
