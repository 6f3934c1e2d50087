#include "cli/files/csv.h"

#include <strings.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <set>

#include "array/fail.h"

namespace regraft::files {
namespace {

struct Line {
  int number;
  std::string_view content;
};

using Cells = std::vector<std::string>;

/// Drops a byte-order mark. UTF-16 is narrowed to ASCII, which is all that numbers need.
std::string plain_text(std::string_view bytes) {
  if (bytes.starts_with("\xef\xbb\xbf")) return std::string(bytes.substr(3));
  const bool big_endian = bytes.starts_with("\xfe\xff");
  if (!big_endian && !bytes.starts_with("\xff\xfe")) return std::string(bytes);
  std::string narrow;
  for (size_t i = 2; i + 1 < bytes.size(); i += 2) {
    narrow += bytes[big_endian ? i : i + 1] == 0 ? bytes[big_endian ? i + 1 : i] : '?';
  }
  return narrow;
}

/// The lines that are neither empty rows nor comments.
std::vector<Line> filled_lines(std::string_view rest) {
  std::vector<Line> lines;
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(rest.size(), 1));
    // A spreadsheet's errors, such as #N/A and #DIV/0!, are bad values and not comments.
    const bool comment = line.starts_with('#') && (line.size() == 1 || line[1] < 'A' || line[1] > 'Z');
    if (!comment && line.find_first_not_of(" \t,;\"") != std::string_view::npos) lines.push_back({number, line});
  }
  return lines;
}

std::string_view trimmed(std::string_view cell) {
  cell.remove_prefix(std::min(cell.find_first_not_of(" \t"), cell.size()));
  return cell.substr(0, cell.find_last_not_of(" \t") + 1);
}

bool starts_as_number(std::string_view cell) {
  const size_t digit = cell.find_first_not_of("+-.,\" \t");
  return digit < cell.size() && cell[digit] >= '0' && cell[digit] <= '9';
}

bool has_outside_quotes(std::string_view line, char wanted) {
  bool quoted = false;
  for (const char character : line) {
    if (character == wanted && !quoted) return true;
    quoted = quoted != (character == '"');
  }
  return false;
}

/// Titles may hold any punctuation, so only the rows at the end count. Commas come late, as they may be decimal marks.
char delimiter_of(std::span<const Line> lines) {
  for (size_t i = lines.size(); i-- > 0 && (i + 1 == lines.size() || starts_as_number(lines[i].content));) {
    for (const char candidate : {';', '\t', '|', ',', ' '}) {
      if (has_outside_quotes(trimmed(lines[i].content), candidate)) return candidate;
    }
  }
  return ',';
}

Cells split(std::string_view line, char delimiter) {
  Cells cells(1);
  bool quoted = false;
  for (const char character : line) {
    if (character == '"') {
      quoted = !quoted;
    } else if (character != delimiter || quoted) {
      cells.back() += character;
    } else if (delimiter != ' ' || !cells.back().empty()) {
      cells.emplace_back();
    }
  }
  for (std::string& cell : cells) cell = std::string(trimmed(cell));
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

template <class T>
std::optional<T> parse_all(std::string_view cell) {
  if (cell.starts_with('+') && !cell.starts_with("+-")) cell.remove_prefix(1);
  T value = 0;
  const auto [end, error] = std::from_chars(cell.data(), cell.data() + cell.size(), value);
  if (error != std::errc() || end != cell.data() + cell.size()) return std::nullopt;
  return value;
}

std::optional<double> parse_number(std::string cell, char decimal_mark) {
  if (strcasecmp(cell.c_str(), "true") == 0) return 1;
  if (strcasecmp(cell.c_str(), "false") == 0) return 0;
  // Beside decimal commas, a point would separate thousands.
  if (decimal_mark != '.' && cell.find('.') != std::string::npos) return std::nullopt;
  std::ranges::replace(cell, decimal_mark, '.');
  return parse_all<double>(cell);
}

/// Whether a comma has exactly three digits after it, as it would between thousands.
bool may_separate_thousands(const std::string& cell) {
  const size_t comma = cell.find(',');
  const size_t first_digit = cell.find_first_not_of("+-");
  return cell.size() == comma + 4 && comma - first_digit <= 3 && cell[first_digit] != '0';
}

/// Semicolons are what spreadsheets use where the comma is the decimal mark. Elsewhere it takes a value to prove it.
char decimal_mark_of(std::span<const Line> lines, char delimiter) {
  for (const Line& line : lines) {
    for (const std::string& cell : split(line.content, delimiter)) {
      const size_t mark = cell.find_last_of(".,");
      const bool comma_is_last = mark != std::string::npos && cell[mark] == ',' &&
                                 cell.find_first_not_of("+-0123456789.,eE") == std::string::npos;
      if (comma_is_last && (delimiter == ';' || !may_separate_thousands(cell))) return ',';
    }
  }
  return '.';
}

/// pandas and R write the row labels under an empty name.
bool names_an_index(const Cells& cells, size_t width) { return cells.size() == width && width > 1 && cells[0].empty(); }

bool is_number(const std::string& cell) { return parse_number(cell, '.') || parse_number(cell, ','); }
bool is_words(const std::string& cell) { return !cell.empty() && !starts_as_number(cell); }

/// pandas numbers the columns that have no names.
bool counts_from_zero(std::span<const std::string> cells) {
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] != std::to_string(i)) return false;
  }
  return true;
}

bool is_heading(const Cells& cells) {
  if (cells.empty() || (std::ranges::none_of(cells, is_number) && std::ranges::any_of(cells, is_words))) return true;
  return cells[0].empty() && counts_from_zero(std::span(cells).subspan(1));
}

/// With no index before them, pandas's numbers stand out only above floats, all of which it writes with a decimal mark.
bool numbers_the_columns(const Cells& cells, const Cells& below) {
  const auto has_mark = [](const std::string& cell) { return cell.find_first_of(".,") != std::string::npos; };
  return cells.size() > 2 && counts_from_zero(cells) && std::ranges::any_of(below, has_mark);
}

/// The columns in which every row has words.
decltype(Csv::words) find_words(std::span<const Line> lines, char delimiter, size_t first_column) {
  decltype(Csv::words) found;
  const Cells first = split(lines[0].content, delimiter);
  for (size_t column = first_column; column < first.size(); ++column) {
    std::set<std::string> words;
    const auto has_words = [&](const Line& line) {
      const Cells cells = split(line.content, delimiter);
      if (column >= cells.size() || !is_words(cells[column]) || is_number(cells[column])) return false;
      words.insert(cells[column]);
      return true;
    };
    if (is_words(first[column]) && std::ranges::all_of(lines, has_words))
      found[column - first_column].assign(words.begin(), words.end());
  }
  return found;
}

/// Whether the heading is as wide as the widest row. Shorter rows then have gaps in their last columns.
bool is_as_wide(const Cells& heading, std::span<const Line> lines, char delimiter) {
  size_t longest = 0;
  for (const Line& line : lines) longest = std::max(longest, split(line.content, delimiter).size());
  return longest == heading.size();
}

/// Fills in `numbers` and `faults`. Rows are padded to `least_width`.
void read_rows(std::span<const Line> lines, char delimiter, size_t first_column, size_t least_width, Words words,
               Csv& csv) {
  const char decimal_mark = decimal_mark_of(lines, delimiter);
  const size_t width = std::max(split(lines[0].content, delimiter).size(), least_width);
  std::vector<double> reals;
  std::vector<int64_t> integers;
  for (const Line& line : lines) {
    Cells cells = split(line.content, delimiter);
    cells.resize(std::max(cells.size(), least_width));
    if (cells.size() != width) {
      fail("line {}: expected {} values, as on line {}, got {}", line.number, width, lines[0].number, cells.size());
    }
    for (size_t column = first_column; column < width; ++column) {
      const std::string& cell = cells[column];
      std::optional<double> value = parse_number(cell, decimal_mark);
      if (const auto known = csv.words.find(column - first_column); known != csv.words.end())
        value = static_cast<double>(std::ranges::lower_bound(known->second, cell) - known->second.begin());
      if (!value && !csv.faults.contains(column - first_column)) {
        const std::string fault = text("line {}, column {}: expected a plain number such as 1234{}5, got {}",
                                       line.number, column + 1, decimal_mark, quote(cell.substr(0, 40)));
        if (words == Words::refused) fail("{}", fault);
        csv.faults.emplace(column - first_column, fault);
      }
      const double real = reals.emplace_back(value.value_or(0));
      if (const std::optional<int64_t> exact = parse_all<int64_t>(cell)) {
        integers.push_back(*exact);
      } else if (real == std::trunc(real) && std::abs(real) < 0x1p63) {
        integers.push_back(static_cast<int64_t>(real));
      }
    }
  }
  const Shape shape = {std::ssize(lines), static_cast<int64_t>(width - first_column)};
  csv.numbers = integers.size() == reals.size() ? Array(integers, shape) : Array(reals, shape);
}

}  // namespace

Csv decode_csv(std::string_view bytes, Words words) {
  const std::string contents = plain_text(bytes);
  const std::vector<Line> lines = filled_lines(contents);
  const char delimiter = delimiter_of(lines);
  const auto cells_of = [&](const Line& line) { return split(line.content, delimiter); };
  auto first = std::ranges::find_if_not(lines, is_heading, cells_of);
  if (first == lines.end()) fail("expected rows of numbers, found none");
  if (first == lines.begin() && lines.size() > 1 && numbers_the_columns(cells_of(lines[0]), cells_of(lines[1])))
    ++first;
  const std::span<const Line> rows(first, lines.end());
  const Cells heading = first == lines.begin() ? Cells() : cells_of(first[-1]);
  const size_t least_width = words == Words::allowed && is_as_wide(heading, rows, delimiter) ? heading.size() : 0;
  const size_t width = std::max(cells_of(*first).size(), least_width);
  const int first_column = names_an_index(heading, width) ? 1 : 0;
  Csv csv{.heading_lines = static_cast<int>(first - lines.begin())};
  if (words == Words::allowed) csv.words = find_words(rows, delimiter, first_column);
  read_rows(rows, delimiter, first_column, least_width, words, csv);
  if (heading.size() == width) csv.names.assign(heading.begin() + first_column, heading.end());
  return csv;
}

}  // namespace regraft::files
