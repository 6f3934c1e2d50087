#include "formats/tf/model_file.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <cctype>
#include <climits>
#include <filesystem>
#include <set>

#include "formats/tf/nodes.h"
#include "formats/tf/wire.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// Enough to get past the list of ops that precedes a MetaGraphDef's graph.
constexpr uint64_t kSniffedBytes = 4 << 20;
constexpr int kDeepestText = 100;

struct Encoding {
  FileKind kind;
  bool is_text;
};

/// The first length-delimited field with this number, as far as it is there. Writers put fields in any order.
std::string_view find_field(std::string_view bytes, int number) {
  using Wire = google::protobuf::internal::WireFormatLite;
  CodedInputStream in = stream_over(bytes);
  const uint32_t wanted = Wire::MakeTag(number, Wire::WIRETYPE_LENGTH_DELIMITED);
  for (uint32_t tag = in.ReadTag(); tag != wanted; tag = in.ReadTag()) {
    if (!Wire::SkipField(&in, tag)) return {};
  }
  uint64_t length = 0;
  return in.ReadVarint64(&length) ? bytes.substr(in.CurrentPosition(), length) : std::string_view();
}

bool starts_graph(std::string_view bytes) {
  const std::string_view op = find_field(find_field(bytes, 1), 2);
  return !op.empty() && std::ranges::all_of(op, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '>' || c == '.';
  });
}

bool starts_meta_graph(std::string_view bytes) { return starts_graph(find_field(bytes, 2)); }
bool starts_saved_model(std::string_view bytes) { return starts_meta_graph(find_field(bytes, 2)); }

class TextProblems : public google::protobuf::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordWarning(int /*line*/, int /*column*/, absl::string_view /*reason*/) override { skipped_fields = true; }
  void RecordError(int line, int /*column*/, absl::string_view reason) override {
#else
  void AddWarning(int /*line*/, int /*column*/, const std::string& /*reason*/) override { skipped_fields = true; }
  void AddError(int line, int /*column*/, const std::string& reason) override {
#endif
    if (first_error.empty()) first_error = text("line {}: {}", line + 1, quote({reason.data(), reason.size()}));
  }

  std::string first_error;
  bool skipped_fields = false;
};

/// The name of the field that a text file starts with, or nothing.
std::string first_text_field(std::string_view bytes) {
  namespace io = google::protobuf::io;
  io::ArrayInputStream stream(bytes.data(), static_cast<int>(bytes.size()));
  TextProblems problems;
  io::Tokenizer tokens(&stream, &problems);
  tokens.set_comment_style(io::Tokenizer::SH_COMMENT_STYLE);
  const bool is_field = tokens.Next() && tokens.Next() && tokens.current().text.find_first_of("{<:") == 0;
  return is_field && problems.first_error.empty() ? tokens.previous().text : "";
}

std::optional<Encoding> encoding_of(std::string_view bytes) {
  if (starts_graph(bytes)) return Encoding{FileKind::graph, false};
  if (starts_meta_graph(bytes)) return Encoding{FileKind::meta_graph, false};
  if (starts_saved_model(bytes)) return Encoding{FileKind::saved_model, false};
  const std::string field = first_text_field(bytes);
  if (field == "node" || field == "library" || field == "versions") return Encoding{FileKind::graph, true};
  if (field == "meta_info_def" || field == "graph_def") return Encoding{FileKind::meta_graph, true};
  if (field == "saved_model_schema_version" || field == "meta_graphs") return Encoding{FileKind::saved_model, true};
  return std::nullopt;
}

/// The source itself, or the model inside a SavedModel's folder.
ModelSource find_model_file(const ModelSource& source) {
  if (source.is_file()) return source;
  const std::filesystem::path binary = std::filesystem::path(source.path) / "saved_model.pb";
  return {is_file(binary) ? binary.string() : binary.string() + "txt"};
}

/// Editors on Windows put a byte-order mark before a text file.
std::string read_content(const ModelSource& file, uint64_t limit = UINT64_MAX) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  std::string content = file.open().read(0, limit);
  if (content.starts_with(kMark)) content.erase(0, kMark.size());
  return content;
}

/// Returns whether every field was kept.
bool parse(google::protobuf::Message& message, const std::string& content, bool is_text) {
  const std::string name(message.GetDescriptor()->name());
  if (!is_text) {
    if (!parse_quietly(message, content)) fail("this {} is damaged or cut short, as by a truncated download", name);
    return true;
  }
  TextProblems problems;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&problems);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(kDeepestText);
  if (!parser.ParseFromString(content, &message))
    fail("this {} in text form is damaged: {}", name, problems.first_error);
  // Only the binary parser checks that names are UTF-8, which every message and binding relies on.
  if (!parse_quietly(message, message.SerializeAsString())) fail("this {} has a name that is not UTF-8", name);
  return !problems.skipped_fields;
}

std::set<std::string> tags_of(const proto::MetaGraphDef& meta_graph) {
  return {meta_graph.meta_info_def().tags().begin(), meta_graph.meta_info_def().tags().end()};
}

std::string describe_tags(const std::set<std::string>& tags) {
  return "[" + (tags.empty() ? "" : quote_all({tags.begin(), tags.end()})) + "]";
}

proto::MetaGraphDef& choose(proto::SavedModel& model, const std::optional<std::vector<std::string>>& tags) {
  if (model.meta_graphs().empty()) fail("this SavedModel holds no graph");
  if (!tags && model.meta_graphs_size() == 1) return *model.mutable_meta_graphs(0);
  const std::set<std::string> wanted = tags ? std::set(tags->begin(), tags->end()) : std::set<std::string>{"serve"};
  std::string present;
  for (proto::MetaGraphDef& meta_graph : *model.mutable_meta_graphs()) {
    if (tags_of(meta_graph) == wanted) return meta_graph;
    present += (present.empty() ? "" : ", ") + describe_tags(tags_of(meta_graph));
  }
  fail(Error::Kind::not_found, "no graph has the tags {}; the tag sets are {}", describe_tags(wanted), present);
}

}  // namespace

bool parse_quietly(google::protobuf::MessageLite& message, std::string_view bytes) {
#if GOOGLE_PROTOBUF_VERSION < 4022000
  const google::protobuf::LogSilencer silence;
#endif
  return bytes.size() <= INT_MAX && message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

bool looks_like_model(const ModelSource& source) {
  if (!source.is_file()) return find_model_file(source).is_file();
  return encoding_of(read_content(source, kSniffedBytes)).has_value();
}

const ModelFile& model_of(const ir::Node& node) { return static_cast<const FileDialect&>(*node.dialect).model(); }

const proto::NodeDef* node_def_of(const ir::Node& node) {
  return is_tf(node) ? static_cast<const proto::NodeDef*>(node.extra.get()) : nullptr;
}

ModelFile parse_model(const ModelSource& source, const std::optional<std::vector<std::string>>& tags) {
  const ModelSource file = find_model_file(source);
  if (file.open().size() > INT_MAX) unsupported("a graph cannot be larger than 2 GiB");
  const std::string content = read_content(file);
  const std::optional<Encoding> encoding = encoding_of(content);
  if (!encoding) fail("{} is not a GraphDef, a MetaGraphDef or a SavedModel", quote(file.path));

  proto::SavedModel model;
  google::protobuf::Message* message = &model;
  if (encoding->kind == FileKind::meta_graph) message = model.add_meta_graphs();
  if (encoding->kind == FileKind::graph) message = model.add_meta_graphs()->mutable_graph_def();
  const bool is_complete = parse(*message, content, encoding->is_text);
  const proto::MetaGraphDef& chosen = choose(model, tags);
  if (chosen.graph_def().node().empty()) fail("the graph has no nodes");
  ModelFile parsed{encoding->kind, file.bytes ? "" : std::filesystem::absolute(file.path),
                   std::make_shared<proto::MetaGraphDef>(), is_complete};
  for (proto::MetaGraphDef& each : *model.mutable_meta_graphs())
    (&each == &chosen ? *parsed.meta_graph : parsed.other_graphs.emplace_back()).Swap(&each);
  return parsed;
}

}  // namespace regraft::tf
