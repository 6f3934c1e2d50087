#include "regraft/diff.h"

#include <fstream>
#include <sstream>

#include "cli/commands.h"
#include "cli/feeds.h"
#include "cli/files/file.h"
#include "cli/files/npz.h"
#include "cli/parsing.h"
#include "cli/terminal.h"
#include "regraft/message.h"

namespace regraft::cli {
namespace {

/// A Keras file is a zip archive too, but one that names no array near its start.
bool is_record(const std::string& path) {
  std::string head(512, '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head));
  return files::is_npz(head) && (files::extension_of(path) == ".npz" || head.find(".npy") != std::string::npos);
}

NamedArrays read_record(const std::string& path) {
  return files::decode_file(path, [](std::string_view bytes) { return files::decode_npz(bytes); });
}

}  // namespace

void diff(const DiffArguments& arguments) {
  Graph graph = load_model(arguments.model);
  const bool has_record = is_record(arguments.other);
  if (!has_record || !arguments.fetches.empty()) set_outputs(graph, choose_outputs(graph, arguments.fetches));
  const DiffOptions options = {load_feeds(graph, arguments.feeds).feeds, arguments.tolerances.rtol,
                               arguments.tolerances.atol, arguments.outputs_only};
  const Diff result = has_record ? regraft::diff(graph, read_record(arguments.other), options)
                                 : regraft::diff(graph, load_counterpart(arguments.other, arguments.model), options);
  std::istringstream report(to_string(result));
  for (std::string line; std::getline(report, line);) print(line);
  if (const Comparison* first = result.first()) {
    fail("{} and {} differ, first at {}", arguments.model.path, arguments.other, quote(first->name));
  }
}

}  // namespace regraft::cli
