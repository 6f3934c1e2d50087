#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "regraft/array.h"

namespace regraft::tf {

/// An entry of a version 2 checkpoint, as it lies in the files.
struct RawEntry {
  std::string key;
  /// A BundleEntryProto.
  std::string description;
  std::string bytes;
};

/// The saved values of a model's variables.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual std::set<std::string> keys() const = 0;
  /// DType::unknown if there is no such tensor, or if regraft lacks its dtype.
  virtual DType dtype(const std::string& key) const = 0;
  /// The whole tensor, even if it was saved in parts. Its dtype must be one that an Array holds.
  virtual Array read(const std::string& key) const = 0;
  /// All entries but those of these tensors. Version 1 has none to give.
  virtual std::vector<RawEntry> entries_except(const std::set<std::string>& /*keys*/) const { return {}; }
};

/// `path` is a prefix, one of the checkpoint's files, or a folder that holds the checkpoint.
std::string checkpoint_prefix(const std::string& path);

/// Null if there is none. `path` is as for `checkpoint_prefix`.
std::unique_ptr<Checkpoint> open_checkpoint(const std::string& path);

/// Version 2: `prefix.index` lists what lies where in the files `prefix.data-*`.
std::unique_ptr<Checkpoint> open_bundle(const std::string& prefix);
/// Version 1: each file is a table that holds the values themselves.
std::unique_ptr<Checkpoint> open_slice_tables(const std::vector<std::string>& paths);

/// "-00001-of-00003".
std::string shard_suffix(int shard, int count);

}  // namespace regraft::tf
