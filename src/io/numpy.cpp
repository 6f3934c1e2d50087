#include "io/numpy.h"

#include <zip.h>
#include <algorithm>
#include <bit>
#include <charconv>
#include <memory>
#include <numeric>
#include <utility>
#include "array/arrangement.h"
#include "base/limits.h"
#include "io/checksum.h"
#include "io/file.h"
#include "regraft/message.h"

namespace regraft::data {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "\x93NUMPY";

constexpr std::pair<std::string_view, DType> kTypeCodes[] = {
    {"b1", DType::boolean},   {"i1", DType::int8},        {"i2", DType::int16},   {"i4", DType::int32},
    {"i8", DType::int64},     {"u1", DType::uint8},       {"u2", DType::uint16},  {"u4", DType::uint32},
    {"u8", DType::uint64},    {"f2", DType::float16},     {"f4", DType::float32}, {"f8", DType::float64},
    {"c8", DType::complex64}, {"c16", DType::complex128},
};

[[noreturn]] void damaged_header() { fail(Error::Kind::file, "the .npy header is damaged"); }

/// Removes and returns the first `count` bytes.
std::string_view take(std::string_view& bytes, size_t count) {
  if (count > bytes.size()) damaged_header();
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

void skip(std::string_view& rest, std::string_view characters) {
  rest.remove_prefix(std::min(rest.find_first_not_of(characters), rest.size()));
}

/// The header is a Python dict, such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
/// Returns it from the value of `key` onwards.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t position = header.find(key);
  if (position == std::string_view::npos) damaged_header();
  header.remove_prefix(position + key.size());
  skip(header, "'\": ");
  return header;
}

Shape parse_shape(std::string_view tuple) {
  if (take(tuple, 1) != "(") damaged_header();
  Shape shape;
  // Python 2 ended long integers with an L.
  for (skip(tuple, " "); !tuple.starts_with(')'); skip(tuple, "L, ")) {
    const auto [end, error] = std::from_chars(tuple.data(), tuple.data() + tuple.size(), shape.emplace_back());
    if (error != std::errc()) damaged_header();
    take(tuple, end - tuple.data());
  }
  return shape;
}

DType parse_type_code(std::string_view descr) {
  const std::string_view code = descr.substr(0, descr.find_first_of("'\""));
  std::string_view unordered = code;
  skip(unordered, "<>|=");
  for (const auto& [known, dtype] : kTypeCodes) {
    if (known == unordered) return dtype;
  }
  fail(Error::Kind::dtype, "expected booleans, integers or floats of up to 64 bits, got {}; convert it with astype",
       descr.starts_with('[') ? "a structured array" : "NumPy's dtype " + quote(code));
}

/// For elements that are stored with the first axis varying fastest.
Array from_fortran_order(const Array& stored) {
  Shape axes(stored.rank());
  std::iota(axes.rbegin(), axes.rend(), 0);
  return transposed(stored.reshaped({stored.shape().rbegin(), stored.shape().rend()}), axes);
}

constexpr uint64_t kLongestHeader = 1 << 20;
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

/// An archive's member, which is read in order.
class Member {
 public:
  Member(zip_t* archive, zip_int64_t index) : file_(zip_fopen_index(archive, index, 0)) {
    zip_stat_t stated;
    if (!file_ || zip_stat_index(archive, index, 0, &stated) != 0)
      fail(Error::Kind::file, "cannot unpack it: {}", zip_strerror(archive));
    check_memory(stated.size);
    left_ = stated.size;
  }

  uint64_t left() const { return left_; }

  /// The checksum is verified with the last byte.
  void read(char* destination, uint64_t length) {
    for (const char* end = destination + length; destination < end;) {
      // In blocks, so that the checksum finds them in the cache.
      const zip_int64_t count = read_some(destination, std::min<uint64_t>(end - destination, 1 << 18));
      if (count == 0) fail(Error::Kind::file, "it is smaller than the archive says");
      destination += count;
    }
    left_ -= length;
    char beyond = 0;
    if (length > 0 && left_ == 0 && read_some(&beyond, 1) > 0)
      fail(Error::Kind::file, "it is larger than the archive says");
  }

 private:
  zip_int64_t read_some(char* destination, uint64_t most) {
    const zip_int64_t count = zip_fread(file_.get(), destination, most);
    if (count < 0) fail(Error::Kind::file, "cannot unpack it: {}", zip_file_strerror(file_.get()));
    return count;
  }

  Owned<zip_file_t> file_;
  uint64_t left_ = 0;
};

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

/// `bytes` are the first of a file of `file_size`.
NpyHeader parse_header(std::string_view bytes, uint64_t file_size) {
  if (!is_npy(bytes)) fail(Error::Kind::file, "not a .npy array");
  const size_t given = bytes.size();
  take(bytes, kMagic.size());
  const int version = static_cast<unsigned char>(take(bytes, 2).front());
  if (version < 1 || version > 3) unsupported("expected a .npy file of version 1 to 3, got version {}", version);
  uint32_t header_size = 0;
  take(bytes, version == 1 ? 2 : 4).copy(reinterpret_cast<char*>(&header_size), sizeof header_size);
  const std::string_view header = take(bytes, header_size);
  const size_t offset = given - bytes.size();

  const std::string_view descr = value_of(header, "descr");
  const DType dtype = parse_type_code(descr);
  const Shape shape = parse_shape(value_of(header, "shape"));
  const size_t needed = element_count(shape) * size_of(dtype);
  if (file_size - offset != needed) {
    fail(Error::Kind::file, "expected {} bytes of data for {}{}, got {}", needed, dtype, shape, file_size - offset);
  }
  return {dtype, shape, descr.starts_with('>'), value_of(header, "fortran_order").starts_with("True"), offset};
}

/// For an array that holds the file's own bytes.
Array to_native(Array array, const NpyHeader& header) {
  if (header.is_fortran_order) array = from_fortran_order(array);
  auto* data = static_cast<char*>(array.mutable_data());
  if (header.is_big_endian) {
    const size_t part = size_of(real_dtype(header.dtype));
    for (size_t start = 0; start < array.bytes(); start += part) std::reverse(data + start, data + start + part);
  }
  // NumPy reads any byte but 0 as true, while kernels count on 1.
  if (header.dtype == DType::boolean)
    std::transform(data, data + array.bytes(), data, [](char byte) { return byte != 0; });
  return array;
}

/// Unpacks the elements straight into the array.
Array read_array(Member member) {
  const uint64_t size = member.left();
  std::string head(std::min(size, kLongestHeader), '\0');
  member.read(head.data(), head.size());
  const NpyHeader header = parse_header(head, size);
  Array array = Array::empty(header.dtype, header.shape);
  auto* data = static_cast<char*>(array.mutable_data());
  member.read(data + head.copy(data, array.bytes(), header.offset), member.left());
  return to_native(std::move(array), header);
}

}  // namespace

bool is_npy(std::string_view bytes) { return bytes.starts_with(kMagic); }

Array decode_npy(std::string_view bytes) {
  const NpyHeader header = parse_header(bytes, bytes.size());
  bytes.remove_prefix(header.offset);
  Array array = Array::empty(header.dtype, header.shape);
  bytes.copy(static_cast<char*>(array.mutable_data()), bytes.size());
  return to_native(std::move(array), header);
}

std::shared_ptr<const NpyFile> NpyFile::open_if_large(const std::string& path) {
  constexpr uint64_t kMostHeld = 64 << 20;
  if (!is_file(path)) return nullptr;
  if (const FileReader file(path); file.size() <= kMostHeld || !is_npy(file.read(0, kMagic.size()))) return nullptr;
  auto file = about_file(path, [&] { return std::make_shared<const NpyFile>(path); });
  return file->header_.is_fortran_order ? nullptr : file;
}

NpyFile::NpyFile(const std::string& path)
    : file_(path), header_(parse_header(file_.read(0, kLongestHeader), file_.size())) {}

Array NpyFile::empty_rows(int64_t count) const {
  Shape sizes = shape();
  sizes[0] = count;
  return Array::empty(dtype(), sizes);
}

Array NpyFile::rows(const std::vector<int64_t>& indices) const {
  Array array = empty_rows(std::ssize(indices));
  auto* next = static_cast<char*>(array.mutable_data());
  for (const int64_t row : indices) {
    if (row < 0 || row >= shape()[0]) fail("there is no example {} among {}", row, shape()[0]);
    file_.read(header_.offset + row * row_bytes(), std::exchange(next, next + row_bytes()), row_bytes());
  }
  return to_native(std::move(array), header_);
}

Array NpyFile::block(int64_t first) const {
  Array array = empty_rows(std::min(rows_per_block(), shape()[0] - first));
  file_.read(header_.offset + first * row_bytes(), array.mutable_data(), array.bytes());
  return to_native(std::move(array), header_);
}

Npy encode_npy(const Array& array) {
  const auto* code = std::ranges::find(kTypeCodes, array.dtype(), &std::pair<std::string_view, DType>::second);
  if (code == std::end(kTypeCodes)) return encode_npy(array.cast(DType::float32));
  std::string sizes;
  for (const int64_t size : array.shape()) sizes += text("{}, ", size);
  std::string header = text("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}), }}", code->first, sizes);

  // The data starts at a multiple of 64 bytes, after the magic, the version, the header's size and a final newline.
  header.append(63 - (kMagic.size() + 4 + header.size()) % 64, ' ') += '\n';
  std::string bytes(kMagic);
  bytes += {1, 0, static_cast<char>(header.size() % 256), static_cast<char>(header.size() / 256)};
  return {bytes + header, array};
}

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
      arrays.emplace_back(name, read_array(Member(archive.get(), index)));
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
