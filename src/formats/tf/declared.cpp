#include "formats/tf/declared.h"

#include <algorithm>

#include "formats/tf/lower/table.h"
#include "formats/tf/nodes.h"
#include "formats/tf/values.h"

namespace regraft::tf {
namespace {

using DTypes = std::vector<DType>;

constexpr int64_t kMostDeclaredOutputs = 1 << 20;

/// The ops whose first output does not have the dtype of one of the usual attributes.
struct OutputDtype {
  std::string_view ops;
  DType dtype;
  /// Overrides `dtype` if the node has it.
  std::string_view attribute = {};
};

constexpr OutputDtype kOutputDtypes[] = {
    {"Equal NotEqual Less LessEqual Greater GreaterEqual ApproximateEqual IsNan IsInf IsFinite InTopK InTopKV2 All Any "
     "LogicalAnd LogicalOr LogicalNot LoopCond ToBool IsVariableInitialized VarIsInitializedOp",
     DType::boolean},
    {"Shape ShapeN Size VariableShape LowerBound UpperBound", DType::int32, "out_type"},
    {"Rank Bucketize TensorListLength TensorArraySizeV2 TensorArraySizeV3 NonMaxSuppression NonMaxSuppressionV2 "
     "NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5",
     DType::int32},
    {"BroadcastArgs BroadcastGradientArgs InvertPermutation", DType::int32, "T"},
    {"ConcatOffset TensorListElementShape", DType::int32, "shape_type"},
    {"Range", DType::int32, "Tidx"},
    {"HistogramFixedWidth", DType::int32, "dtype"},
    {"ArgMax ArgMin", DType::int64, "output_type"},
    {"Multinomial StatelessMultinomial", DType::int64, "output_dtype"},
    {"SparseReorder SparseAdd SparseConcat SparseSlice SparseCross", DType::int64},
    {"Dequantize", DType::float32, "dtype"},
    {"Where LookupTableSize LookupTableSizeV2", DType::int64},
    {"RngReadAndSkip StringToHashBucketFast", DType::int64},
    {"AsString", DType::string},
    {"LookupTableExport LookupTableExportV2", DType::unknown, "Tkeys"},
    {"AudioSpectrogram Mfcc CTCLossV2", DType::float32},
    {"CTCLoss", DType::float32, "T"},
    {"PopulationCount", DType::uint8},
    {"ResizeBilinear ResizeBicubic ResizeArea CropAndResize ScaleAndTranslate TensorArrayWriteV2 TensorArrayWriteV3 "
     "TensorArrayScatterV2 TensorArrayScatterV3 TensorArraySplitV2 TensorArraySplitV3",
     DType::float32},
    {"StatelessRandomUniform StatelessRandomNormal StatelessTruncatedNormal StatelessRandomUniformV2 "
     "StatelessRandomNormalV2 StatelessTruncatedNormalV2",
     DType::float32, "dtype"},
    {"TensorListStack TensorListGetItem TensorListGather TensorListConcat TensorListConcatV2", DType::unknown,
     "element_dtype"},
    {"Bitcast", DType::unknown, "type"},
};

DType first_dtype(const ir::Node& node) {
  for (const OutputDtype& row : kOutputDtypes) {
    if (has_word(row.ops, node.op)) return attribute_or(node, row.attribute, row.dtype);
  }
  for (const char* name : {"DstT", "dtype", "Tout", "Tparams", "elem_type", "T"}) {
    if (const auto* dtype = find_attribute<DType>(node, name)) return *dtype;
  }
  return DType::unknown;
}

const DTypes* listed_dtypes(const ir::Node& node, std::initializer_list<const char*> attributes) {
  for (const char* name : attributes) {
    if (const auto* dtypes = find_attribute<DTypes>(node, name)) return dtypes;
  }
  return nullptr;
}

DTypes dtypes_by_row(const ir::Node& node, const Lowering& row) {
  DTypes dtypes(row.output_count(node.attrs), DType::unknown);
  const bool is_one_list = row.outputs && row.outputs->find(' ') == std::string_view::npos;
  const DTypes* listed = listed_dtypes(node, {"Tout", "output_types", "T"});
  if (is_one_list && listed && listed->size() == dtypes.size()) return *listed;
  const bool all_alike = is_one_list || is_op(node, {"Switch", "RefSwitch"});
  std::fill_n(dtypes.begin(), all_alike ? dtypes.size() : std::min<size_t>(dtypes.size(), 1), first_dtype(node));
  return dtypes;
}

DTypes dtypes_of_argument(const ir::Node& node, const proto::OpDef& definition, const proto::OpDef::ArgDef& argument) {
  const auto value_of = [&](const std::string& name) -> Attribute {
    if (const auto entry = node.attrs.find(name); entry != node.attrs.end()) return entry->second;
    const auto entry = std::ranges::find(definition.attr(), name, &proto::OpDef::AttrDef::name);
    return entry == definition.attr().end() ? Attribute() : to_attribute(entry->default_value());
  };
  if (!argument.type_list_attr().empty()) {
    const Attribute list = value_of(argument.type_list_attr());
    return std::holds_alternative<DTypes>(list) ? std::get<DTypes>(list) : DTypes();
  }
  const Attribute dtype = value_of(argument.type_attr());
  const Attribute number = value_of(argument.number_attr());
  const int64_t count = std::holds_alternative<int64_t>(number) ? std::get<int64_t>(number) : 1;
  if (count < 0 || count > kMostDeclaredOutputs) fail("{} is not a valid number of outputs", count);
  return DTypes(count, std::holds_alternative<DType>(dtype) ? std::get<DType>(dtype) : to_dtype(argument.type()));
}

DTypes dtypes_by_definition(const ir::Node& node, const proto::OpDef& definition) {
  DTypes dtypes;
  for (const proto::OpDef::ArgDef& argument : definition.output_arg()) {
    const DTypes more = dtypes_of_argument(node, definition, argument);
    dtypes.insert(dtypes.end(), more.begin(), more.end());
  }
  return dtypes;
}

const std::vector<PartialShape>* listed_shapes(const ir::Node& node) {
  // On an op that makes a dataset or an iterator, `output_shapes` describes the elements.
  const bool reads_elements = is_op(node, {"IteratorGetNext", "IteratorGetNextSync"});
  return find_attribute<std::vector<PartialShape>>(node, reads_elements ? "output_shapes" : "_output_shapes");
}

DTypes output_dtypes(const ir::Node& node, const proto::OpDef* definition) {
  if (const Lowering* row = find_lowering(node.op)) {
    DTypes dtypes = dtypes_by_row(node, *row);
    // A handle stands for its variable's value, so the file's "resource" is no improvement.
    const DTypes exact = definition && !is_variable(node) ? dtypes_by_definition(node, *definition) : DTypes();
    return exact.size() == dtypes.size() ? exact : dtypes;
  }
  if (definition) return dtypes_by_definition(node, *definition);
  if (ends_pipeline(node) || node.op.starts_with("PyFunc")) {
    if (const DTypes* listed = listed_dtypes(node, {"output_types", "component_types", "Tout"})) return *listed;
  }
  return DTypes(listed_shapes(node) ? listed_shapes(node)->size() : 1, DType::unknown);
}

/// A QueueDequeueUpTo may give fewer elements than it is asked for.
Dim dequeued_count(const ir::Node& node) {
  const ir::Node& count = node.input(1)->producer();
  if (!node.op.starts_with("QueueDequeueMany") || !count.cell) return Dim::unknown();
  const Array value = count.cell->read();
  if (value.size() != 1 || value.dtype() != DType::int32 || value.to_integers()[0] < 0) return Dim::unknown();
  return value.to_integers()[0];
}

}  // namespace

Types declared_outputs(const ir::Node& node, const proto::OpDef* definition) {
  Types types;
  for (const DType dtype : output_dtypes(node, definition)) types.push_back({dtype});
  if (const auto* shapes = listed_shapes(node); shapes && shapes->size() == types.size()) {
    for (size_t i = 0; i < types.size(); ++i) types[i].shape = (*shapes)[i];
  }
  if (is_variable(node) || is_op(node, {"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})) {
    const PartialShape shape = attribute_or(node, "shape", PartialShape());
    if (shape || is_variable(node)) types[0].shape = shape;
  }
  return types;
}

std::optional<size_t> output_position(const ir::Node& node, const proto::OpDef& definition, const std::string& argument,
                                      size_t index) {
  size_t first = 0;
  for (const proto::OpDef::ArgDef& candidate : definition.output_arg()) {
    const size_t length = dtypes_of_argument(node, definition, candidate).size();
    if (candidate.name() == argument && index < length) return first + index;
    first += length;
  }
  return std::nullopt;
}

void infer_dequeued_shapes(const ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    if (!ends_pipeline(*node) || node->inputs().empty()) continue;
    const auto* shapes = find_attribute<std::vector<PartialShape>>(node->input(0)->producer(), "shapes");
    if (!shapes || shapes->size() != node->output_count()) continue;
    for (const Tensor output : node->outputs()) {
      PartialShape shape = (*shapes)[output->index()];
      if (shape && node->inputs().size() > 1) shape->insert(shape->begin(), dequeued_count(*node));
      if (!output->declared.shape) output->declared.shape = shape;
    }
  }
}

void infer_unbound_dtypes(const ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    if (node->role != ir::Role::input || node->extra) continue;
    DType& dtype = node->output()->declared.dtype;
    // `T` is nearly always the dtype of an op's first input, and of all of them if it takes nothing but data.
    for (const ir::Node* reader : node->output()->users()) {
      const bool is_first = reader->input(0) == node->output();
      if (is_first || dtype == DType::unknown) dtype = attribute_or(*reader, "T", attribute_or(*reader, "SrcT", dtype));
    }
  }
}

}  // namespace regraft::tf
