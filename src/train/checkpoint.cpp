#include "train/checkpoint.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "api/training.h"
#include "base/files.h"
#include "regraft/message.h"
#include "regraft/train.h"

namespace regraft::train {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kVersion = 1;
constexpr const char* kVersionKey = "regraft_checkpoint";
constexpr const char* kReleaseKey = "release";
constexpr const char* kEarlierStepsKey = "earlier_steps";
constexpr const char* kMetadataKey = "__metadata__";

constexpr std::pair<DType, std::string_view> kDTypeCodes[] = {
    {DType::boolean, "BOOL"}, {DType::int8, "I8"},     {DType::int16, "I16"},     {DType::int32, "I32"},
    {DType::int64, "I64"},    {DType::uint8, "U8"},    {DType::uint16, "U16"},    {DType::uint32, "U32"},
    {DType::uint64, "U64"},   {DType::float16, "F16"}, {DType::bfloat16, "BF16"}, {DType::float32, "F32"},
    {DType::float64, "F64"},
};

std::string code_of(DType dtype) {
  for (const auto& [known, code] : kDTypeCodes) {
    if (known == dtype) return std::string(code);
  }
  unsupported("a checkpoint cannot hold a variable of {}", dtype);
}

std::string_view bytes_of(const Array& array) { return {static_cast<const char*>(array.data()), array.bytes()}; }

/// Calls `visit(key, field)` for each number in a bookmark.
template <class Visit>
void visit_fields(Bookmark& bookmark, Visit visit) {
  visit("step", bookmark.position.step);
  visit("epoch", bookmark.position.epoch);
  visit("offset", bookmark.position.offset);
  visit("seed", bookmark.sampling.seed);
  visit("shuffle", bookmark.sampling.shuffle);
  visit("examples", bookmark.sampling.examples);
  visit("held_out", bookmark.sampling.held_out);
}

constexpr std::pair<const char*, std::optional<uint64_t> Fingerprints::*> kFingerprintKeys[] = {
    {"model_fingerprint", &Fingerprints::model},
    {"weights_fingerprint", &Fingerprints::weights},
    {"data_fingerprint", &Fingerprints::data},
};

class Reader {
 public:
  explicit Reader(const std::string& path) : path_(path), file_(path, std::ios::binary) {
    if (!file_) {
      fail(errno == ENOENT ? Error::Kind::missing_file : Error::Kind::file, "cannot read {}: {}", path,
           std::strerror(errno));
    }
    std::error_code error;
    const uint64_t file_size = std::filesystem::file_size(path, error);
    uint64_t header_size = 0;
    file_.read(reinterpret_cast<char*>(&header_size), sizeof header_size);
    constexpr uint64_t kLargestHeader = 100'000'000;
    if (!error && file_ && header_size <= std::min(file_size - sizeof header_size, kLargestHeader)) {
      std::string header(header_size, '\0');
      file_.read(header.data(), std::ssize(header));
      header_ = Json::parse(header, nullptr, false);
      data_size_ = file_size - sizeof header_size - header_size;
    }
    if (!header_.contains(kMetadataKey) || !header_[kMetadataKey].contains(kVersionKey))
      fail(Error::Kind::file, "{} is not a regraft checkpoint, or is cut short", path);
    if (number(kVersionKey) > kVersion)
      unsupported("{} is a checkpoint of version {}; upgrade regraft to read it", path, number(kVersionKey));
  }

  std::optional<Bookmark> bookmark() const {
    const Json& metadata = header_[kMetadataKey];
    if (!metadata.contains("step")) return std::nullopt;
    Bookmark bookmark;
    const auto read_field = [&]<class T>(const char* key, T& field) {
      field = static_cast<T>(number(key));
      if (static_cast<uint64_t>(field) != number(key) || field + 0.0 < 0) damaged();
    };
    visit_fields(bookmark, read_field);
    if (metadata.contains(kEarlierStepsKey)) read_field(kEarlierStepsKey, bookmark.position.earlier_steps);
    if (!metadata.contains(kReleaseKey) || metadata[kReleaseKey] != version()) return bookmark;
    for (const auto& [key, field] : kFingerprintKeys) {
      if (metadata.contains(key)) bookmark.fingerprints.*field = number(key);
    }
    return bookmark;
  }

  bool holds(const std::string& name) const { return name != kMetadataKey && header_.contains(name); }

  /// The saved values of these stored tensors, once the whole file has proved intact.
  std::vector<Array> read(const NamedTensors& wanted) {
    std::vector<Array> values;
    std::vector<std::pair<uint64_t, Array>> by_offset;
    for (const auto& [name, tensor] : wanted) {
      const Array old = tensor->producer().cell->read();
      by_offset.emplace_back(offset_of(name, old), values.emplace_back(Array::empty(old.dtype(), old.shape())));
    }
    std::erase_if(by_offset, [](const auto& entry) { return entry.second.size() == 0; });
    std::ranges::sort(by_offset, {}, &std::pair<uint64_t, Array>::first);
    for (auto& [offset, value] : by_offset) {
      skip_to(offset);
      take(static_cast<char*>(value.mutable_data()), value.bytes());
    }
    skip_to(data_size_);
    if (checksum_.value() != number("crc32")) damaged();
    return values;
  }

 private:
  [[noreturn]] void damaged() const { fail(Error::Kind::file, "the checkpoint {} is damaged or cut short", path_); }

  uint64_t number(const char* key) const {
    // Copying the entry would recurse as deep as the file nests it.
    const Json& metadata = header_[kMetadataKey];
    const auto entry = metadata.find(key);
    if (entry == metadata.end() || !entry->is_string()) damaged();
    const auto& digits = entry->get_ref<const std::string&>();
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc() || end != digits.data() + digits.size()) damaged();
    return value;
  }

  uint64_t offset_of(const std::string& name, const Array& like) const {
    if (!holds(name)) {
      fail(Error::Kind::not_found, "the checkpoint {} has no {}; was it made with another model or optimizer?", path_,
           quote(name));
    }
    try {
      const Json& entry = header_[name];
      const auto dtype = entry.at("dtype").get<std::string>();
      const auto shape = entry.at("shape").get<Shape>();
      if (dtype != code_of(like.dtype()) || shape != like.shape())
        fail("the checkpoint {} holds {} {} for {}, which is {}", path_, quote(dtype), shape, quote(name), like);
      const auto begin = entry.at("data_offsets").at(0).get<uint64_t>();
      if (entry.at("data_offsets").at(1).get<uint64_t>() - begin != like.bytes()) damaged();
      return begin;
    } catch (const Json::exception&) {
      damaged();
    }
  }

  void take(char* into, uint64_t count) {
    if (!file_.read(into, static_cast<std::streamsize>(count))) damaged();
    checksum_.add_bytes({into, count});
    offset_ += count;
  }

  void skip_to(uint64_t offset) {
    if (offset < offset_) damaged();
    char block[1 << 16];
    while (offset_ < offset) take(block, std::min<uint64_t>(sizeof block, offset - offset_));
  }

  std::string path_;
  std::ifstream file_;
  Json header_;
  uint64_t data_size_ = 0;
  /// How much of the data has been read, and the checksum of that.
  uint64_t offset_ = 0;
  Checksum checksum_;
};

std::string encode_header(const Json& header) {
  std::string encoded;
  try {
    encoded = header.dump();
  } catch (const Json::exception&) {
    unsupported("a checkpoint cannot hold a variable whose name is not UTF-8");
  }
  encoded.resize((encoded.size() + 7) / 8 * 8, ' ');
  const uint64_t size = encoded.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + encoded;
}

/// For one of the `unstored_variables` or the optimizer's state for it, the name that stood for it, or an empty one.
std::optional<std::string> stand_in_for(const std::string& name,
                                        const std::unordered_map<std::string, std::string>& unstored) {
  if (const auto own = unstored.find(name); own != unstored.end()) return own->second;
  // Such as "adam/WEIGHT/m".
  const size_t first = name.find('/') + 1;
  const size_t end = name.rfind('/');
  const auto weight = first > 0 && end > first ? unstored.find(name.substr(first, end - first)) : unstored.end();
  if (weight == unstored.end()) return std::nullopt;
  return weight->second.empty() ? "" : name.substr(0, first) + weight->second + name.substr(end);
}

}  // namespace

void write_checkpoint(const Graph& graph, const std::string& path, const std::optional<Bookmark>& bookmark) {
  std::vector<std::pair<std::string, Array>> variables;
  for (const auto& [name, tensor] : variables_of(*graph.operator->()))
    variables.emplace_back(name, tensor->producer().cell->read());
  // With the widest elements first, each array is aligned.
  std::ranges::sort(variables, [](const auto& a, const auto& b) {
    return std::pair(size_of(b.second.dtype()), a.first) < std::pair(size_of(a.second.dtype()), b.first);
  });

  Json header = Json::object();
  uint64_t offset = 0;
  Checksum checksum;
  for (const auto& [name, value] : variables) {
    if (name == kMetadataKey) unsupported("a checkpoint cannot hold a variable named {}", quote(name));
    header[name] = {{"dtype", code_of(value.dtype())},
                    {"shape", value.shape()},
                    {"data_offsets", {offset, offset + value.bytes()}}};
    offset += value.bytes();
    checksum.add_bytes(bytes_of(value));
  }
  Json& metadata = header[kMetadataKey];
  const auto note = [&](const char* key, uint64_t number) { metadata[key] = std::to_string(number); };
  note(kVersionKey, kVersion);
  note("crc32", checksum.value());
  if (std::optional<Bookmark> fields = bookmark) {
    visit_fields(*fields, note);
    note(kEarlierStepsKey, fields->position.earlier_steps);
    metadata[kReleaseKey] = version();
    for (const auto& [key, field] : kFingerprintKeys) {
      if (const std::optional<uint64_t> value = fields->fingerprints.*field) note(key, *value);
    }
  }

  replace_file(path, [&](FileWriter& file) {
    file.write(encode_header(header));
    for (const auto& variable : variables) file.write(bytes_of(variable.second));
  });
}

std::optional<Bookmark> read_bookmark(const std::string& path) { return Reader(path).bookmark(); }

void save_checkpoint(const Graph& graph, const std::string& path) { write_checkpoint(graph, path, std::nullopt); }

void untie_as_in_checkpoint(const Graph& graph, const std::string& path) {
  const Reader reader(path);
  try {
    untie_weights(*graph.operator->(), [&](const std::string& name) { return reader.holds(name); });
  } catch (const Error& error) {
    throw error.within(text("the checkpoint {}", path));
  }
}

void load_checkpoint(const Graph& graph, const std::string& path) {
  untie_as_in_checkpoint(graph, path);
  Reader reader(path);
  NamedTensors wanted = variables_of(*graph.operator->());
  // The step repairs a 16-bit weight's float32 copy that is out of date.
  std::erase_if(wanted, [&](const auto& entry) {
    return entry.first.ends_with("/master") && entry.second->producer().role == ir::Role::state &&
           !reader.holds(entry.first);
  });
  // Earlier releases kept fewer variables for some models, and so fewer of the optimizer's.
  const auto unstored = unstored_variables(*graph.operator->());
  std::vector<std::pair<Tensor, std::string>> copies;
  std::erase_if(wanted, [&](const auto& entry) {
    if (reader.holds(entry.first)) return false;
    const std::optional<std::string> source = stand_in_for(entry.first, unstored);
    if (source && reader.holds(*source) && graph.contains(*source)) copies.emplace_back(entry.second, *source);
    return source.has_value();
  });
  // What was trained in the graph that wrote the file may be a constant in this one.
  const StoredNames names(*graph.operator->());
  for (const ir::Node* node : graph->nodes()) {
    if (node->role == ir::Role::constant && reader.holds(names[node->output()]))
      wanted.emplace_back(names[node->output()], node->output());
  }
  const std::vector<Array> values = reader.read(wanted);
  for (size_t i = 0; i < wanted.size(); ++i) {
    ir::Node& stored = wanted[i].second->producer();
    stored.cell->write(values[i]);
    if (stored.role == ir::Role::constant) graph->invalidate_facts();
    // The next checkpoint must hold it too.
    if (is_float(values[i].dtype())) make_variable(stored, ir::Role::state);
  }
  for (const auto& [variable, source] : copies)
    variable->producer().cell->write(graph[source]->producer().cell->read());
}

}  // namespace regraft::train
