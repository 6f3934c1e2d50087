#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/format.h"
#include "formats/tf/checkpoint/blocks.h"
#include "formats/tf/checkpoint/checkpoint.h"
#include "formats/tf/schema/model.pb.h"

namespace regraft::tf {

struct TrainingRecord;

enum class FileKind : uint8_t { graph, meta_graph, saved_model };

struct ModelFile {
  FileKind kind;
  /// The file that was parsed. For a SavedModel, it lies inside the folder. Empty for bytes in memory.
  std::string path;
  /// A bare GraphDef is wrapped in an otherwise empty one.
  /// The constants of the main graph lose their `tensor_content` to cells.
  std::shared_ptr<proto::MetaGraphDef> meta_graph;
  /// False if a text file has fields that our schemas lack. A binary file's are kept.
  bool is_complete;

  // What else it takes to write the same model again.

  /// Where the checkpoint holds each variable, by the name of its node.
  std::map<std::string, Place> places = {};
  /// The checkpoint's entries that no variable was given, such as its object graph.
  std::vector<RawEntry> other_entries = {};
  /// `describe_interface` of the graph, as it was read.
  std::string interface = {};
  /// The key of the signature that gave the graph its interface, if one did.
  std::string signature = {};
  /// A SavedModel's graphs with other tags, as they were read.
  std::vector<proto::MetaGraphDef> other_graphs = {};
  /// How many of the last nodes of the main graph are not the file's. They call a function that has no signature.
  int added_nodes = 0;
  /// Whether the init op changes variables that the checkpoint holds, so that it must not run again on their values.
  bool init_op_overwrites = false;

  /// Why a table could not be filled.
  std::map<const proto::NodeDef*, std::string> table_faults = {};

  /// What a SavedModel of TensorFlow 2 says about training. Null for any other file.
  std::shared_ptr<TrainingRecord> training = {};
};

/// The part of the dialect that ties nodes to their file.
class FileDialect : public Dialect {
 public:
  FileDialect(std::string file, std::shared_ptr<const ModelFile> model)
      : file_(std::move(file)), model_(std::move(model)) {}

  std::string_view name() const override { return "tf"; }
  const std::string& file() const override { return file_; }
  const ModelFile& model() const { return *model_; }

 private:
  std::string file_;
  std::shared_ptr<const ModelFile> model_;
};

/// The file that a node of this dialect came from.
const ModelFile& model_of(const ir::Node& node);
/// The node as that file has it. Null for a node of another dialect, or for one that the file only implies.
const proto::NodeDef* node_def_of(const ir::Node& node);

/// Looks only at how the file starts, so a damaged model is still told apart from something else.
bool looks_like_model(const ModelSource& source);

/// Parses the binary or the text form, and picks the MetaGraphDef that has `tags`.
ModelFile parse_model(const ModelSource& source, const std::optional<std::vector<std::string>>& tags);

/// Parses without the complaints that protobuf would print.
bool parse_quietly(google::protobuf::MessageLite& message, std::string_view bytes);

/// The keys of a protobuf map, whose own order differs from run to run.
template <class Map>
std::vector<std::string> sorted_keys(const Map& map) {
  std::vector<std::string> keys;
  for (const auto& entry : map) keys.push_back(entry.first);
  std::ranges::sort(keys);
  return keys;
}

}  // namespace regraft::tf
