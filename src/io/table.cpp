#include "io/table.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "io/records.h"
#include "regraft/inspect.h"
#include "regraft/message.h"

namespace regraft::data {
namespace {

/// `x_12` and `x[12]` are "x" and 12.
std::pair<std::string, std::optional<int64_t>> split_number(std::string_view name) {
  if (name.ends_with(']')) name.remove_suffix(1);
  const size_t digits = name.find_last_not_of("0123456789") + 1;
  const std::string_view stem = name.substr(0, digits);
  return {folded(stem.substr(0, stem.find_last_not_of("_[. ") + 1)), parse_integer(name.substr(digits))};
}

Csv decode_table(std::string_view bytes, const TableOptions& options, std::vector<std::string> sought) {
  if (options.columns) sought.push_back(*options.columns);
  std::vector<std::string> names;
  for (const std::string& list : sought) std::ranges::transform(split_list(list), std::back_inserter(names), folded);
  const auto is_name = [&](std::string_view cell) {
    return is_words(cell) && (is_usual_for_labels(cell) || std::ranges::count(names, folded(cell)) > 0);
  };
  return decode_csv(bytes, {options.header, is_name});
}

}  // namespace

std::optional<size_t> row_size(Tensor input) {
  const PartialShape dims = input.shape();
  if (!dims || dims->empty()) return std::nullopt;
  const Dim size = std::accumulate(dims->begin() + 1, dims->end(), Dim(1), std::multiplies<Dim>());
  return size.is_static() ? std::optional<size_t>(size.size()) : std::nullopt;
}

bool is_usual_for_labels(std::string_view name) {
  // The last is what numpy.savez calls its second array.
  constexpr std::string_view kUsual[] = {"label", "labels", "target", "targets", "class", "y", "arr_1"};
  return std::ranges::count(kUsual, folded(name)) > 0;
}

Table::Table(std::string_view bytes, const TableOptions& options, std::vector<std::string> sought)
    : csv_(decode_table(bytes, options, std::move(sought))), free_(width()) {
  std::iota(free_.begin(), free_.end(), 0);
  for (size_t column = 0; column < csv_.names.size(); ++column)
    by_folded_name_.emplace(folded(csv_.names[column]), column);
}

std::optional<size_t> Table::find(const std::string& name) const {
  Columns same;
  Columns alike;
  for (auto [entry, end] = by_folded_name_.equal_range(folded(name)); entry != end; ++entry)
    (csv_.names[entry->second] == name ? same : alike).push_back(entry->second);
  const Columns& found = same.empty() ? alike : same;
  if (found.size() > 1) fail("{} and {} have one name; choose by number", describe(found[0]), describe(found[1]));
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

Columns Table::take_listed(const std::string& list) {
  const auto last_column = static_cast<int64_t>(width());
  Columns columns;
  for (const std::string& item : find(list) ? std::vector{list} : split_list(list)) {
    const size_t dash = item.find('-');
    int64_t first = parse_integer(item.substr(0, dash)).value_or(0);
    int64_t last = dash == std::string::npos ? first : parse_integer(item.substr(dash + 1)).value_or(0);
    if (const std::optional<size_t> named = find(item)) {
      const int64_t number = static_cast<int64_t>(*named) + 1;
      // Under the names 0, 1, 2 and so on, each number would stand for two columns.
      if (first == last && first >= 1 && first <= last_column && first != number) {
        fail("{} is ambiguous: it is the name of column {}, and the number of another; write {}-{} or {}-{}",
             quote(item), number, number, number, first, first);
      }
      first = last = number;
    }
    if (first < 1 || last < first || last > last_column) {
      fail(Error::Kind::not_found, "there is no column {}; choose from 1 to {}{}", quote(item), width(),
           csv_.names.empty() ? "" : " or " + quote_all(csv_.names));
    }
    for (int64_t number = first; number <= last; ++number) columns.push_back(number - 1);
  }
  return take(columns);
}

Columns Table::take_matching(const std::string& name, Tensor input) {
  const std::optional<size_t> size = row_size(input);
  const std::vector<std::string> known = column_names(input);
  const auto is_here = [&](const std::string& column) { return find(column).has_value(); };
  if (size == known.size() && std::ranges::any_of(known, is_here)) {
    if (const auto missing = std::ranges::find_if_not(known, is_here); missing != known.end()) {
      fail(Error::Kind::not_found, "{} was trained on the columns {}, but there is no {}; --columns chooses others",
           quote(name), quote_all(known), quote(*missing));
    }
    Columns columns;
    for (const std::string& column : known) columns.push_back(find(column).value_or(0));
    return take(columns);
  }
  // TensorFlow's tensors are named after their nodes.
  const std::string stem = name.ends_with(":0") ? name.substr(0, name.size() - 2) : name;
  for (const std::string& spelling : {name, stem}) {
    const std::optional<size_t> column = size == 1U ? find(spelling) : std::nullopt;
    if (column && std::ranges::count(free_, *column) > 0) return take({*column});
  }
  std::multimap<int64_t, size_t> numbered;
  for (const size_t column : csv_.names.empty() ? Columns() : free_) {
    const auto [word, number] = split_number(csv_.names[column]);
    if (number && word == folded(stem)) numbered.emplace(*number, column);
  }
  Columns columns;
  for (const auto& [number, column] : numbered) columns.push_back(column);
  return take(columns.size() == size ? columns : Columns());
}

Columns Table::take(Columns columns) {
  for (const size_t column : columns) {
    if (std::erase(free_, column) == 0) fail("{} is chosen twice", describe(column));
  }
  return columns;
}

std::vector<std::string> Table::names(const Columns& columns) const {
  std::vector<std::string> names;
  for (const size_t column : csv_.names.empty() ? Columns() : columns) names.push_back(csv_.names[column]);
  return names;
}

bool Table::are_out_of_order(const Columns& columns) const {
  std::vector<int64_t> numbers;
  for (const std::string& name : names(columns)) {
    const auto [word, number] = split_number(name);
    if (!number || word != split_number(csv_.names[columns[0]]).first) return false;
    numbers.push_back(*number);
  }
  if (std::ranges::is_sorted(numbers)) return false;
  std::ranges::sort(numbers);
  return std::ranges::adjacent_find(numbers) == numbers.end();
}

std::string Table::describe(size_t column) const {
  return column < csv_.names.size() ? text("column {} ({})", column + 1, quote(csv_.names[column]))
                                    : text("column {}", column + 1);
}

std::vector<std::string> Table::words(size_t column) const {
  return csv_.words.contains(column) ? csv_.words.at(column) : std::vector<std::string>();
}

Array Table::numbers(const Columns& columns, std::string_view hint) const {
  for (const size_t column : columns) {
    if (csv_.faults.contains(column)) fail("{}{}", csv_.faults.at(column), hint);
  }
  return values(columns);
}

Array Table::values(const Columns& columns) const {
  const Array& all = csv_.numbers;
  Array picked = Array::empty(all.dtype(), {rows(), std::ssize(columns)});
  const size_t size = size_of(all.dtype());
  auto* next = static_cast<char*>(picked.mutable_data());
  for (int64_t row = 0; row < rows(); ++row) {
    for (const size_t column : columns)
      next = std::copy_n(static_cast<const char*>(all.data()) + (row * width() + column) * size, size, next);
  }
  const Array whole = picked.cast(DType::int64);
  return whole.to_doubles() == picked.to_doubles() ? whole : picked;
}

}  // namespace regraft::data
