#include "formats/onnx/write/sources.h"

#include <algorithm>

#include "formats/onnx/write/kept.h"
#include "ir/calls.h"
#include "regraft/graph.h"

namespace regraft::onnx {
namespace {

/// An opset in which an op's older nodes stopped being valid, or came to mean something else. Other revisions only
/// added dtypes, attributes or inputs.
struct Break {
  std::string_view op;
  int opset;
};

/// Broadcasting changed for many ops at once, and attributes of the first runtimes were dropped.
constexpr int kLastGeneralBreak = 7;

constexpr Break kBreaks[] = {
    {"Scan", 9},
    {"Upsample", 9},
    {"Upsample", 10},
    {"Slice", 10},
    {"TopK", 10},
    {"Dropout", 10},
    // The experimental ops were dropped.
    {"Affine", 10},
    {"Crop", 10},
    {"DynamicSlice", 10},
    {"ImageScaler", 10},
    {"ParametricSoftplus", 10},
    {"Scale", 10},
    {"ScaledTanh", 10},
    {"Clip", 11},
    {"Pad", 11},
    {"Resize", 11},
    {"Scatter", 11},
    {"Dropout", 12},
    {"Hardmax", 13},
    {"LogSoftmax", 13},
    {"Softmax", 13},
    {"ReduceSum", 13},
    {"Resize", 13},
    {"Split", 13},
    {"Squeeze", 13},
    {"Unsqueeze", 13},
    {"RoiAlign", 16},
    {"Split", 18},
    {"ReduceL1", 18},
    {"ReduceL2", 18},
    {"ReduceLogSum", 18},
    {"ReduceLogSumExp", 18},
    {"ReduceSumSquare", 18},
    {"ReduceMax", 18},
    {"ReduceMin", 18},
    {"ReduceMean", 18},
    {"ReduceProd", 18},
    {"DFT", 20},
    {"GridSample", 20},
    {"GroupNormalization", 21},
};

bool survives(const ir::Node& node, int64_t from, int64_t to) {
  if (from >= to || from < kLastGeneralBreak) return from == to;
  const auto breaks = [&](const Break& each) { return each.op == node.op && from < each.opset && each.opset <= to; };
  if (node.op == "BatchNormalization") {
    return !(node.attrs.contains("spatial") && breaks({node.op, 9})) &&
           !(node.output_count() > 1 && breaks({node.op, 14}));
  }
  return std::ranges::none_of(kBreaks, breaks);
}

bool refers_to_call(const ir::Node& node) {
  const proto::NodeProto* message = record_of(node) ? record_of(node)->node : nullptr;
  return message && std::ranges::any_of(message->attribute(), &proto::AttributeProto::has_ref_attr_name);
}

bool is_standard_domain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

/// The version of the format that came with an opset, so that the runtimes of its time read the file.
int64_t ir_version_for(int opset) {
  constexpr int kFirstOpsets[] = {10, 11, 12, 15, 19, 21, 23, 24, 25, 28};
  return 4 + (std::ranges::upper_bound(kFirstOpsets, opset) - std::begin(kFirstOpsets));
}

const proto::FunctionProto* find_namesake(const proto::ModelProto& model, const proto::FunctionProto& function) {
  const auto found = std::ranges::find_if(model.functions(), [&](const proto::FunctionProto& other) {
    return other.name() == function.name() && other.domain() == function.domain() &&
           other.overload() == function.overload();
  });
  return found == model.functions().end() ? nullptr : &*found;
}

/// Returns the version that the model imports in the end.
int64_t import_domain(proto::ModelProto& model, const proto::OperatorSetIdProto& wanted) {
  for (const proto::OperatorSetIdProto& entry : model.opset_import()) {
    if (entry.domain() == wanted.domain()) return entry.version();
  }
  return (*model.add_opset_import() = wanted).version();
}

void import_standard_domain(proto::ModelProto& model, int opset) {
  auto& imports = *model.mutable_opset_import();
  if (std::ranges::none_of(imports, is_standard_domain, &proto::OperatorSetIdProto::domain))
    imports.Add()->set_domain("");
  for (proto::OperatorSetIdProto& entry : imports) {
    if (is_standard_domain(entry.domain())) entry.set_version(opset);
  }
}

void copy_metadata(const proto::ModelProto& source, proto::ModelProto& model) {
  model = source;
  model.clear_functions();
  proto::GraphProto& graph = *model.mutable_graph();
  graph.clear_node();
  graph.clear_initializer();
  graph.clear_sparse_initializer();
  graph.clear_input();
  graph.clear_output();
  graph.clear_value_info();
}

}  // namespace

int standard_opset(const proto::ModelProto& model) {
  for (const proto::OperatorSetIdProto& entry : model.opset_import()) {
    if (is_standard_domain(entry.domain())) return static_cast<int>(entry.version());
  }
  return model.opset_import().empty() ? 1 : 0;
}

Sources::Sources(const ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    if (record_of(*node) && std::ranges::count(models_, &model_of(*node)) == 0) models_.push_back(&model_of(*node));
  }
}

int Sources::opset() const {
  int newest = 0;
  for (const proto::ModelProto* model : models_) newest = std::max(newest, standard_opset(*model));
  return newest;
}

bool Sources::can_keep_functions(const proto::ModelProto& model, int opset) const {
  if (standard_opset(model) != opset && standard_opset(model) != 0) return false;
  return std::all_of(models_.begin(), std::ranges::find(models_, &model), [&](const proto::ModelProto* earlier) {
    return std::ranges::all_of(model.functions(), [&](const proto::FunctionProto& function) {
      const proto::FunctionProto* namesake = find_namesake(*earlier, function);
      return !namesake || namesake->SerializeAsString() == function.SerializeAsString();
    });
  });
}

bool Sources::keeps(const ir::Node& node, raising::Target& target) const {
  const int opset = target.opset;
  const Record* record = record_of(node);
  if (!record || !record->node) return record != nullptr;
  if (record->is_call) return can_keep_functions(model_of(node), opset);
  if (record->domain.empty() && !survives(node, record->opset, opset)) {
    if (opset > record->opset || !node.dialect->obstacle(node)) return false;
    target.need(static_cast<int>(record->opset), [&] {
      return text("{}: regraft does not know this op, so it cannot convert it to opset {}", node.describe(), opset);
    });
  }
  return std::ranges::all_of(node.regions, [&](const ir::Region& region) {
    return std::ranges::all_of(region.graph->nodes(), [&](const ir::Node* inner) {
      if (!inner->dialect) return inner->role != ir::Role::computed;
      // A subgraph that has not been edited is copied whole, and could not be told the attributes of an inlined call.
      const bool can_write = ir::has_edited_body(node) || !refers_to_call(*inner);
      return inner->dialect == node.dialect && can_write && keeps(*inner, target);
    });
  });
}

ExportedModel Sources::start_model(const ir::Graph& prepared, int opset) const {
  ExportedModel exported;
  proto::ModelProto& model = *exported.model;
  if (models_.empty()) {
    model.set_producer_name("regraft");
    model.set_producer_version(version());
    model.mutable_graph()->set_name("main");
  } else {
    copy_metadata(*models_.front(), model);
  }

  const ir::Nodes nodes = prepared.nodes();
  const auto is_new = [](const ir::Node* node) { return !record_of(*node) && node->role != ir::Role::input; };
  const auto is_in_another_opset = [&](const proto::ModelProto* source) {
    return standard_opset(*source) != opset && standard_opset(*source) != 0;
  };
  if (models_.size() != 1 || std::ranges::any_of(nodes, is_new) || std::ranges::any_of(models_, is_in_another_opset)) {
    import_standard_domain(model, opset);
    model.set_ir_version(std::max(opset < this->opset() ? 0 : model.ir_version(), ir_version_for(opset)));
  }

  for (const proto::ModelProto* source : models_) {
    ir::Nodes own;
    std::ranges::copy_if(nodes, std::back_inserter(own), [&](const ir::Node* node) {
      return record_of(*node) && &model_of(*node) == source && node->role == ir::Role::computed;
    });
    if (own.empty()) continue;
    model.set_ir_version(std::max(model.ir_version(), source->ir_version()));
    for (const proto::OperatorSetIdProto& entry : source->opset_import()) {
      const auto is_of_domain = [&](const ir::Node* node) { return record_of(*node)->domain == entry.domain(); };
      if (is_standard_domain(entry.domain()) || import_domain(model, entry) == entry.version()) continue;
      if (std::ranges::none_of(own, is_of_domain)) continue;
      unsupported("one file cannot import both version {} and version {} of the domain {}", import_domain(model, entry),
                  entry.version(), quote(entry.domain()));
    }
    if (source->functions().empty() || !can_keep_functions(*source, opset)) continue;
    const ExternalValues values(own);
    for (const proto::FunctionProto& function : source->functions()) {
      if (find_namesake(model, function)) continue;
      proto::FunctionProto& copy = *model.add_functions() = function;
      for (proto::NodeProto& node : *copy.mutable_node()) values.fill_in(node, exported);
    }
  }
  return exported;
}

}  // namespace regraft::onnx
