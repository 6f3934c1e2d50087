#include "cli/parsing.h"

#include <strings.h>

#include <cctype>
#include <filesystem>

#include "regraft/named.h"

namespace regraft::cli {
namespace {

[[noreturn]] void bad_shape(const std::string& argument) {
  throw UsageError(text("--shape {}: expected NAME=SIZES, such as image=1,3,224,224 or x=batch,?,8", quote(argument)));
}

std::pair<std::string, Dims> parse_shape(const std::string& argument) {
  // The name may hold an equals sign, but the sizes cannot.
  const size_t equals = argument.rfind('=');
  if (equals == std::string::npos || equals == 0) bad_shape(argument);
  Dims dims;
  for (const std::string& item : split_list(argument.substr(equals + 1))) {
    if (item == "?" || item == "-1" || item == "None") {
      dims.push_back(Dim::unknown());
    } else if (const int64_t size = parse_integer(item).value_or(-1); size >= 0) {
      dims.emplace_back(size);
    } else if (std::isalpha(static_cast<unsigned char>(item[0]))) {
      dims.emplace_back(item);
    } else {
      bad_shape(argument);
    }
  }
  return {argument.substr(0, equals), dims};
}

/// Names and paths may both hold an equals sign, so it is split where most of it makes sense.
data::InputFile parse_file(const Graph& graph, const std::string& argument) {
  data::InputFile best = {"", argument};
  int best_score = exists(argument) ? 2 : 0;
  for (size_t equals = argument.find('='); equals != std::string::npos; equals = argument.find('=', equals + 1)) {
    data::InputFile split = {argument.substr(0, equals), argument.substr(equals + 1)};
    const int score = (graph.contains(split.input) ? 1 : 0) + (exists(split.path) ? 1 : 0);
    if (score == 2) return split;
    if (score >= best_score) std::tie(best, best_score) = std::pair(split, score);
  }
  return best;
}

}  // namespace

bool has_extension(const std::string& path, const std::string& extension) {
  return strcasecmp(std::filesystem::path(path).extension().c_str(), extension.c_str()) == 0;
}

bool exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

Graph load_model(const ModelArguments& arguments) {
  LoadOptions options = {.checkpoint = arguments.checkpoint, .signature = arguments.signature};
  if (!arguments.tags.empty()) options.tags = arguments.tags;
  for (const std::string& argument : arguments.shapes) {
    // A name may hold a colon too.
    const size_t colon = argument.find(':', argument.rfind('='));
    const auto [shape, is_new] = options.input_shapes.insert(parse_shape(argument.substr(0, colon)));
    if (colon != std::string::npos) options.input_dtypes[shape->first] = parse_dtype(argument.substr(colon + 1));
    if (!is_new) throw UsageError(text("--shape is given twice for {}", quote(shape->first)));
  }
  return load(arguments.path, options);
}

NamedTensors::value_type as_floats(const Graph& graph, const NamedTensors::value_type& named) {
  const std::string name = named.first + "/dequantized";
  return is_integer(named.second.dtype()) && graph.contains(name) ? std::pair(name, graph[name]) : named;
}

NamedTensors choose_outputs(const Graph& graph, const std::vector<std::string>& fetches) {
  NamedTensors outputs = fetches.empty() ? graph.outputs() : look_up(graph, fetches);
  if (outputs.empty()) throw UsageError("the model declares no outputs; name a tensor with --fetch");
  return outputs;
}

std::vector<data::InputFile> parse_files(const Graph& graph, const std::vector<std::string>& arguments) {
  std::vector<data::InputFile> files;
  for (const std::string& argument : arguments) files.push_back(parse_file(graph, argument));
  return files;
}

LoadedFeeds load_feeds(const Graph& graph, const FeedArguments& arguments) {
  const std::vector<data::InputFile> files = parse_files(graph, arguments.files);
  LoadedFeeds loaded{data::read_feeds(graph, {arguments.archive, files, arguments.images, arguments.tables})};
  for (const data::InputFile& file : files) loaded.paths.push_back(file.path);
  if (arguments.archive) loaded.paths.push_back(*arguments.archive);
  return loaded;
}

}  // namespace regraft::cli
