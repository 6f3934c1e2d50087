// Which columns of a table are the labels, and which feed each input.
#include <algorithm>
#include <set>
#include <utility>

#include "io/examples.h"
#include "io/records.h"
#include "regraft/message.h"
#include "regraft/named.h"
#include "regraft/text.h"

namespace regraft::data {
namespace {

/// The column that is named as labels are, or else the only one of words, or else the last `count`.
Columns find_labels(const Table& table, const Wanted& wanted, size_t count) {
  const Columns& free = table.remaining();
  const std::vector<std::string> names = table.names(free);
  const auto is_named = [&](size_t i, const char* name) { return folded(names[i]) == name; };
  Columns named;
  Columns lettered;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] != wanted.labelled && !is_usual_for_labels(names[i])) continue;
    // Next to z, y is a coordinate.
    const bool is_coordinate = (i > 0 && is_named(i - 1, "z")) || (i + 1 < names.size() && is_named(i + 1, "z"));
    if (!is_named(i, "y")) {
      named.push_back(free[i]);
    } else if (!is_coordinate) {
      lettered.push_back(free[i]);
    }
  }
  if (named.size() > 1 && named.size() != count)
    fail("{} or {} may be the labels; choose with --labels", table.describe(named[0]), table.describe(named[1]));
  Columns worded;
  std::ranges::copy_if(free, std::back_inserter(worded), [&](size_t column) { return !table.words(column).empty(); });
  if (!named.empty()) return named;
  // Words that never come twice are ids.
  const bool has_classes =
      worded.size() == 1 && count == 1 && std::ssize(table.words(worded[0])) < table.values(worded).size();
  if (has_classes) return worded;
  if (lettered.size() == 1) return lettered;
  return {free.end() - static_cast<ptrdiff_t>(std::min(count, free.size())), free.end()};
}

Columns take_labels(Table& table, const Wanted& wanted, size_t count) {
  const Columns columns = find_labels(table, wanted, count);
  if (columns.empty()) fail("no column is left for the labels");
  std::string listed;
  for (const size_t column : columns) listed += (listed.empty() ? "" : ", ") + table.describe(column);
  print_note(text("the labels are in {}; --labels chooses others", listed));
  return table.take(columns);
}

Array numbers_in(const Table& table, const Columns& columns, std::string_view hint = "; --drop leaves a column out") {
  for (const size_t column : columns) {
    if (const std::vector<std::string> words = table.words(column); !words.empty())
      fail("{} holds words such as {}; make it the --labels, or --drop it", table.describe(column), quote(words[0]));
  }
  return table.numbers(columns, hint);
}

}  // namespace

std::vector<std::string> classes_in(Table table, const LoadOptions& options) {
  for (const auto& list : {options.drop, options.tables.columns}) {
    if (list) table.take_listed(*list);
  }
  const Columns labels =
      options.labels ? table.take_listed(*options.labels) : find_labels(table, {{}, options.target}, 1);
  return labels.size() == 1 ? table.words(labels[0]) : std::vector<std::string>();
}

void add_table(Table table, const Wanted& wanted, const LoadOptions& options, Examples& examples) {
  if (table.heading_lines() > 1) print_note(text("skipped {} heading lines of a table", table.heading_lines()));
  if (options.drop) table.take_listed(*options.drop);
  const auto feed = [&](Tensor input, const Columns& columns) {
    examples.arrays.emplace_back(input, shaped_like(numbers_in(table, columns), input.shape()));
    const std::vector<std::string> names = table.names(columns);
    const std::set<std::string> distinct(names.begin(), names.end());
    // What is not UTF-8 cannot go into a model's file.
    const auto is_sound = [](const std::string& name) { return !name.empty() && escaped(name) == name; };
    if (distinct.size() == columns.size() && std::ranges::all_of(names, is_sound))
      examples.column_names.emplace_back(input, names);
  };
  Columns labels = wanted.labelled && options.labels ? table.take_listed(*options.labels) : Columns();
  const std::optional<std::string>& listed = options.tables.columns;
  Columns columns = listed ? table.take_listed(*listed) : Columns();

  NamedTensors by_position;
  size_t needed = 0;
  bool is_open = false;
  for (const auto& [name, input] : wanted.inputs) {
    if (const Columns matching = listed ? Columns() : table.take_matching(name, input); !matching.empty()) {
      feed(input, matching);
      continue;
    }
    by_position.emplace_back(name, input);
    needed += row_size(input).value_or(0);
    is_open |= !row_size(input);
  }
  if (is_open && by_position.size() > 1) fail("cannot share columns among inputs of open sizes; use --data NAME=FILE");

  if (wanted.labelled) {
    const size_t left = table.remaining().size() + columns.size();
    if (labels.empty()) labels = take_labels(table, wanted, (is_open && !listed) || left <= needed ? 1 : left - needed);
    if (labels.size() == 1) examples.classes = table.words(labels[0]);
    examples.labels =
        examples.classes.empty()
            ? numbers_in(table, labels, "; labels must be all numbers, or all words that start with no digit")
            : table.values(labels);
  }
  if (!listed && !by_position.empty()) columns = table.take(table.remaining());
  for (const size_t column : listed ? Columns() : table.remaining())
    print_note(text("{} is not used", table.describe(column)));
  if (!is_open && columns.size() != needed) {
    fail("{} columns are left for {}, which need {}; --labels and --drop say what the others are", columns.size(),
         quote_names(by_position), needed);
  }
  examples.columns = table.names(columns);
  auto next = columns.begin();
  for (const auto& [name, input] : by_position) {
    const auto first = std::exchange(next, next + static_cast<ptrdiff_t>(row_size(input).value_or(columns.size())));
    feed(input, {first, next});
  }
}

}  // namespace regraft::data
