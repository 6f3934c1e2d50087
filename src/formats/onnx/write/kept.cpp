#include "formats/onnx/write/kept.h"

#include <algorithm>

#include "formats/onnx/body.h"
#include "formats/onnx/record.h"
#include "formats/onnx/write/encode.h"
#include "regraft/message.h"

namespace regraft::onnx {
namespace {

/// Empty unless the data is external.
std::string place_of(const proto::TensorProto& tensor) {
  if (tensor.data_location() != proto::TensorProto::EXTERNAL) return "";
  return tensor.SerializeAsString();
}

std::vector<proto::GraphProto*> subgraphs_in(proto::NodeProto& node) {
  std::vector<proto::GraphProto*> graphs;
  for (proto::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.has_g()) graphs.push_back(attribute.mutable_g());
    for (proto::GraphProto& graph : *attribute.mutable_graphs()) graphs.push_back(&graph);
  }
  return graphs;
}

/// Every place where the graph itself, and not a subgraph of it, gives a value its name.
std::vector<std::string*> definitions_in(proto::GraphProto& graph) {
  std::vector<std::string*> names;
  for (auto& input : *graph.mutable_input()) names.push_back(input.mutable_name());
  for (auto& tensor : *graph.mutable_initializer()) names.push_back(tensor.mutable_name());
  for (auto& tensor : *graph.mutable_sparse_initializer()) names.push_back(tensor.mutable_values()->mutable_name());
  for (auto& node : *graph.mutable_node()) {
    for (std::string& name : *node.mutable_output()) names.push_back(&name);
  }
  return names;
}

void gather_definitions(proto::NodeProto& node, std::unordered_set<std::string>& names) {
  for (proto::GraphProto* graph : subgraphs_in(node)) {
    for (const std::string* name : definitions_in(*graph)) names.insert(*name);
    for (proto::NodeProto& inner : *graph->mutable_node()) gather_definitions(inner, names);
  }
}

struct Renamer {
  using Renaming = std::unordered_map<std::string, std::string>;

  void rename_in(proto::GraphProto& graph, Renaming renaming) const {
    const std::vector<std::string*> definitions = definitions_in(graph);
    for (const std::string* name : definitions) renaming.erase(*name);
    for (const std::string* name : definitions) {
      if (outer_names.contains(*name) && !renaming.contains(*name)) renaming[*name] = another_for(*name);
    }
    const auto apply = [&](std::string* name) {
      if (const auto found = renaming.find(*name); found != renaming.end()) *name = found->second;
    };
    std::ranges::for_each(definitions, apply);
    for (auto& info : *graph.mutable_output()) apply(info.mutable_name());
    for (auto& info : *graph.mutable_value_info()) apply(info.mutable_name());
    for (proto::NodeProto& node : *graph.mutable_node()) {
      for (std::string& name : *node.mutable_input()) apply(&name);
      for (proto::GraphProto* inner : subgraphs_in(node)) rename_in(*inner, renaming);
    }
  }

  std::string another_for(const std::string& name) const {
    std::string other = name;
    while (inner_names.contains(other)) other = outer_names.claim_like(name);
    return other;
  }

  NameSet& outer_names;
  std::unordered_set<std::string> inner_names = {};
};

}  // namespace

ExternalValues::ExternalValues(const ir::Nodes& nodes) {
  std::unordered_set<const ir::Graph*> seen;
  for (const ir::Node* node : nodes) gather(*node, seen);
}

void ExternalValues::gather(const ir::Node& node, std::unordered_set<const ir::Graph*>& seen) {
  const Record* record = record_of(node);
  if (!record) return;
  if (record->initializer && node.cell) values_.emplace(place_of(*record->initializer), node.cell->read());
  for (int i = 0; record->node && i < record->node->attribute_size(); ++i) {
    const proto::AttributeProto& attribute = record->node->attribute(i);
    const auto value = node.attrs.find(attribute.name());
    if (attribute.has_t() && value != node.attrs.end() && std::holds_alternative<Array>(value->second)) {
      values_.emplace(place_of(attribute.t()), std::get<Array>(value->second));
    }
  }
  for (const ir::Region& region : node.regions) {
    if (!seen.insert(region.graph.get()).second) continue;
    for (const ir::Node* inner : region.graph->nodes()) gather(*inner, seen);
  }
}

void ExternalValues::fill_in(proto::TensorProto& tensor, ExportedModel& exported) const {
  const std::string place = place_of(tensor);
  if (place.empty()) return;
  const auto value = values_.find(place);
  if (value == values_.end()) unsupported("the external data of the tensor {} was not read", quote(tensor.name()));
  exported.fill(tensor, value->second);
}

void ExternalValues::fill_in(proto::NodeProto& node, ExportedModel& exported) const {
  const auto fill_sparse = [&](proto::SparseTensorProto& tensor) {
    fill_in(*tensor.mutable_values(), exported);
    fill_in(*tensor.mutable_indices(), exported);
  };
  for (proto::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.has_t()) fill_in(*attribute.mutable_t(), exported);
    if (attribute.has_sparse_tensor()) fill_sparse(*attribute.mutable_sparse_tensor());
  }
  for (proto::GraphProto* graph : subgraphs_in(node)) {
    for (proto::TensorProto& tensor : *graph->mutable_initializer()) fill_in(tensor, exported);
    std::ranges::for_each(*graph->mutable_sparse_initializer(), fill_sparse);
    for (proto::NodeProto& inner : *graph->mutable_node()) fill_in(inner, exported);
  }
}

void update_attributes(const ir::Node& node, proto::NodeProto& message, ExportedModel& exported) {
  const Attributes& as_read = record_of(node)->attrs;
  auto& written = *message.mutable_attribute();
  const auto is_removed = [&](const proto::AttributeProto& each) {
    return as_read.contains(each.name()) && !node.attrs.contains(each.name());
  };
  written.erase(std::remove_if(written.begin(), written.end(), is_removed), written.end());
  for (const auto& [name, value] : node.attrs) {
    if (const auto original = as_read.find(name); original != as_read.end() && original->second == value) continue;
    const auto found = std::ranges::find(written, name, &proto::AttributeProto::name);
    if (found != written.end() && found->has_tp())
      unsupported("{}: a change to the type {} cannot be written", node.describe(), quote(name));
    encode_attribute(name, value, found == written.end() ? *written.Add() : *found, exported);
  }
}

void resolve_references(const ir::Node& node, proto::NodeProto& message, ExportedModel& exported) {
  auto& written = *message.mutable_attribute();
  for (int i = written.size() - 1; i >= 0; --i) {
    if (written[i].ref_attr_name().empty()) continue;
    const std::string name = written[i].name();
    if (std::ranges::count(node.regions, name, &ir::Region::name) > 0)
      unsupported("{}: a subgraph that its call has handed it cannot be written", node.describe());
    written.DeleteSubrange(i, 1);
    if (node.attrs.contains(name)) encode_attribute(name, node.attrs.at(name), *written.Add(), exported);
  }
}

void rebind_subgraphs(proto::NodeProto& node, const std::vector<std::string>& captures, NameSet& outer_names) {
  const Names old_names = captures_of(attributes_of(node, {}), {});
  Renamer::Renaming renaming;
  for (size_t i = 0; i < captures.size(); ++i) renaming.emplace(old_names[i], captures[i]);
  Renamer renamer{outer_names};
  gather_definitions(node, renamer.inner_names);
  for (proto::GraphProto* graph : subgraphs_in(node)) renamer.rename_in(*graph, renaming);
}

}  // namespace regraft::onnx
