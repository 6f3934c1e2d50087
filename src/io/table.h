#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/csv.h"
#include "regraft/data.h"

namespace regraft::data {

using Columns = std::vector<size_t>;

/// How many values one example has, if the input says.
std::optional<size_t> row_size(Tensor input);

/// Whether labels usually go by this name, in a table or an archive.
bool is_usual_for_labels(std::string_view name);

/// A table, and those of its columns that nothing has taken yet.
class Table {
 public:
  /// `sought` has names that columns may have, or lists of them.
  Table(std::string_view bytes, const TableOptions& options, std::vector<std::string> sought);

  int heading_lines() const { return csv_.heading_lines; }
  int64_t rows() const { return csv_.numbers.shape()[0]; }
  const Columns& remaining() const { return free_; }

  /// `list` has names, numbers that count from 1, and ranges of those.
  Columns take_listed(const std::string& list);
  /// The columns that the input was trained on; else the one that has the name of an input of one value, or those that
  /// number the values of another, as `x0` and `x1` do for `x`. None, unless they are all there.
  Columns take_matching(const std::string& name, Tensor input);
  Columns take(Columns columns);

  /// None if the table has no names.
  std::vector<std::string> names(const Columns& columns) const;
  /// Whether their names are one word with different numbers, which do not rise from column to column.
  bool are_out_of_order(const Columns& columns) const;
  std::string describe(size_t column) const;

  /// The words that the numbers of a column stand for, if it is all words.
  std::vector<std::string> words(size_t column) const;
  /// A row for each of the table's; integers if they are all whole. `hint` follows the message about a cell that is no
  /// number.
  Array numbers(const Columns& columns, std::string_view hint = "") const;
  /// The same without that check, for a column of words.
  Array values(const Columns& columns) const;

 private:
  size_t width() const { return csv_.numbers.shape()[1]; }
  std::optional<size_t> find(const std::string& name) const;

  Csv csv_;
  Columns free_;
  std::multimap<std::string, size_t> by_folded_name_;
};

}  // namespace regraft::data
