#include "formats/tf/checkpoint/checkpoint.h"

#include <fnmatch.h>
#include <google/protobuf/io/tokenizer.h>

#include <algorithm>
#include <filesystem>
#include <optional>

#include "base/files.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kShardPattern = "-#####-of-#####";

bool has_shard_suffix(const std::string& name) {
  return fnmatch("*-[0-9?][0-9?][0-9?][0-9?][0-9?]-of-[0-9?][0-9?][0-9?][0-9?][0-9?]", name.c_str(), 0) == 0;
}

std::string to_prefix(std::string path) {
  if (has_shard_suffix(path)) path.resize(path.size() - kShardPattern.size());
  for (const std::string_view extension : {".index", ".data"}) {
    if (path.ends_with(extension) && !is_file(path + ".index")) return path.substr(0, path.size() - extension.size());
  }
  return path;
}

/// Every shard that ought to be there, judging by one that is.
std::vector<std::string> find_shards(const std::string& prefix) {
  const fs::path folder = fs::path(prefix).parent_path();
  const std::string stem = fs::path(prefix).filename();
  std::error_code ignored;
  int count = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder.empty() ? "." : folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.size() == stem.size() + kShardPattern.size() && name.starts_with(stem) && has_shard_suffix(name)) {
      count = std::max(count, std::atoi(name.c_str() + name.rfind('-') + 1));
    }
  }
  std::vector<std::string> paths(count, prefix);
  for (int shard = 0; shard < count; ++shard) paths[shard] += shard_suffix(shard, count);
  return paths;
}

/// The prefix that a folder's `checkpoint` file names. The folder may have moved since, so only the last part counts.
std::optional<std::string> latest_in(const fs::path& folder) {
  constexpr std::string_view kField = "model_checkpoint_path: \"";
  constexpr uint64_t kLongestLine = 1 << 14;
  const std::string state =
      is_file(folder / "checkpoint") ? FileReader(folder / "checkpoint").read(0, kLongestLine) : "";
  const size_t field = state.find(kField);
  if (field == std::string::npos) return std::nullopt;
  const size_t opening = field + kField.size() - 1;
  std::string named;
  // It escapes all that is not ASCII.
  google::protobuf::io::Tokenizer::ParseString(state.substr(opening, state.find('"', opening + 1) - opening + 1),
                                               &named);
  return folder / named.substr(named.find_last_of("/\\") + 1);
}

/// The index of the folder's only checkpoint, or else the folder itself.
std::string only_one_in(const fs::path& folder) {
  std::vector<std::string> indices;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == ".index") indices.push_back(entry.path());
  }
  return indices.size() == 1 ? indices[0] : folder.string();
}

}  // namespace

std::string shard_suffix(int shard, int count) { return text("-{:05}-of-{:05}", shard, count); }

std::string checkpoint_prefix(const std::string& path) {
  if (!is_folder(path) || is_file(path + ".index")) return to_prefix(path);
  return to_prefix(latest_in(path).value_or(only_one_in(path)));
}

std::unique_ptr<Checkpoint> open_checkpoint(const std::string& path) {
  const std::string prefix = checkpoint_prefix(path);
  if (is_file(prefix + ".index")) return open_bundle(prefix);
  if (is_file(prefix)) return open_slice_tables({prefix});
  const std::vector<std::string> shards = find_shards(prefix);
  return shards.empty() ? nullptr : open_slice_tables(shards);
}

}  // namespace regraft::tf
