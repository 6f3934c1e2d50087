#include "formats/onnx/file.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <functional>

#include "base/limits.h"
#include "regraft/message.h"

namespace regraft::onnx {
namespace {

namespace fs = std::filesystem;
namespace io = google::protobuf::io;
using Wire = google::protobuf::internal::WireFormatLite;

constexpr uint32_t bytes_tag(int field) { return field << 3 | Wire::WIRETYPE_LENGTH_DELIMITED; }

/// A file as protobuf's parser reads it. What is skipped is not read.
class FileStream final : public io::CopyingInputStream {
 public:
  explicit FileStream(const FileReader& file) : file_(file) {}

  int Read(void* buffer, int size) override {
    const uint64_t start = position_;
    file_.read(start, buffer, size = Skip(size));
    return size;
  }

  int Skip(int count) override {
    count = static_cast<int>(std::min<uint64_t>(count, file_.size() - position_));
    position_ += count;
    return count;
  }

 private:
  const FileReader& file_;
  uint64_t position_ = 0;
};

[[noreturn]] void fail_damaged() { fail(Error::Kind::file, "this ONNX file is truncated or damaged"); }

/// How many subgraphs deep the parser was when it gave up: what it read last is what each list ends with.
template <class Message>
size_t depth_reached(const Message& message) {
  if constexpr (requires { message.node(); }) {
    if (message.node().empty() || message.node().rbegin()->attribute().empty()) return 0;
    const proto::AttributeProto& last = *message.node().rbegin()->attribute().rbegin();
    return last.has_g() ? 1 + depth_reached(last.g()) : 0;
  } else if constexpr (requires { message.functions(); }) {
    return message.functions().empty() ? 0 : depth_reached(*message.functions().rbegin());
  } else {
    return 0;
  }
}

/// Parses a message up to the stream's limit, but leaves each occurrence of one field's bytes to `consume`.
template <class Message>
void parse_except(io::CodedInputStream& in, Message& message, int field, const std::function<void()>& consume) {
  std::string others;
  {
    io::StringOutputStream sink(&others);
    io::CodedOutputStream out(&sink);
    while (in.BytesUntilLimit() > 0) {
      const uint32_t tag = in.ReadTag();
      if (tag != bytes_tag(field)) {
        if (!Wire::SkipField(&in, tag, &out)) fail_damaged();
        continue;
      }
      int length = 0;
      if (!in.ReadVarintSizeAsInt(&length) || length > in.BytesUntilLimit()) fail_damaged();
      const io::CodedInputStream::Limit outer = in.PushLimit(length);
      consume();
      in.PopLimit(outer);
    }
  }
  // A subgraph lies three messages deep, and a type or a tensor inside it a few more.
  io::CodedInputStream rest(reinterpret_cast<const uint8_t*>(others.data()), static_cast<int>(others.size()));
  rest.SetRecursionLimit(static_cast<int>(3 * get_limits().nesting + 32));
  if (message.MergeFromCodedStream(&rest) && rest.ConsumedEntireMessage()) return;
  check_nesting(depth_reached(message), "subgraphs");
  fail_damaged();
}

uint64_t parse_byte_count(const proto::StringStringEntryProto& entry) {
  const std::string& digits = entry.value();
  uint64_t count = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
  if (error != std::errc() || end != digits.data() + digits.size()) {
    fail("the {} of its external data is {}, which is not a number of bytes", entry.key(), quote(digits));
  }
  return count;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

/// A model may not make its reader open just any file, so the data must be in the model's folder or below it.
fs::path resolve_location(const fs::path& model, const std::string& location) {
  const auto refuse = [&] { fail("its external data {} is not inside the model's folder", quote(location)); };
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." || location.find('\0') != location.npos) {
    refuse();
  }
  std::error_code error;
  const fs::path folder = fs::canonical(fs::absolute(model).parent_path(), error);
  fs::path data = fs::canonical(folder / relative, error);
  if (error) {
    fail(Error::Kind::missing_file, "cannot open its external data {}, which must be beside the model: {}",
         quote(location), error.message());
  }
  // In the Hugging Face cache, the model and its data are both links into one other folder.
  if (!is_within(data, folder) && data.parent_path() != fs::canonical(model, error).parent_path()) refuse();
  return data;
}

}  // namespace

ModelFile::ModelFile(const ModelSource& source) : source_(source) {
  const auto file = std::make_shared<const FileReader>(source.path, source.bytes);
  if (file->size() >= INT32_MAX) fail("an ONNX file cannot exceed 2 GiB; save the model with external data");
  FileStream bytes(*file);
  io::CopyingInputStreamAdaptor stream(&bytes);
  io::CodedInputStream in(&stream);
  in.PushLimit(static_cast<int>(file->size()));
  parse_except(in, *model_, proto::ModelProto::kGraphFieldNumber, [&] {
    parse_except(in, *model_->mutable_graph(), proto::GraphProto::kInitializerFieldNumber, [&] {
      proto::TensorProto& tensor = *model_->mutable_graph()->add_initializer();
      parse_except(in, tensor, proto::TensorProto::kRawDataFieldNumber, [&] {
        const int length = in.BytesUntilLimit();
        left_on_disk_[&tensor] = {file, static_cast<uint64_t>(in.CurrentPosition()), static_cast<uint64_t>(length)};
        if (!in.Skip(length)) fail_damaged();
      });
    });
  });
  if (!model_->has_graph()) fail("this ONNX file has no graph");
}

std::optional<Extent> ModelFile::locate(const proto::TensorProto& tensor, uint64_t length) const {
  if (tensor.data_location() == proto::TensorProto::EXTERNAL) return locate_external(tensor, length);
  const auto found = left_on_disk_.find(&tensor);
  return found == left_on_disk_.end() ? std::nullopt : std::optional(found->second);
}

Extent ModelFile::locate_external(const proto::TensorProto& tensor, uint64_t length) const {
  std::string location;
  uint64_t offset = 0;
  for (const proto::StringStringEntryProto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = parse_byte_count(entry);
    if (entry.key() == "length") length = parse_byte_count(entry);
  }
  if (source_.bytes) {
    fail(Error::Kind::missing_file,
         "its data is in the file {}, which a model in memory cannot find; load the model by its path",
         quote(location));
  }
  auto file = std::make_shared<const FileReader>(resolve_location(source_.path, location).string());
  if (offset > file->size() || length > file->size() - offset) {
    fail(Error::Kind::file, "its external data {} is truncated: it has {} bytes, but {} are needed at offset {}",
         quote(location), file->size(), length, offset);
  }
  return {std::move(file), offset, length};
}

// Only a ModelProto has both a number in field 1 and a message in field 7; TensorFlow's files have at most one.
bool looks_like_model(const ModelSource& source) {
  if (!source.is_file()) return false;
  const FileReader file = source.open();
  FileStream bytes(file);
  io::CopyingInputStreamAdaptor stream(&bytes);
  io::CodedInputStream in(&stream);
  bool has_version = false;
  bool has_graph = false;
  constexpr int kMostFields = 256;
  for (int field = 0; field < kMostFields; ++field) {
    const uint32_t tag = in.ReadTag();
    const bool is_bytes = Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED;
    if (Wire::GetTagFieldNumber(tag) == proto::ModelProto::kIrVersionFieldNumber) {
      if (Wire::GetTagWireType(tag) != Wire::WIRETYPE_VARINT) return false;
      has_version = true;
    }
    has_graph |= is_bytes && Wire::GetTagFieldNumber(tag) == proto::ModelProto::kGraphFieldNumber;
    if (has_version && has_graph) return true;
    if (!Wire::SkipField(&in, tag)) return false;
  }
  return false;
}

}  // namespace regraft::onnx
