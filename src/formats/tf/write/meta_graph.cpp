#include "formats/tf/write/meta_graph.h"

#include <algorithm>
#include <filesystem>
#include <tuple>
#include <unordered_set>

#include "autodiff/gradient.h"
#include "formats/export.h"
#include "formats/selection.h"
#include "formats/tf/init_op.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/raise/derivatives.h"
#include "formats/tf/raise/raise.h"
#include "formats/tf/raise/standard.h"
#include "formats/tf/tables.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// That of TensorFlow 2.11, which has every op that we raise to.
constexpr int kProducer = 1286;

/// TensorFlow refuses an op from a producer later than the op's retirement.
int producer_of(const ir::Nodes& nodes) {
  int producer = kProducer;
  for (const ir::Node* node : nodes) {
    if (is_tf(*node)) producer = std::min(producer, model_of(*node).meta_graph->graph_def().versions().producer());
  }
  return producer;
}

/// A backward pass is lowered together with all that it passes through.
bool saves_gradient(const ir::Graph& graph, const SaveOptions& options) {
  return std::ranges::any_of(nodes_needed(graph, options), [](const ir::Node* node) { return node->is(gradient_op); });
}

/// What the tensors of other signatures are called while they travel with the graph's own interface.
std::string joint_key(const Signature& signature, const std::string& key) {
  return text("signature:{}/{}", signature.key, key);
}

/// Prepares one graph for all signatures, since they share its variables, and fills in `signatures`.
std::shared_ptr<ir::Graph> prepare(ir::Graph& source, SaveOptions options, const ExportTarget& target,
                                   const std::vector<Signature>& others, std::vector<Signature>& signatures) {
  // Unless the options choose, the nodes that no signature needs stay.
  const bool chooses = options.inputs || options.outputs;
  ir::NamedTensors inputs = inputs_to_save(source, options);
  ir::NamedTensors outputs = options.outputs.value_or(source.outputs);
  const auto own_inputs = std::ssize(inputs);
  const auto own_outputs = std::ssize(outputs);
  for (const Signature& other : others) {
    for (const auto& [key, input] : other.inputs) {
      if (std::ranges::count(inputs, input, &ir::NamedTensors::value_type::second) == 0)
        inputs.emplace_back(joint_key(other, key), input);
    }
    for (const auto& [key, output] : other.outputs) outputs.emplace_back(joint_key(other, key), output);
  }
  if (!others.empty()) std::tie(options.inputs, options.outputs) = std::pair(inputs, outputs);
  ExportTarget whole = target;
  whole.keeps_unneeded = !chooses;
  std::shared_ptr<ir::Graph> graph = prepare_export(source, options, whole);

  auto next_output = graph->outputs.begin() + (others.empty() ? 0 : own_outputs);
  for (Signature other : others) {
    for (auto& [key, input] : other.inputs)
      input = graph->inputs[std::ranges::find(inputs, input, &ir::NamedTensors::value_type::second) - inputs.begin()]
                  .second;
    for (auto& [key, output] : other.outputs) output = next_output++->second;
    signatures.push_back(std::move(other));
  }
  if (!others.empty()) {
    if (graph->outputs.size() > outputs.size()) unsupported("its signatures share state that cannot be kept");
    graph->inputs.erase(graph->inputs.begin() + own_inputs, graph->inputs.end());
    graph->outputs.erase(graph->outputs.begin() + own_outputs, graph->outputs.end());
  }
  return graph;
}

std::function<bool(const ir::Node&)> keeping(Storage storage) {
  return [storage](const ir::Node& node) { return node.role != ir::Role::input && can_keep(node, storage); };
}

/// Writes the nodes so that `key:0` is each tensor of the interface.
void write_under_keys(MetaGraphBuilder& builder) {
  const auto is_own_name = [](const std::string& key, Tensor tensor) {
    return is_tf(tensor->producer()) && tensor->name() == with_index(key);
  };
  for (const auto& [key, input] : builder.graph->inputs) {
    if (!is_own_name(key, input)) builder.writer.name(input->producer(), builder.list.reserve(key));
  }
  std::vector<std::pair<std::string, Tensor>> copies;
  for (const auto& [key, output] : builder.graph->outputs) {
    const std::string* input_name = builder.writer.name_of(output->producer());
    if (input_name ? *input_name == key : is_own_name(key, output)) continue;
    const std::string name = builder.list.reserve(key);
    if (name != valid_name(key)) fail("{} names both an input and another output", quote(key));
    // A GraphDef lists no outputs, and a reader takes for them what nothing else reads.
    const bool is_last = output->users().empty() &&
                         std::ranges::count(builder.graph->outputs, output, &ir::NamedTensors::value_type::second) == 1;
    const bool takes_name = is_last && !input_name && output->producer().is(standard_op) && output->index() == 0;
    if (takes_name) {
      builder.writer.name(output->producer(), name);
    } else {
      copies.emplace_back(name, output);
    }
  }
  builder.write_nodes();
  for (const auto& [name, output] : copies) {
    proto::NodeDef& copy = builder.list.add(name, "Identity", {builder.writer.value_of(output)});
    attribute(copy, "T").set_type(encode_dtype(type_to_write(output)));
  }
}

/// Takes away the placeholders for what lay outside the scope, as TensorFlow does. Returns whether there were any.
bool leave_open(MetaGraphBuilder& builder) {
  bool found = false;
  for (const auto& [key, input] : builder.graph->inputs) {
    const std::string& name = input->producer().name();
    if (!name.starts_with(kUnboundInputPrefix)) continue;
    const std::string outer = name.substr(kUnboundInputPrefix.size());
    const std::string open = std::string(kUnboundInputPrefix) + valid_name(outer.substr(0, outer.rfind(":0")));
    builder.writer.bind(input, open);
    (*builder.model.meta_graph.mutable_collection_def())["unbound_inputs"].mutable_bytes_list()->add_value(open);
    found = true;
  }
  return found;
}

/// The parts of an op, which may group others, that assign to no variable.
void add_harmless_parts(ir::Node& node, const MetaGraphBuilder& builder, Names& parts) {
  if (std::ranges::none_of(ir::ancestors({&node}), [](const ir::Node* each) { return changes_variable(*each); })) {
    parts.push_back("^" + *builder.writer.name_of(node));
  } else if (is_op(node, "NoOp")) {
    for (ir::Node* part : node.control_inputs()) add_harmless_parts(*part, builder, parts);
  }
}

/// The init op fills tables from the assets, so they go along if its nodes do.
void add_initialization(MetaGraphBuilder& builder, const ModelFile& file) {
  constexpr const char* kMainOp = "saved_model_main_op";
  constexpr const char* kAssets = "saved_model_assets";
  const proto::MetaGraphDef& source = *file.meta_graph;
  proto::MetaGraphDef& target = builder.model.meta_graph;
  auto& collections = *target.mutable_collection_def();
  for (const char* key : {kMainOp, "legacy_init_op"}) collections.erase(key);
  ir::Node* init_op = find_init_op(source, *builder.graph);
  if (!init_op || !builder.writer.name_of(*init_op) || file.kind != FileKind::saved_model) return;
  // The variables hold what it made of them, and perhaps what training made of that.
  Names parts{"^" + *builder.writer.name_of(*init_op)};
  if (file.init_op_overwrites) add_harmless_parts(*init_op, builder, parts = {});
  // As a signature, TensorFlow 2 could not load it from a graph without objects.
  collections[kMainOp].mutable_node_list()->add_value(builder.list.emit("init_all", "NoOp", parts, {}));
  // The list of assets is among the fields that our schema leaves unknown.
  target.GetReflection()->MutableUnknownFields(&target)->MergeFrom(source.GetReflection()->GetUnknownFields(source));
  if (source.collection_def().contains(kAssets)) collections[kAssets] = source.collection_def().at(kAssets);
  builder.model.original_folder = std::filesystem::path(file.path).parent_path();
}

}  // namespace

ir::Nodes nodes_needed(const ir::Graph& graph, const SaveOptions& options) {
  const NamedTensors& outputs = options.outputs ? *options.outputs : graph.outputs;
  for (const auto& [key, output] : outputs) ir::check_member(graph, output);
  return ir::nodes_behind(outputs);
}

MetaGraphBuilder::MetaGraphBuilder(ir::Graph& source, const SaveOptions& options, Storage storage,
                                   const std::function<bool(const ir::Node&)>& keeps,
                                   const std::vector<Signature>& others, bool has_objects)
    : scope_prefix(ir::prefix_of(options.scope.value_or(""))),
      library(*model.meta_graph.mutable_graph_def(), has_objects),
      writer(list, library, storage) {
  // A table needs its initializer, and a loader that runs it. Unless others need both too, it is written as a search.
  const bool keeps_tables = !has_objects && !options.inputs && !options.outputs && has_foreign_tables(source);
  const auto is_kept = [&](const ir::Node& node) { return keeps(node) && (keeps_tables || !uses_filled_table(node)); };
  const ExportTarget target{.keeps = is_kept,
                            .keep_derivative = has_objects ? raise_gradient_rule : raise_stop_gradient,
                            .optimize = put_channels_last,
                            .raise = raise_all,
                            .needs_ranks = saves_gradient(source, options),
                            // TensorFlow's own nodes are better kept than spelt out for each rank.
                            .has_cases = std::ranges::none_of(source.nodes(), [](auto* node) { return is_tf(*node); }),
                            .has_checkpoints = storage != Storage::constants,
                            .assigns = changes_variable};
  graph = prepare(source, options, target, others, signatures);
  nodes = without_savers(*graph);
  const std::unordered_set<const ir::Node*> written(nodes.begin(), nodes.end());
  std::erase_if(graph->outputs, [&](const auto& output) { return !written.contains(&output.second->producer()); });
  for (const std::string& key : own_keys(source, others))
    signatures.insert(signatures.begin(), {key, graph->inputs, graph->outputs});
  model.meta_graph.mutable_graph_def()->mutable_versions()->set_producer(producer_of(nodes));
}

ir::Nodes MetaGraphBuilder::variable_leaves() const {
  ir::Nodes leaves = nodes;
  std::erase_if(leaves, [&](const ir::Node* node) { return !writer.is_variable_leaf(*node); });
  return leaves;
}

std::vector<Variable> MetaGraphBuilder::name_variables() {
  std::vector<Variable> variables;
  for (const ir::Node* leaf : variable_leaves()) {
    const std::string name = list.reserve(
        is_tf(*leaf) ? leaf->name() : leaf->output()->name().substr(0, leaf->output()->name().rfind(":0")));
    writer.name(*leaf, name);
    variables.push_back({leaf, name, name});
  }
  return variables;
}

void MetaGraphBuilder::write_nodes() {
  for (ir::Node* node : nodes) {
    const std::string frame = attribute_or(*node, "frame_name", std::string());
    if (is_enter(*node) && frame.starts_with(scope_prefix))
      node->attrs["frame_name"] = frame.substr(scope_prefix.size());
  }
  writer.write(nodes);
}

void MetaGraphBuilder::add_signature(const Signature& signature, const Names& inputs, const Names& outputs) {
  proto::SignatureDef& definition = (*model.meta_graph.mutable_signature_def())[signature.key];
  definition.set_method_name(signature.original ? signature.original->method_name() : "tensorflow/serving/predict");
  const auto describe = [](proto::TensorInfo& info, const std::string& name, Tensor tensor) {
    info.set_name(with_index(name));
    if (tensor.dtype() != DType::unknown) info.set_dtype(encode_dtype(tensor->type()));
    *info.mutable_tensor_shape() = encode_shape(tensor->type());
  };
  for (size_t i = 0; i < inputs.size(); ++i)
    describe((*definition.mutable_inputs())[signature.inputs[i].first], inputs[i], signature.inputs[i].second);
  for (size_t i = 0; i < outputs.size(); ++i)
    describe((*definition.mutable_outputs())[signature.outputs[i].first], outputs[i], signature.outputs[i].second);
}

Model frozen_graph(ir::Graph& graph, const SaveOptions& options) {
  MetaGraphBuilder builder(graph, options, Storage::constants, keeping(Storage::constants));
  // What initialises or trains the variables has no use without them.
  if (!builder.graph->outputs.empty() &&
      std::ranges::any_of(builder.nodes, [](const ir::Node* node) { return is_variable(*node); })) {
    ir::Nodes roots;
    for (const auto& [key, input] : builder.graph->inputs) roots.push_back(&input->producer());
    for (const auto& [key, output] : builder.graph->outputs) roots.push_back(&output->producer());
    builder.nodes = ir::ancestors(roots);
    std::ranges::sort(builder.nodes, {}, &ir::Node::id);
  }
  write_under_keys(builder);
  return std::move(builder.model);
}

Model graph_for_viewing(ir::Graph& graph, const SaveOptions& options) {
  MetaGraphBuilder builder(graph, options, Storage::variables, keeping(Storage::variables));
  write_under_keys(builder);
  return std::move(builder.model);
}

Model graph_with_saver(ir::Graph& graph, const SaveOptions& options, Unbound unbound,
                       const std::vector<Signature>& others) {
  MetaGraphBuilder builder(graph, options, Storage::variables, keeping(Storage::variables), others);
  const bool is_open = unbound == Unbound::left_open && leave_open(builder);
  const std::vector<Variable> variables = builder.name_variables();
  builder.write_nodes();
  if (unbound == Unbound::placeholder || (!is_open && (options.outputs || !graph.outputs.empty()))) {
    for (const Signature& signature : builder.signatures) {
      Names inputs;
      Names outputs;
      for (const auto& [key, input] : signature.inputs) inputs.push_back(builder.writer.value_of(input));
      for (const auto& [key, output] : signature.outputs) outputs.push_back(builder.writer.value_of(output));
      builder.add_signature(signature, inputs, outputs);
    }
  }
  builder.add_collections();
  if (const ModelFile* file = source_file(graph); file && !options.scope) add_initialization(builder, *file);
  builder.add_saver(variables);
  return std::move(builder.model);
}

}  // namespace regraft::tf
