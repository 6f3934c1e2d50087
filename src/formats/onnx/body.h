#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/onnx/schema.pb.h"

// The structure of a graph or a function as its file has it, where values are only names.
namespace regraft::onnx {

using NodeProtos = google::protobuf::RepeatedPtrField<proto::NodeProto>;
/// These point into the model's messages.
using Names = std::vector<std::string_view>;
using AttributeProtos = std::map<std::string_view, const proto::AttributeProto*>;

/// A node in a function takes some attributes from the call's `arguments`, and lacks those that the call lacks.
AttributeProtos attributes_of(const proto::NodeProto& node, const AttributeProtos& arguments);

/// The graphs among a node's attributes, each under the name of its attribute.
std::vector<std::pair<std::string_view, const proto::GraphProto*>> subgraphs_of(const AttributeProtos& attributes);

/// What a node's subgraphs read from outside, in the order of first use.
Names captures_of(const AttributeProtos& attributes, const AttributeProtos& arguments);
Names captures_of(const proto::GraphProto& graph, const AttributeProtos& arguments);

/// The file's order, except that a node which is needed earlier moves forward. Refuses a cycle.
std::vector<const proto::NodeProto*> sorted_nodes(const NodeProtos& nodes, const AttributeProtos& arguments);

/// "node 'conv1' (Conv)". A node without a name goes by that of its first output.
std::string describe(const proto::NodeProto& node);

}  // namespace regraft::onnx
