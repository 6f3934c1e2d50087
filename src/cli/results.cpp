#include "cli/results.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "array/position.h"
#include "base/files.h"
#include "cli/commands.h"
#include "cli/files/file.h"
#include "cli/files/npy.h"
#include "cli/files/npz.h"
#include "cli/terminal.h"
#include "regraft/message.h"

namespace regraft::cli {
namespace {

constexpr int64_t kMostValuesShown = 10;

bool wants_npy(const std::string& path) { return files::extension_of(path) == ".npy"; }

std::string element(const Array& array, int64_t offset) {
  const Array one =
      Array::view(static_cast<const char*>(array.data()) + offset * size_of(array.dtype()), array.dtype(), {});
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
  if (array.size() > kMostValuesShown) return statistics(array);
  std::string values = element(array, 0);
  for (int64_t i = 1; i < array.size(); ++i) values += " " + element(array, i);
  return values;
}

}  // namespace

void check_destination(const std::optional<std::string>& path, size_t count, const std::vector<std::string>& sources) {
  if (!path) return;
  if (wants_npy(*path) && count != 1)
    throw Misuse(text("{} can hold one array, not {}; write an .npz file", *path, count));
  for (const std::string& source : sources) {
    std::error_code missing;
    if (std::filesystem::equivalent(*path, source, missing)) {
      throw Misuse(text("{} is one of the inputs; write the result to another file", *path));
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
  if (path) {
    return replace_file(*path, wants_npy(*path) ? files::encode_npy(arrays[0].second) : files::encode_npz(arrays));
  }
  std::vector<Row> rows;
  for (const auto& [name, array] : arrays) rows.push_back({name, to_string(array), summary(array)});
  print_table(rows);
}

}  // namespace regraft::cli
