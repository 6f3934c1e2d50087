// Which columns of a table are the labels, and which feed each input.
#include <strings.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "api/named.h"
#include "array/fail.h"
#include "cli/examples.h"
#include "cli/files/csv.h"
#include "cli/parsing.h"
#include "cli/terminal.h"

namespace regraft::cli {
namespace {

using Columns = std::vector<size_t>;

/// How many values one example has, if the input says.
std::optional<size_t> row_size(Tensor input) {
  const PartialShape dims = input.shape();
  if (!dims || dims->empty()) return std::nullopt;
  const Dim size = std::accumulate(dims->begin() + 1, dims->end(), Dim(1), std::multiplies<Dim>());
  return size.is_static() ? std::optional<size_t>(size.size()) : std::nullopt;
}

/// A table, and those of its columns that nothing has taken yet.
class Table {
 public:
  explicit Table(std::string_view bytes) : csv_(files::decode_csv(bytes, files::Words::allowed)), free_(width()) {
    std::iota(free_.begin(), free_.end(), 0);
  }

  size_t remaining() const { return free_.size(); }

  /// `list` has names, or numbers that count from 1.
  Columns take_named(const std::string& list) {
    Columns columns;
    for (const std::string& item : std::ranges::count(csv_.names, list) > 0 ? std::vector{list} : split_list(list)) {
      const auto is_alike = [&](const std::string& name) { return strcasecmp(name.c_str(), item.c_str()) == 0; };
      auto named = std::ranges::find(csv_.names, item);
      if (named == csv_.names.end()) named = std::ranges::find_if(csv_.names, is_alike);
      const auto column = static_cast<size_t>(named != csv_.names.end() ? named - csv_.names.begin()
                                                                        : parse_integer(item).value_or(0) - 1);
      if (std::erase(free_, column) == 0) {
        fail(Error::Kind::not_found, "there is no column {}; choose from 1 to {}{}", quote(item), width(),
             csv_.names.empty() ? "" : " or " + quote_all(csv_.names));
      }
      columns.push_back(column);
    }
    return columns;
  }

  /// The one column that is named as labels are, or else the last `count`.
  Columns take_labels(const Wanted& wanted, size_t count) {
    Columns columns;
    for (const size_t column : free_) {
      if (column < csv_.names.size() && names_labels(csv_.names[column], wanted)) columns.push_back(column);
    }
    if (columns.size() != 1)
      columns.assign(free_.end() - static_cast<ptrdiff_t>(std::min(count, remaining())), free_.end());
    std::string listed;
    for (const size_t column : columns) {
      std::erase(free_, column);
      listed += (listed.empty() ? "" : ", ") + describe(column);
    }
    print_note(text("the labels are in {}; --labels chooses others", listed));
    return columns;
  }

  /// The column of this very name, if there is one left.
  Columns take_namesake(const std::string& name) {
    const auto column = static_cast<size_t>(std::ranges::find(csv_.names, name) - csv_.names.begin());
    return column < csv_.names.size() && std::erase(free_, column) > 0 ? Columns{column} : Columns();
  }

  std::vector<std::string> remaining_names() const {
    std::vector<std::string> names;
    for (const size_t column : free_) {
      if (column < csv_.names.size()) names.push_back(csv_.names[column]);
    }
    return names;
  }

  Columns take_first(size_t count) {
    const auto end = free_.begin() + static_cast<ptrdiff_t>(count);
    Columns columns(free_.begin(), end);
    free_.erase(free_.begin(), end);
    return columns;
  }

  /// The words that the numbers of a lone column stand for.
  std::vector<std::string> words(const Columns& columns) const {
    return columns.size() == 1 && csv_.words.contains(columns[0]) ? csv_.words.at(columns[0])
                                                                  : std::vector<std::string>();
  }

  void expect_numbers(const Columns& columns) const {
    for (const size_t column : columns) {
      if (csv_.words.contains(column)) {
        fail("{} holds words such as {}; make it the --labels, or --drop it", describe(column),
             quote(csv_.words.at(column)[0]));
      }
    }
  }

  /// Integers if they are all whole, as for the table itself.
  Array values(const Columns& columns) const {
    for (const size_t column : columns) {
      if (csv_.faults.contains(column)) fail("{}; --drop leaves a column out", csv_.faults.at(column));
    }
    const Array& all = csv_.numbers;
    const int64_t rows = all.shape()[0];
    Array picked = Array::empty(all.dtype(), {rows, std::ssize(columns)});
    const size_t size = size_of(all.dtype());
    auto* next = static_cast<char*>(picked.mutable_data());
    for (int64_t row = 0; row < rows; ++row) {
      for (const size_t column : columns)
        next = std::copy_n(static_cast<const char*>(all.data()) + (row * width() + column) * size, size, next);
    }
    const Array whole = picked.cast(DType::int64);
    return whole.to_doubles() == picked.to_doubles() ? whole : picked;
  }

 private:
  size_t width() const { return csv_.numbers.shape()[1]; }

  std::string describe(size_t column) const {
    return column < csv_.names.size() ? text("column {} ({})", column + 1, quote(csv_.names[column]))
                                      : text("column {}", column + 1);
  }

  files::Csv csv_;
  Columns free_;
};

}  // namespace

void add_table(std::string_view bytes, const Wanted& wanted, const DataArguments& arguments, Examples& examples) {
  Table table(bytes);
  if (arguments.drop) table.take_named(*arguments.drop);
  const auto feed = [&](Tensor input, const Columns& columns) {
    table.expect_numbers(columns);
    examples.arrays.emplace_back(input, shaped_like(table.values(columns), input.shape()));
  };
  NamedTensors by_position;
  for (const auto& [name, input] : wanted.inputs) {
    const Columns namesake = row_size(input) == 1U ? table.take_namesake(name) : Columns();
    if (namesake.empty()) {
      by_position.emplace_back(name, input);
    } else {
      feed(input, namesake);
    }
  }
  size_t needed = 0;
  bool is_open = false;
  for (const auto& [name, input] : by_position) {
    needed += row_size(input).value_or(0);
    is_open |= !row_size(input);
  }
  if (is_open && by_position.size() > 1) fail("cannot share columns among inputs of open sizes; use --data NAME=FILE");

  if (wanted.labelled) {
    const size_t spare = is_open || table.remaining() <= needed ? 1 : table.remaining() - needed;
    const Columns columns = arguments.labels ? table.take_named(*arguments.labels) : table.take_labels(wanted, spare);
    examples.classes = table.words(columns);
    if (examples.classes.empty()) table.expect_numbers(columns);
    examples.labels = table.values(columns);
  }
  if (!is_open && table.remaining() != needed) {
    fail("{} columns are left for {}, which need {}; --labels and --drop say what the others are", table.remaining(),
         quote_names(by_position), needed);
  }
  examples.columns = table.remaining_names();
  for (const auto& [name, input] : by_position)
    feed(input, table.take_first(row_size(input).value_or(table.remaining())));
}

}  // namespace regraft::cli
