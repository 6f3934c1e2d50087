#include "cli/feeds.h"

#include <algorithm>

#include "api/named.h"
#include "base/files.h"
#include "cli/files/file.h"
#include "cli/files/image.h"
#include "cli/files/npy.h"
#include "cli/files/npz.h"
#include "cli/images.h"
#include "cli/parsing.h"
#include "cli/table.h"
#include "cli/terminal.h"
#include "regraft/message.h"

namespace regraft::cli {
namespace {

struct NamedFile {
  /// Empty for a table whose columns name the inputs.
  std::string name;
  std::string path;
};

bool is_table(const std::string& path) {
  const std::string extension = files::extension_of(path);
  return extension == ".csv" || extension == ".tsv" || extension == ".txt";
}

/// Names and paths may both hold an equals sign, so [NAME=]FILE is split where most of it makes sense.
NamedFile parse_input(const Graph& graph, const std::string& argument) {
  std::optional<NamedFile> best;
  int best_score = -1;
  for (size_t equals = argument.find('='); equals != std::string::npos; equals = argument.find('=', equals + 1)) {
    NamedFile split = {argument.substr(0, equals), argument.substr(equals + 1)};
    const int score = (graph.contains(split.name) ? 1 : 0) + (path_exists(split.path) ? 1 : 0);
    if (score == 2) return split;
    if (score >= best_score) std::tie(best, best_score) = std::pair(split, score);
  }
  if (best && !path_exists(argument)) return *best;
  const NamedTensors inputs = graph.inputs();
  if (inputs.size() > 1 && is_table(argument)) return {"", argument};
  if (inputs.size() != 1) {
    throw Misuse(text("-i {}: expected NAME=FILE, since the model has {} inputs: {}", argument, inputs.size(),
                      quote_names(inputs)));
  }
  return {inputs[0].first, argument};
}

bool fits(const Shape& shape, const Dims& dims) {
  return std::ranges::equal(shape, dims, [](int64_t size, const Dim& dim) { return !dim.is_static() || dim == size; });
}

/// A table has no rank of its own, so it takes that of the input. Its values keep their order.
Array table_for(Tensor input, const Array& table) {
  const PartialShape dims = input.shape();
  if (!dims) return table;
  const int64_t rows = table.shape()[0];
  const int64_t columns = table.shape()[1];

  // First choice: each row is one example.
  Shape examples = {rows};
  for (size_t i = 1; i < dims->size(); ++i) examples.push_back((*dims)[i].is_static() ? (*dims)[i].size() : 0);
  std::vector<Shape> candidates = {examples, {rows, columns}, {rows, columns, 1}};
  if (rows == 1 || columns == 1) candidates.insert(candidates.end(), {{table.size()}, {}});

  for (Shape& shape : candidates) {
    while (shape.size() < dims->size()) shape.insert(shape.begin(), 1);
    if (element_count(shape) == table.size() && fits(shape, *dims)) return table.reshaped(shape);
  }
  fail("{} rows of {} values do not fit {}", rows, columns, input);
}

Array pick(const NamedArrays& arrays, const std::string& name) {
  for (const auto& [key, array] : arrays) {
    if (key == name || arrays.size() == 1) return array;
  }
  fail(Error::Kind::not_found, "expected an array named {}, found {}", quote(name), quote_names(arrays));
}

Array read_table(Tensor input, const NamedFile& file, std::string_view bytes, const TableArguments& arguments) {
  Table table(bytes, arguments, {file.name});
  if (table.heading_lines() > 0) print_note(text("skipped {} heading line(s) of {}", table.heading_lines(), file.path));
  Columns columns = arguments.columns ? table.take_listed(*arguments.columns) : table.take_namesakes(file.name, input);
  if (columns.empty()) {
    columns = table.remaining();
    const std::vector<std::string> names = table.names(columns);
    if (table.are_out_of_order(columns)) {
      fail(
          "the columns {} are out of order; list them in the model's order with --columns, or keep the file's with "
          "--columns 1-{}",
          quote_all(names), columns.size());
    }
    if (names.size() > 1) {
      print_note(
          text("the model does not name the columns of {}, so they are fed in the file's order: {}; --columns "
               "gives another",
               quote(file.name), quote_all(names)));
    }
  }
  return table_for(input, table.numbers(columns));
}

Array decode(Tensor input, const NamedFile& file, std::string_view bytes, const FeedArguments& arguments) {
  if (files::is_npy(bytes)) return files::decode_npy(bytes);
  if (files::is_npz(bytes)) return pick(files::decode_npz(bytes), file.name);
  if (files::is_image(bytes)) return image_for(input, file.path, bytes, arguments.images);
  if (is_table(file.path)) return read_table(input, file, bytes, arguments.tables);
  fail(Error::Kind::file, "expected a NumPy array (.npy, .npz), a PNG or JPEG image, or a table named .csv");
}

void add(Feeds& feeds, Tensor tensor, const Array& array) {
  if (is_fed(tensor, feeds)) throw Misuse(text("{} is fed twice", tensor));
  feeds.emplace_back(tensor, array);
}

/// Feeds each input that has no value yet from the columns of its name.
void share_table(const Graph& graph, std::string_view bytes, const TableArguments& arguments, Feeds& feeds) {
  const NamedTensors inputs = graph.inputs();
  Table table(bytes, arguments, keys_of(inputs));
  const size_t fed = feeds.size();
  for (const auto& [name, input] : inputs) {
    const Columns columns = is_fed(input, feeds) ? Columns() : table.take_namesakes(name, input);
    if (!columns.empty()) feeds.emplace_back(input, table_for(input, table.numbers(columns)));
  }
  if (feeds.size() == fed)
    throw Misuse(text("-i: expected NAME=FILE, or a table whose columns name the inputs: {}", quote_names(inputs)));
}

Feeds read_archive(const Graph& graph, const std::string& path) {
  return files::decode_file(path, [&](std::string_view bytes) -> Feeds {
    if (!files::is_npz(bytes)) fail(Error::Kind::file, "--inputs expects an .npz archive; give other files with -i");
    const NamedArrays arrays = files::decode_npz(bytes);
    const NamedTensors inputs = graph.inputs();
    // What numpy.savez calls an array that was given no name.
    if (arrays.size() == 1 && inputs.size() == 1 && arrays[0].first == "arr_0") {
      return {{inputs[0].second, arrays[0].second}};
    }
    Feeds feeds;
    for (const auto& [name, array] : arrays) {
      if (!graph.contains(name)) {
        fail(Error::Kind::not_found, "the model has no tensor named {}; its inputs are {}", quote(name),
             quote_names(inputs));
      }
      add(feeds, graph[name], array);
    }
    return feeds;
  });
}

bool adjusts_images(const ImageArguments& images) {
  const ImageArguments plain;
  return images.scale || images.bgr || images.mean != plain.mean || images.deviation != plain.deviation;
}

}  // namespace

LoadedFeeds load_feeds(const Graph& graph, const FeedArguments& arguments) {
  LoadedFeeds loaded;
  bool has_image = false;
  std::vector<std::string> shared_tables;
  for (const std::string& argument : arguments.files) {
    const NamedFile file = parse_input(graph, argument);
    loaded.paths.push_back(file.path);
    if (file.name.empty()) {
      shared_tables.push_back(file.path);
      continue;
    }
    const Tensor input = graph[file.name];
    files::decode_file(file.path, [&](std::string_view bytes) {
      add(loaded.feeds, input, decode(input, file, bytes, arguments));
      has_image = has_image || files::is_image(bytes);
    });
  }
  for (const std::string& path : shared_tables) {
    files::decode_file(path,
                       [&](std::string_view bytes) { share_table(graph, bytes, arguments.tables, loaded.feeds); });
  }
  if (arguments.tables.columns && (!shared_tables.empty() || std::ranges::none_of(loaded.paths, is_table)))
    throw Misuse("--columns applies to a table that feeds one input, and there is none");
  if (!has_image && adjusts_images(arguments.images)) {
    throw Misuse("--scale, --mean, --std and --bgr apply to PNG and JPEG inputs, and there is none");
  }
  if (arguments.archive) {
    for (const auto& feed : read_archive(graph, *arguments.archive)) {
      if (!is_fed(feed.first, loaded.feeds)) loaded.feeds.push_back(feed);
    }
    loaded.paths.push_back(*arguments.archive);
  }
  return loaded;
}

}  // namespace regraft::cli
