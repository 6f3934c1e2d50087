#pragma once

#include <map>
#include <string>

#include "base/files.h"
#include "formats/tf/checkpoint/blocks.h"
#include "formats/tf/checkpoint/checkpoint.h"

namespace regraft::tf {

/// Collects a version 2 checkpoint of one shard.
class CheckpointWriter {
 public:
  void add(const std::string& key, Array value);
  /// Puts the parts of each tensor together. False if they do not make up the whole.
  bool add(const std::vector<std::pair<Place, Array>>& parts);
  /// A scalar.
  void add_string(const std::string& key, const std::string& value);
  void add(const RawEntry& entry) { entries_[entry.key] = {entry.description, entry.bytes}; }

  bool empty() const { return entries_.empty(); }

  /// Writes two files, one after the other, so `prefix` should lie in a scratch folder.
  void write(const std::string& prefix) const;

 private:
  struct Entry {
    std::string description;
    std::string bytes;
    Array array = {};

    std::string_view content() const;
  };

  std::string index() const;

  std::map<std::string, Entry> entries_;
};

}  // namespace regraft::tf
