// From the paths that people have at hand to the model that they mean.
#include <filesystem>
#include <tuple>

#include "base/files.h"
#include "formats/tf/checkpoint/checkpoint.h"
#include "formats/tf/read.h"

namespace regraft::tf {
namespace {

namespace fs = std::filesystem;

/// The subfolder with the highest number for a name that holds a model, or "".
std::string newest_version(const std::string& folder) {
  std::tuple<size_t, std::string, std::string> newest;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    std::string digits = entry.path().filename();
    if (digits.find_first_not_of("0123456789") != std::string::npos) continue;
    digits.erase(0, digits.find_first_not_of('0'));
    if (is_folder(entry.path()) && sniff({entry.path()})) {
      newest = std::max(newest, {digits.size(), digits, entry.path()});
    }
  }
  return std::get<2>(newest);
}

}  // namespace

std::string locate(const std::string& path) {
  if (is_folder(path)) {
    if (sniff({path})) return path;
    if (std::string version = newest_version(path); !version.empty()) return version;
  }
  const std::string prefix = checkpoint_prefix(path);
  const bool is_another_file = prefix == path && is_file(path);
  return !is_another_file && is_file(prefix + ".meta") ? prefix + ".meta" : path;
}

std::string folder_of_saved_model(const std::string& path) {
  const fs::path file(path);
  const fs::path folder = file.has_parent_path() ? file.parent_path() : ".";
  const bool is_named_so = file.filename() == "saved_model.pb" || file.filename() == "saved_model.pbtxt";
  return is_named_so && is_file(path) && is_folder(folder / "variables") ? folder.string() : path;
}

}  // namespace regraft::tf
