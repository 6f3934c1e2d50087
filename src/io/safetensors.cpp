#include "io/safetensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

#include "io/checksum.h"
#include "regraft/message.h"

namespace regraft::data {
namespace {

using Json = nlohmann::json;
using SafetensorsCode = std::pair<DType, std::string_view>;

static_assert(std::endian::native == std::endian::little);

constexpr const char* kMetadataKey = "__metadata__";

constexpr SafetensorsCode kSafetensorsCodes[] = {
    {DType::boolean, "BOOL"},        {DType::int8, "I8"},
    {DType::int16, "I16"},           {DType::int32, "I32"},
    {DType::int64, "I64"},           {DType::uint8, "U8"},
    {DType::uint16, "U16"},          {DType::uint32, "U32"},
    {DType::uint64, "U64"},          {DType::float16, "F16"},
    {DType::bfloat16, "BF16"},       {DType::float32, "F32"},
    {DType::float64, "F64"},         {DType::complex64, "C64"},
    {DType::complex128, "C128"},     {DType::float8_e4m3fn, "F8_E4M3"},
    {DType::float8_e5m2, "F8_E5M2"},
};

uint64_t header_size_in(std::string_view head) {
  uint64_t size = 0;
  head.copy(reinterpret_cast<char*>(&size), sizeof size);
  return size;
}

}  // namespace

bool is_safetensors(std::string_view head) {
  constexpr uint64_t kLargestHeader = 100'000'000;
  return head.size() > 8 && head[8] == '{' && header_size_in(head) <= kLargestHeader;
}

SafetensorsReader::SafetensorsReader(const std::string& path, std::string noun)
    : path_(path), noun_(std::move(noun)), file_(path) {
  const std::string head = file_.read(0, 9);
  const Json header = Json::parse(is_safetensors(head) ? file_.read(8, header_size_in(head)) : "", nullptr, false);
  data_start_ = 8 + header_size_in(head);
  if (!header.is_object() || data_start_ > file_.size())
    fail(Error::Kind::file, "{} is not a {}, or is cut short", path, noun_);
  try {
    for (const auto& [name, entry] : header.items()) {
      if (name != kMetadataKey) {
        const Json& offsets = entry.at("data_offsets");
        entries_[name] = {entry.at("dtype").get<std::string>(),
                          entry.at("shape").get<Shape>(),
                          {offsets.at(0).get<uint64_t>(), offsets.at(1).get<uint64_t>()}};
        continue;
      }
      for (const auto& [key, value] : entry.items()) {
        if (value.is_string()) metadata_[key] = value.get<std::string>();
      }
    }
  } catch (const Json::exception&) {
    damaged();
  }
}

NamedArrays SafetensorsReader::read() const {
  std::vector<std::pair<std::string, Entry>> entries(entries_.begin(), entries_.end());
  std::ranges::stable_sort(entries, {}, [](const auto& named) { return named.second.offsets; });
  const uint64_t size = file_.size() - data_start_;
  uint64_t next = 0;
  NamedArrays arrays;
  for (const auto& [name, entry] : entries) {
    const auto* code = std::ranges::find(kSafetensorsCodes, entry.dtype, &SafetensorsCode::second);
    if (code == std::end(kSafetensorsCodes))
      unsupported("{} holds {} as {}, which regraft does not read", path_, quote(name), quote(entry.dtype));
    // In floating point, since a damaged shape may overflow.
    auto bytes = static_cast<double>(size_of(code->first));
    for (const int64_t length : entry.shape) bytes *= length < 0 ? NAN : static_cast<double>(length);
    const auto [begin, end] = entry.offsets;
    if (begin != next || end > size || static_cast<double>(end - begin) != bytes || end < begin) damaged();
    Array array = Array::empty(code->first == DType::boolean ? DType::uint8 : code->first, entry.shape);
    file_.read(data_start_ + begin, array.mutable_data(), array.bytes());
    arrays.emplace_back(name, array.cast(code->first));
    next = end;
  }
  if (next != size) damaged();
  return arrays;
}

void SafetensorsReader::damaged() const { fail(Error::Kind::file, "the {} {} is damaged or cut short", noun_, path_); }

NamedArrays in_file_order(NamedArrays arrays) {
  std::ranges::sort(arrays, [](const auto& a, const auto& b) {
    return std::pair(size_of(b.second.dtype()), a.first) < std::pair(size_of(a.second.dtype()), b.first);
  });
  return arrays;
}

void write_safetensors(const std::string& path, const NamedArrays& arrays, const Metadata& metadata) {
  const NamedArrays ordered = in_file_order(arrays);
  Json header = Json::object();
  uint64_t offset = 0;
  for (const auto& [name, array] : ordered) {
    const auto* code = std::ranges::find(kSafetensorsCodes, array.dtype(), &SafetensorsCode::first);
    if (code == std::end(kSafetensorsCodes) || name == kMetadataKey || header.contains(name))
      unsupported("{} cannot hold {} ({}), as it is a safetensors file", path, quote(name), array);
    header[name] = {
        {"dtype", code->second}, {"shape", array.shape()}, {"data_offsets", {offset, offset + array.bytes()}}};
    offset += array.bytes();
  }
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  std::string encoded;
  try {
    encoded = header.dump();
  } catch (const Json::exception&) {
    unsupported("{} cannot hold a name that is not UTF-8", path);
  }
  encoded.resize((encoded.size() + 7) / 8 * 8, ' ');
  replace_file(path, [&](FileWriter& file) {
    file.write(bytes_of(Array::scalar<uint64_t>(encoded.size())));
    file.write(encoded);
    for (const auto& [name, array] : ordered) file.write(bytes_of(array));
  });
}

}  // namespace regraft::data
