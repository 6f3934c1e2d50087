#pragma once

#include <functional>
#include <map>
#include <unordered_set>

#include "formats/onnx/schema.pb.h"
#include "ir/graph.h"

namespace regraft::onnx {

/// The types that the main graph declares. What a source declared is kept for as long as it is true.
class Declarations {
 public:
  /// `nodes` are in topological order.
  explicit Declarations(const ir::Nodes& nodes);

  /// For an input or an output.
  void declare(Tensor tensor, const std::string& name, proto::ValueInfoProto& info) const;

  /// The sources' `value_info`, in their order.
  void add_value_infos(const std::function<std::string(Tensor)>& name_of, proto::GraphProto& graph) const;

 private:
  /// A value of a source's main graph.
  using Key = std::pair<const proto::ModelProto*, std::string_view>;

  static std::optional<Key> key_of(Tensor tensor);
  bool is_wired_as_read(const ir::Node& node) const;
  bool holds(const proto::ValueInfoProto& info, Tensor tensor) const;

  std::vector<const proto::ModelProto*> models_;
  std::multimap<Key, Tensor> tensors_;
  /// Those that are computed as in their file, from inputs of the same types.
  std::unordered_set<const ir::Node*> untouched_;
};

}  // namespace regraft::onnx
