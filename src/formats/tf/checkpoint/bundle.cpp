#include <unordered_map>

#include "base/files.h"
#include "formats/tf/checkpoint/blocks.h"
#include "formats/tf/checkpoint/checkpoint.h"
#include "formats/tf/checkpoint/table.h"
#include "formats/tf/model_file.h"
#include "formats/tf/schema/checkpoint.pb.h"
#include "formats/tf/values.h"
#include "formats/tf/wire.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// A code that sorts as the numbers do: big-endian in n bytes, with the top n bits flipped.
void append_ordered(std::string& key, int64_t number) {
  const int64_t magnitude = number < 0 ? ~number : number;
  int bytes = 1;
  while (bytes < 8 && magnitude >> (7 * bytes - 1) != 0) ++bytes;
  const uint64_t code = static_cast<uint64_t>(number) ^ (((uint64_t{1} << bytes) - 1) << (7 * bytes));
  while (bytes-- > 0) key += static_cast<char>(code >> (8 * bytes));
}

std::string key_of_slice(const std::string& name, const proto::TensorSliceProto& slice) {
  std::string key = '\0' + name + '\0' + '\1';
  // The rank, after the number of bytes that it takes.
  key += slice.extent().empty() ? std::string(1, '\0') : std::string{'\1', static_cast<char>(slice.extent_size())};
  for (const auto& extent : slice.extent()) {
    append_ordered(key, extent.start());
    append_ordered(key, extent.has_length() ? extent.length() : -1);
  }
  return key;
}

class Bundle final : public Checkpoint {
 public:
  explicit Bundle(const std::string& prefix) : prefix_(prefix), index_(prefix + ".index") {
    read_table(index_, [&](const std::string& key, std::string_view value) {
      const bool parsed = key.empty() ? parse_quietly(header_, value) : parse_quietly(entries_[key], value);
      if (!parsed) damaged(index_, text("the entry for {} is malformed", quote(key)));
    });
    if (header_.endianness() != proto::BundleHeaderProto::LITTLE) {
      unsupported("the checkpoint {} is big-endian", quote(prefix));
    }
  }

  std::set<std::string> keys() const override {
    std::set<std::string> keys;
    for (const auto& [key, entry] : entries_) {
      if (!key.starts_with('\0')) keys.insert(key);
    }
    return keys;
  }

  DType dtype(const std::string& key) const override {
    const auto entry = entries_.find(key);
    return entry == entries_.end() ? DType::unknown : to_dtype(entry->second.dtype());
  }

  Array read(const std::string& key) const override {
    const proto::BundleEntryProto& entry = entries_.at(key);
    if (entry.slices().empty()) return read_entry(key, entry);
    const Shape shape = to_shape(entry.shape());
    std::vector<Piece> pieces;
    for (const proto::TensorSliceProto& slice : entry.slices()) {
      const std::optional<Block> block = to_block(slice, shape);
      const auto part = entries_.find(key_of_slice(key, slice));
      if (block && part != entries_.end()) pieces.push_back({*block, read_entry(key, part->second)});
    }
    Array whole = assemble(pieces, dtype(key), shape);
    if (!whole) damaged(index_, text("the parts of {} do not make up the whole", quote(key)));
    return whole;
  }

  std::vector<RawEntry> entries_except(const std::set<std::string>& keys) const override {
    std::vector<RawEntry> others;
    for (const auto& [key, entry] : entries_) {
      const std::string name = key.starts_with('\0') ? key.substr(1, key.find('\0', 1) - 1) : key;
      if (keys.contains(name)) continue;
      others.push_back({key, entry.SerializeAsString(), shard_of(name, entry).read(entry.offset(), entry.size())});
    }
    return others;
  }

 private:
  std::string path_of(const proto::BundleEntryProto& entry) const {
    return prefix_ + ".data" + shard_suffix(entry.shard_id(), header_.num_shards());
  }

  /// The file that holds an entry's bytes, checked to be long enough.
  const FileReader& shard_of(const std::string& name, const proto::BundleEntryProto& entry) const {
    if (!shard_ || shard_id_ != entry.shard_id()) shard_.emplace(path_of(entry));
    shard_id_ = entry.shard_id();
    if (entry.offset() < 0 || entry.size() < 0 || entry.size() > static_cast<int64_t>(shard_->size()) - entry.offset())
      damaged(path_of(entry), text("it ends before {} does", quote(name)));
    return *shard_;
  }

  Array read_entry(const std::string& name, const proto::BundleEntryProto& entry) const {
    const DType dtype = to_dtype(entry.dtype());
    const Shape shape = to_shape(entry.shape());
    const auto width = static_cast<int64_t>(is_storable(dtype) ? size_of(dtype) : 0);
    if (width == 0 || entry.size() / width != element_count(shape) || entry.size() % width != 0) {
      damaged(index_, text("the size of {} does not match its shape", quote(name)));
    }
    const FileReader& shard = shard_of(name, entry);
    Array array = Array::empty(dtype, shape);
    shard.read(entry.offset(), array.mutable_data(), array.bytes());
    if (!has_checksum({static_cast<const char*>(array.data()), array.bytes()}, entry.crc32c())) {
      damaged(path_of(entry), text("the checksum of {} is wrong", quote(name)));
    }
    normalize_booleans(array);
    return array;
  }

  std::string prefix_;
  std::string index_;
  proto::BundleHeaderProto header_;
  std::unordered_map<std::string, proto::BundleEntryProto> entries_;
  /// The one that was read last.
  mutable std::optional<FileReader> shard_;
  mutable int shard_id_ = 0;
};

}  // namespace

std::unique_ptr<Checkpoint> open_bundle(const std::string& prefix) { return std::make_unique<Bundle>(prefix); }

}  // namespace regraft::tf
