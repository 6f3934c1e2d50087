#include "formats/tf/checkpoint/writer.h"

#include "formats/tf/checkpoint/table.h"
#include "formats/tf/schema/checkpoint.pb.h"
#include "formats/tf/wire.h"
#include "formats/tf/write/encode.h"

namespace regraft::tf {

std::string_view CheckpointWriter::Entry::content() const {
  return array ? std::string_view(static_cast<const char*>(array.data()), array.bytes()) : bytes;
}

void CheckpointWriter::add(const std::string& key, Array value) {
  proto::BundleEntryProto description;
  description.set_dtype(encode(value.dtype()));
  *description.mutable_shape() = encode(Type::of(value).shape);
  Entry& entry = entries_[key] = {{}, {}, std::move(value)};
  description.set_crc32c(masked_checksum(entry.content()));
  entry.description = description.SerializeAsString();
}

bool CheckpointWriter::add(const std::vector<std::pair<Place, Array>>& parts) {
  std::map<std::string, std::pair<Shape, std::vector<Piece>>> tensors;
  for (const auto& [place, values] : parts) {
    tensors[place.key].first = place.shape;
    tensors[place.key].second.push_back({place.block, values});
  }
  for (const auto& [key, tensor] : tensors) {
    Array whole = assemble(tensor.second, tensor.second.front().values.dtype(), tensor.first);
    if (!whole) return false;
    add(key, std::move(whole));
  }
  return true;
}

void CheckpointWriter::add_string(const std::string& key, const std::string& value) {
  // The length is stored as a varint, but both checksums take it as 32 bits.
  const std::string length = fixed_bytes(static_cast<uint32_t>(value.size()));
  const std::string rest = fixed_bytes(masked_checksum(length)) + value;
  proto::BundleEntryProto description;
  description.set_dtype(proto::DT_STRING);
  description.mutable_shape();
  description.set_crc32c(masked_checksum(length + rest));
  entries_[key] = {description.SerializeAsString(), varint_bytes(value.size()) + rest};
}

std::string CheckpointWriter::index() const {
  proto::BundleHeaderProto header;
  header.set_num_shards(1);
  header.mutable_version()->set_producer(1);
  std::map<std::string, std::string> rows{{"", header.SerializeAsString()}};
  int64_t offset = 0;
  for (const auto& [key, entry] : entries_) {
    proto::BundleEntryProto description;
    description.ParseFromString(entry.description);
    description.set_shard_id(0);
    description.set_offset(offset);
    description.set_size(std::ssize(entry.content()));
    offset += description.size();
    rows[key] = description.SerializeAsString();
  }
  return build_table(rows);
}

void CheckpointWriter::write(const std::string& prefix) const {
  replace_file(prefix + ".index", index());
  replace_file(prefix + ".data" + shard_suffix(0, 1), [&](FileWriter& data) {
    for (const auto& [key, entry] : entries_) data.write(entry.content());
  });
}

}  // namespace regraft::tf
