#include "io/npz.h"

#include <zip.h>

#include <memory>

#include "base/limits.h"
#include "io/checksum.h"
#include "io/npy.h"
#include "regraft/message.h"

namespace regraft::data {
namespace {

constexpr std::string_view kSuffix = ".npy";

struct Release {
  void operator()(zip_source_t* source) const { zip_source_free(source); }
  void operator()(zip_t* archive) const { zip_discard(archive); }
  void operator()(zip_file_t* member) const { zip_fclose(member); }
};
template <class T>
using Owned = std::unique_ptr<T, Release>;

Owned<zip_source_t> source_of(std::initializer_list<std::string_view> parts) {
  std::vector<zip_buffer_fragment_t> fragments;
  for (const std::string_view part : parts)
    fragments.push_back({reinterpret_cast<zip_uint8_t*>(const_cast<char*>(part.data())), part.size()});
  Owned<zip_source_t> source(zip_source_buffer_fragment_create(fragments.data(), fragments.size(), 0, nullptr));
  if (!source) throw std::bad_alloc();
  return source;
}

Owned<zip_t> open_archive(zip_source_t* source, int flags) {
  Owned<zip_t> archive(zip_open_from_source(source, flags, nullptr));
  if (!archive) fail(Error::Kind::file, "the .npz archive is damaged or cut short");
  // The archive has taken the caller's reference.
  zip_source_keep(source);
  return archive;
}

/// Reads to the end, where the checksum is verified, but no further than the size that the archive states.
std::string read_member(zip_t* archive, zip_int64_t index) {
  const Owned<zip_file_t> member(zip_fopen_index(archive, index, 0));
  zip_stat_t stated;
  if (!member || zip_stat_index(archive, index, 0, &stated) != 0) {
    fail(Error::Kind::file, "cannot unpack it: {}", zip_strerror(archive));
  }
  check_memory(stated.size);
  std::string contents;
  contents.reserve(stated.size);
  char block[1 << 16];
  while (const zip_int64_t count = zip_fread(member.get(), block, sizeof block)) {
    if (count < 0) fail(Error::Kind::file, "cannot unpack it: {}", zip_file_strerror(member.get()));
    contents.append(block, count);
    if (contents.size() > stated.size) fail(Error::Kind::file, "it is larger than the archive says");
  }
  return contents;
}

/// `contents` must live until the archive is closed.
void add_member(zip_t* archive, const std::string& name, const Npy& contents) {
  if (name.find('\0') != std::string::npos) fail("an .npz archive cannot hold the name {}", quote(name));
  const Owned<zip_source_t> source = source_of({contents.header, bytes_of(contents.array)});
  const zip_int64_t index = zip_file_add(archive, (name + std::string(kSuffix)).c_str(), source.get(), 0);
  if (index < 0) fail(Error::Kind::file, "cannot pack {}: {}", quote(name), zip_strerror(archive));
  zip_source_keep(source.get());
  zip_set_file_compression(archive, index, ZIP_CM_STORE, 0);
  constexpr zip_uint16_t kFirstOfJanuary1980 = 1U << 5U | 1U;
  zip_file_set_dostime(archive, index, 0, kFirstOfJanuary1980, 0);
}

}  // namespace

bool is_npz(std::string_view bytes) { return bytes.starts_with("PK\3\4") || bytes.starts_with("PK\5\6"); }

NamedArrays decode_npz(std::string_view bytes, std::vector<std::pair<std::string, Error>>* faults) {
  const Owned<zip_source_t> source = source_of({bytes});
  const Owned<zip_t> archive = open_archive(source.get(), ZIP_RDONLY);
  NamedArrays arrays;
  for (zip_int64_t index = 0; index < zip_get_num_entries(archive.get(), 0); ++index) {
    const char* member = zip_get_name(archive.get(), index, ZIP_FL_ENC_RAW);
    std::string name = member ? member : "";
    if (!name.ends_with(kSuffix) || name.starts_with("__MACOSX/")) continue;
    name.resize(name.size() - kSuffix.size());
    try {
      arrays.emplace_back(name, decode_npy(read_member(archive.get(), index)));
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::dtype || !faults) throw error.within("array " + quote(name));
      faults->emplace_back(name, error.within("array " + quote(name)));
    }
  }
  if (arrays.empty() && faults && !faults->empty()) throw Error(faults->front().second);
  if (arrays.empty()) fail(Error::Kind::file, "the archive holds no .npy arrays");
  return arrays;
}

void write_npz(FileWriter& file, const NamedArrays& arrays) {
  std::vector<Npy> members;
  members.reserve(arrays.size());
  const Owned<zip_source_t> packed = source_of({});
  Owned<zip_t> archive = open_archive(packed.get(), ZIP_TRUNCATE);
  for (const auto& [name, array] : arrays) add_member(archive.get(), name, members.emplace_back(encode_npy(array)));
  zip_t* const closing = archive.release();
  if (zip_close(closing) != 0) {
    archive.reset(closing);
    fail(Error::Kind::file, "cannot pack the arrays: {}", zip_strerror(closing));
  }
  char block[1 << 16];
  zip_int64_t count = zip_source_open(packed.get());
  while (count >= 0 && (count = zip_source_read(packed.get(), block, sizeof block)) > 0)
    file.write({block, static_cast<size_t>(count)});
  if (count < 0)
    fail(Error::Kind::file, "cannot pack the arrays: {}", zip_error_strerror(zip_source_error(packed.get())));
}

}  // namespace regraft::data
