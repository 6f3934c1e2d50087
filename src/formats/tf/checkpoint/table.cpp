#include "formats/tf/checkpoint/table.h"

#include <snappy.h>

#include <bit>
#include <cstring>
#include <utility>

#include "base/files.h"
#include "formats/tf/wire.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints are read as they lie in the file");

constexpr size_t kFooterSize = 48;
constexpr uint64_t kMagic = 0xdb4775248b80fb57;
/// A compression type and a checksum follow each block.
constexpr size_t kTrailerSize = 5;
constexpr char kUncompressed = 0;
constexpr char kSnappy = 1;

template <class T>
T last_value(std::string_view bytes) {
  T value;
  std::memcpy(&value, bytes.data() + bytes.size() - sizeof(T), sizeof(T));
  return value;
}

class Table {
 public:
  using Visit = std::function<void(const std::string&, std::string_view)>;

  explicit Table(const std::string& path) : path_(path), content_(FileReader(path).read()) {}

  void visit_all(const Visit& visit) const {
    if (content_.size() < kFooterSize || last_value<uint64_t>(content_) != kMagic) {
      damaged(path_, "it is cut short, or is no checkpoint");
    }
    std::string_view footer = std::string_view{content_}.substr(content_.size() - kFooterSize);
    read_block(footer);  // The metaindex, which is empty.
    visit_block(read_block(footer),
                [&](const std::string&, std::string_view handle) { visit_block(read_block(handle), visit); });
  }

 private:
  // These take a value off the front of some bytes.

  std::string_view take_bytes(std::string_view& bytes, uint64_t count) const {
    if (count > bytes.size()) damaged(path_, "a block ends too soon");
    return std::exchange(bytes, bytes.substr(count)).substr(0, count);
  }

  uint64_t take_varint(std::string_view& bytes) const {
    CodedInputStream in = stream_over(bytes);
    uint64_t value = 0;
    take_bytes(bytes, in.ReadVarint64(&value) ? in.CurrentPosition() : UINT64_MAX);
    return value;
  }

  /// Takes an offset and a size from `handle`, and returns the block that lies there.
  std::string read_block(std::string_view& handle) const {
    std::string_view rest = content_;
    take_bytes(rest, take_varint(handle));
    const std::string_view block = take_bytes(rest, take_varint(handle));
    const std::string_view trailer = take_bytes(rest, kTrailerSize);
    if (!has_checksum({block.data(), block.size() + 1}, last_value<uint32_t>(trailer))) {
      damaged(path_, "a block's checksum is wrong");
    }
    if (trailer[0] == kUncompressed) return std::string(block);
    std::string expanded;
    if (trailer[0] != kSnappy || !snappy::IsValidCompressedBuffer(block.data(), block.size()) ||
        !snappy::Uncompress(block.data(), block.size(), &expanded)) {
      damaged(path_, "a block cannot be decompressed");
    }
    return expanded;
  }

  void visit_block(std::string_view block, const Visit& visit) const {
    // The offsets at the end only serve a binary search.
    const uint64_t offsets = block.size() < sizeof(uint32_t) ? 0 : last_value<uint32_t>(block);
    std::string_view entries = take_bytes(block, block.size() - (offsets + 1) * sizeof(uint32_t));
    std::string key;
    while (!entries.empty()) {
      const uint64_t shared = take_varint(entries);
      const uint64_t added = take_varint(entries);
      const uint64_t value_size = take_varint(entries);
      if (shared > key.size()) damaged(path_, "a key is malformed");
      key.resize(shared);
      key += take_bytes(entries, added);
      visit(key, take_bytes(entries, value_size));
    }
  }

  const std::string& path_;
  std::string content_;
};

/// Appends a block whose keys share nothing, so that a search may start at any of them. Returns its handle.
std::string append_block(std::string& table, const std::map<std::string, std::string>& entries) {
  std::string block;
  std::string offsets = entries.empty() ? fixed_bytes<uint32_t>(0) : "";
  for (const auto& [key, value] : entries) {
    offsets += fixed_bytes<uint32_t>(block.size());
    block.append(varint_bytes(0))
        .append(varint_bytes(key.size()))
        .append(varint_bytes(value.size()))
        .append(key)
        .append(value);
  }
  block += offsets + fixed_bytes<uint32_t>(offsets.size() / sizeof(uint32_t));
  std::string handle = varint_bytes(table.size()) + varint_bytes(block.size());
  block += kUncompressed;
  table += block + fixed_bytes(masked_checksum(block));
  return handle;
}

}  // namespace

std::string build_table(const std::map<std::string, std::string>& entries) {
  std::string table;
  const std::string data = append_block(table, entries);
  std::string footer = append_block(table, {});
  footer += append_block(table, {{entries.rbegin()->first, data}});
  footer.resize(kFooterSize - sizeof kMagic);
  return table + footer + fixed_bytes(kMagic);
}

bool is_table(const std::string& path) {
  const FileReader file(path);
  return file.size() >= kFooterSize && file.read(file.size() - sizeof kMagic) == fixed_bytes(kMagic);
}

void read_table(const std::string& path, const std::function<void(const std::string&, std::string_view)>& visit) {
  Table(path).visit_all(visit);
}

void damaged(const std::string& path, std::string_view reason) {
  fail(Error::Kind::file, "the checkpoint {} is damaged: {}", quote(path), reason);
}

}  // namespace regraft::tf
