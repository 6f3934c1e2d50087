#include "cli/output.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <sstream>
#include "cli/parsing.h"
#include "regraft/message.h"

namespace regraft::cli {
namespace {

/// A longer cell pushes its own row out of line, and not all the others.
constexpr size_t kWidestColumn = 60;

size_t width_of(std::string_view cell) {
  const auto starts_character = [](unsigned char byte) { return (byte & 0xc0U) != 0x80; };
  return std::ranges::count_if(escaped(cell), starts_character);
}

void write_line(std::FILE* stream, std::string_view line) { std::fputs((escaped(line) + "\n").c_str(), stream); }

constexpr int64_t kMostValuesShown = 10;

std::string element(const Array& array, int64_t offset) {
  const Array one =
      Array::view(static_cast<const char*>(array.data()) + offset * size_of(array.dtype()), array.dtype(), {});
  if (is_complex(array.dtype())) {
    const std::vector<double> parts = one.view_as_real().to_doubles();
    return text("{:.6g}{:+.6g}j", parts[0], parts[1]);
  }
  if (is_float(array.dtype()) || is_storage(array.dtype())) return text("{:.6g}", one.to_doubles()[0]);
  const int64_t value = one.to_integers()[0];
  if (array.dtype() == DType::boolean) return value != 0 ? "true" : "false";
  return is_unsigned(array.dtype()) ? std::to_string(static_cast<uint64_t>(value)) : std::to_string(value);
}

std::string statistics(const Array& array) {
  const std::vector<double> values = array.to_doubles();
  int64_t lowest = -1;
  int64_t highest = -1;
  int64_t numbers = 0;
  double sum = 0;
  for (int64_t i = 0; i < array.size(); ++i) {
    if (std::isnan(values[i])) continue;
    if (numbers == 0 || values[i] < values[lowest]) lowest = i;
    if (numbers == 0 || values[i] > values[highest]) highest = i;
    sum += values[i];
    ++numbers;
  }
  if (numbers == 0) return "all NaN";
  return text("min {}, mean {:.6g}, max {} at {}{}", element(array, lowest), sum / static_cast<double>(numbers),
              element(array, highest), position_of(highest, array.shape()),
              numbers < array.size() ? text(", {} NaN", array.size() - numbers) : "");
}

std::string summary(const Array& array) {
  if (array.size() == 0) return "empty";
  if (array.size() > kMostValuesShown)
    return (is_complex(array.dtype()) ? "as (real, imaginary) pairs: " : "") + statistics(array.view_as_real());
  std::string values = element(array, 0);
  for (int64_t i = 1; i < array.size(); ++i) values += " " + element(array, i);
  return values;
}

std::string describe_check(const Diff& result, bool inputs_given) {
  const Comparison* worst = nullptr;
  for (const Comparison& output : result.outputs) {
    if (output.is_random) {
      print_note(text("{} is random, so only its {} was checked", quote(output.name),
                      output.has_random_shape ? "rank" : "shape"));
      continue;
    }
    if (std::ranges::any_of(output.value.view_as_real().to_doubles(), [](double x) { return std::isnan(x); })) {
      print_note(text("{} holds NaN on these inputs, in the source too; others would check more", quote(output.name)));
    }
    if (!worst || output.error > worst->error) worst = &output;
  }
  if (!worst) return "its values were not checked";
  return text("largest error {:.3g}, in {}, on {} inputs", worst->error, quote(worst->name),
              inputs_given ? "the given" : "generated");
}

}  // namespace

void print(std::string_view line) { write_line(stdout, line); }

void print_lines(const std::string& lines) {
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) print(line);
}

void print_table(const std::vector<Row>& rows, std::string_view indent) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::clamp(width_of(row[i]), widths[i], kWidestColumn);
  }
  for (const Row& row : rows) {
    std::string line(indent);
    for (size_t i = 0; i < row.size(); ++i) {
      line += row[i];
      if (i + 1 < row.size()) line.append(widths[i] - std::min(width_of(row[i]), widths[i]) + 2, ' ');
    }
    print(line);
  }
}

void print_error(std::string_view message) {
  std::fflush(stdout);
  write_line(stderr, text("regraft: error: {}", message));
}

void check_destination(const std::optional<std::string>& path, size_t count, const std::vector<std::string>& sources) {
  if (!path) return;
  if (has_extension(*path, ".npy") && count != 1)
    throw UsageError(text("{} can hold one array, not {}; write an .npz file", *path, count));
  for (const std::string& source : sources) {
    std::error_code missing;
    if (std::filesystem::equivalent(*path, source, missing)) {
      throw UsageError(text("{} is one of the inputs; write the result to another file", *path));
    }
  }
}

NamedArrays compute(const Graph& graph, const NamedTensors& tensors, const Feeds& feeds, const RunOptions& options) {
  std::vector<Fetch> fetches;
  for (const auto& [name, tensor] : tensors) fetches.emplace_back(tensor);
  const std::vector<Array> values = graph.run(fetches, feeds, options);
  NamedArrays arrays;
  for (size_t i = 0; i < values.size(); ++i) arrays.emplace_back(tensors[i].first, values[i]);
  return arrays;
}

void deliver(const NamedArrays& arrays, const std::optional<std::string>& path) {
  if (path) return data::write_arrays(*path, arrays);
  std::vector<Row> rows;
  for (const auto& [name, array] : arrays) rows.push_back({name, to_string(array), summary(array)});
  print_table(rows);
}

std::string save_checked(const Graph& graph, const ModelArguments& source, const std::string& path,
                         ConvertOptions options, const Feeds& feeds) {
  options.load.signature = source.signature;
  options.feeds = feeds;
  const std::optional<Diff> result = regraft::convert(graph, path, options);
  return text("wrote {}: {}", path,
              result ? describe_check(*result, result->feeds.size() == feeds.size()) : "not checked");
}

}  // namespace regraft::cli
