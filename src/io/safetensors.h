#pragma once

#include <map>
#include <string>

#include "base/files.h"
#include "regraft/diff.h"

// The size of a header as a uint64, the header in JSON, and the arrays' bytes without gaps.
namespace regraft::data {

using Metadata = std::map<std::string, std::string>;

/// Before an array's name, the key of its `Arrangement`, if that is not the original one.
inline constexpr const char* kArrangementKeyPrefix = "regraft_arrangement/";

/// From the first bytes of a file.
bool is_safetensors(std::string_view head);

/// Reads the header at once, and the arrays when asked.
class SafetensorsReader {
 public:
  /// Messages call the file a `noun`.
  explicit SafetensorsReader(const std::string& path, std::string noun = "safetensors file");

  const Metadata& metadata() const { return metadata_; }
  bool holds(const std::string& name) const { return entries_.contains(name); }
  std::string arrangement_of(const std::string& name) const {
    const auto found = metadata_.find(kArrangementKeyPrefix + name);
    return found == metadata_.end() ? "" : found->second;
  }
  /// In the order of their bytes.
  NamedArrays read() const;

  [[noreturn]] void damaged() const;

 private:
  struct Entry {
    std::string dtype;
    Shape shape;
    std::pair<uint64_t, uint64_t> offsets;
  };

  std::string path_;
  std::string noun_;
  FileReader file_;
  uint64_t data_start_ = 0;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

/// The order in which they are written. With the widest elements first, each array is aligned.
NamedArrays in_file_order(NamedArrays arrays);
void write_safetensors(const std::string& path, const NamedArrays& arrays, const Metadata& metadata = {});

}  // namespace regraft::data
