#include "formats/onnx/write/graph.h"

#include <algorithm>
#include <functional>
#include <map>
#include <unordered_set>

#include "formats/onnx/coefficients.h"
#include "formats/onnx/columns.h"
#include "formats/onnx/decode.h"
#include "formats/onnx/raise/node.h"
#include "formats/onnx/roles.h"
#include "formats/onnx/schema.pb.h"
#include "formats/onnx/write/encode.h"
#include "formats/onnx/write/kept.h"
#include "formats/onnx/write/sources.h"
#include "formats/onnx/write/training.h"
#include "ir/calls.h"
#include "ir/graph.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::onnx {
namespace {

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

std::optional<Declarations::Key> Declarations::key_of(Tensor tensor) {
  const Record* record = record_of(tensor->producer());
  if (!record) return std::nullopt;
  const proto::ModelProto* model = &model_of(tensor->producer());
  if (record->node) return Key{model, record->node->output(tensor->index())};
  if (record->initializer) return Key{model, record->initializer->name()};
  return Key{model, record->input ? record->input->name() : record->sparse_initializer->values().name()};
}

Declarations::Declarations(const ir::Nodes& nodes) {
  for (const ir::Node* node : nodes) {
    if (!record_of(*node)) continue;
    if (std::ranges::count(models_, &model_of(*node)) == 0) models_.push_back(&model_of(*node));
    for (const Tensor output : node->outputs()) tensors_.emplace(*key_of(output), output);
    if (is_wired_as_read(*node)) untouched_.insert(node);
  }
}

bool Declarations::is_wired_as_read(const ir::Node& node) const {
  const Record& record = *record_of(node);
  if (node.role == ir::Role::input) return alike(node.output()->declared, decode_type(record.input->type()));
  for (int i = 0; i < std::ssize(node.inputs()); ++i) {
    const Tensor input = node.input(i);
    if (!input) continue;
    if (!untouched_.contains(&input->producer())) return false;
    if (i < record.node->input_size() && key_of(input) != Key{&model_of(node), record.node->input(i)}) return false;
  }
  return true;
}

bool Declarations::holds(const proto::ValueInfoProto& info, Tensor tensor) const {
  const Type declared = decode_type(info.type());
  const Type& inferred = tensor->type();
  const bool is_untouched = untouched_.contains(&tensor->producer());
  if (is_classical(tensor->producer(), "ZipMap")) return true;
  if (is_untouched || tensor->producer().role == ir::Role::input) return is_untouched;
  const auto follows = [](const Dim& claim, const Dim& fact) { return claim.is_unknown() || claim == fact; };
  return compatible(declared, inferred) &&
         (!declared.shape || (inferred.shape && std::ranges::equal(*declared.shape, *inferred.shape, follows)));
}

void Declarations::declare(Tensor tensor, const std::string& name, proto::ValueInfoProto& info) const {
  const proto::ValueInfoProto* original = nullptr;
  if (const std::optional<Key> key = key_of(tensor)) {
    const auto& outputs = key->first->graph().output();
    const auto found = std::ranges::find(outputs, key->second, &proto::ValueInfoProto::name);
    const proto::ValueInfoProto* input = record_of(tensor->producer())->input;
    original = input || found == outputs.end() ? input : &*found;
  }
  if (original) info = *original;
  info.set_name(name);
  write_column_names(tensor, info);
  if (original && holds(*original, tensor)) return;
  Type type = tensor->type();
  if (!type.shape && !type.is_list() && !record_of(tensor->producer())) type.shape = tensor->declared.shape;
  if (type.dtype == DType::unknown || (!type.shape && !type.is_list() && tensor->failure)) {
    const std::string problem = text("ONNX needs the dtype and the rank of {}, which are not known", quote(name));
    throw tensor->failure ? tensor->failure->within(problem) : Error(Error::Kind::invalid, problem);
  }
  encode_type(type, *info.mutable_type());
}

void Declarations::add_value_infos(const std::function<std::string(Tensor)>& name_of, proto::GraphProto& graph) const {
  for (const proto::ModelProto* model : models_) {
    for (const proto::ValueInfoProto& info : model->graph().value_info()) {
      for (auto [entry, end] = tensors_.equal_range({model, info.name()}); entry != end; ++entry) {
        if (holds(info, entry->second)) (*graph.add_value_info() = info).set_name(name_of(entry->second));
      }
    }
  }
}

/// The first version of the format in which an initializer need not be an input.
constexpr int64_t kSeparateInitializers = 4;

/// Inside a subgraph only constant sizes are declared: runtimes share memory between values whose symbols agree.
Type without_symbols(Type type) {
  if (type.is_list()) type.shape.reset();
  for (size_t axis = 0; type.shape && axis < type.shape->size(); ++axis) {
    if (!type.dim(static_cast<int64_t>(axis)).is_static()) (*type.shape)[axis] = Dim::unknown();
  }
  return type;
}

/// Equal for small constants with equal values, and for large ones that share their memory.
std::string identity_of(const Array& value) {
  constexpr size_t kLargestCompared = 4096;
  const void* address = value.data();
  const bool is_small = value.bytes() <= kLargestCompared;
  return to_string(value).append(static_cast<const char*>(is_small ? address : &address),
                                 is_small ? value.bytes() : sizeof address);
}

class GraphWriter {
 public:
  GraphWriter(const ir::Graph& graph, Target& target, ExportedModel& exported)
      : graph_(graph),
        nodes_(ir::ancestors(graph.nodes())),
        declarations_(nodes_),
        target_(target),
        exported_(exported),
        main_(*exported.model->mutable_graph()) {}

  void write(bool keeps_defaults) {
    name_values();
    std::vector<std::pair<ir::Node*, proto::NodeProto*>> kept;
    for (ir::Node* node : nodes_) {
      const Record* record = record_of(*node);
      if (record && record->node) {
        kept.emplace_back(node, main_.add_node());
      } else if (node->is(standard_op)) {
        write_raised(*node, main_);
      } else if (record || node->cell) {
        write_leaf(*node, main_);
      } else if (node->role != ir::Role::input) {
        unsupported("{}: the op {} cannot be written to ONNX", node->describe(), node->op);
      }
    }
    // These come last, as their subgraphs must avoid every name of the main graph.
    for (const auto& [node, message] : kept) write_kept(*node, *message);
    write_inputs(keeps_defaults);
    write_outputs();
    declarations_.add_value_infos([&](Tensor tensor) { return name_of(tensor); }, main_);
  }

 private:
  // Names.

  /// The keys of the interface come first, then the user's names, and what clashes with either gets a suffix.
  void name_values() {
    for (const auto& [key, input] : graph_.inputs) names_.emplace(input, values_.claim_like(key));
    for (const auto& [key, output] : graph_.outputs) {
      const bool is_input = names_.contains(output) && names_[output] == key;
      if (!values_.claim(key) && !is_input) fail("{} cannot name both an input and another output", quote(key));
      if (output->name() == key) names_.emplace(output, key);
    }
    for (const auto& [key, output] : graph_.outputs) names_.emplace(output, key);
    for (const auto& [name, weight] : graph_.weights()) {
      if (!names_.contains(weight) && values_.claim(name)) names_.emplace(weight, name);
    }
    for (const ir::Node* node : nodes_) {
      node_names_.claim(node->name());
      if (node->role == ir::Role::input && !names_.contains(node->output()) && !node->output()->users().empty()) {
        fail("the outputs also depend on {}; add it to the inputs", node->output());
      }
      for (const Tensor output : node->outputs()) {
        if (!names_.contains(output) && values_.claim(output->name())) names_.emplace(output, output->name());
      }
    }
  }

  std::string name_of(Tensor tensor) {
    if (!tensor || raised_as(tensor, kOmitted)) return "";
    const auto [entry, is_new] = names_.try_emplace(tensor);
    const std::string& own = tensor->name().empty() ? tensor->label : tensor->name();
    if (is_new) entry->second = values_.claim_like(own.empty() ? tensor->producer().op : own);
    return entry->second;
  }

  // Nodes.

  void write_leaf(const ir::Node& node, proto::GraphProto& target) {
    const Record* record = record_of(node);
    if (record && record->sparse_initializer) {
      proto::SparseTensorProto& tensor = *target.add_sparse_initializer() = *record->sparse_initializer;
      tensor.mutable_values()->set_name(name_of(node.output()));
      if (node.cell) encode_sparse(node.cell->read(), tensor, exported_);
    } else if (node.role != ir::Role::input) {
      proto::TensorProto& tensor = *target.add_initializer();
      if (record) tensor = *record->initializer;
      tensor.set_name(name_of(node.output()));
      if (node.cell) exported_.fill(tensor, node.cell->read());
      if (!record) record_role(node, tensor);
      if (tensor.data_location() == proto::TensorProto::EXTERNAL)
        unsupported("{}: {}", node.describe(), record->obstacle);
      if (node.is(constant_op) && &target == &main_) constants_.emplace(identity_of(node.cell->read()), tensor.name());
    }
  }

  void write_raised(const ir::Node& node, proto::GraphProto& target) {
    if (node.op == kOmitted) return;
    // Lowering takes an optional for a list, which no op on sequences would accept in the file.
    if (std::ranges::any_of(node.inputs(), is_optional, recorded_container)) {
      unsupported("{}: an optional input can only be read by nodes that are saved as they were loaded",
                  node.describe());
    }
    proto::NodeProto message;
    message.set_op_type(node.op);
    for (auto input = node.inputs().begin(); input != node.inputs().end() - node.captures; ++input) {
      message.add_input(name_of(*input));
    }
    for (const Tensor output : node.outputs()) message.add_output(name_of(output));
    message.set_name(node.name().empty() ? node_names_.claim_like(message.output(0)) : node.name());
    for (const auto& [name, value] : node.attrs) {
      encode_attribute(name, value, *message.add_attribute(), exported_);
    }
    for (const ir::Region& region : node.regions) {
      proto::AttributeProto& attribute = *message.add_attribute();
      attribute.set_name(region.name);
      attribute.set_type(proto::AttributeProto::GRAPH);
      attribute.mutable_g()->set_name(text("{}/{}", message.name(), region.name));
      write_region(node, *region.graph, *attribute.mutable_g());
    }
    target.add_node()->Swap(&message);
  }

  /// A subgraph reads what it captures by name, and its constants from the main graph.
  void write_region(const ir::Node& owner, const ir::Graph& region, proto::GraphProto& target) {
    const auto declare = [&](Tensor tensor, proto::ValueInfoProto& info) {
      info.set_name(name_of(tensor));
      encode_type(without_symbols(tensor->type()), *info.mutable_type());
    };
    const Tensors& parameters = region.parameters();
    for (int back = 1; back <= owner.captures; ++back)
      names_[parameters.end()[-back]] = name_of(owner.inputs().end()[-back]);
    std::for_each(parameters.begin(), parameters.end() - owner.captures,
                  [&](Tensor input) { declare(input, *target.add_input()); });
    for (const ir::Node* node : ir::live_nodes(region)) {
      if (node->is(standard_op)) {
        write_raised(*node, target);
      } else if (node->cell) {
        const auto twin = constants_.find(identity_of(node->cell->read()));
        if (twin == constants_.end())
          write_leaf(*node, main_);
        else
          names_[node->output()] = twin->second;
      } else if (node->role != ir::Role::input) {
        unsupported("{}: the op {} cannot be written to ONNX", node->describe(), node->op);
      }
    }
    for (const Tensor result : region.results()) declare(result, *target.add_output());
  }

  void write_kept(ir::Node& node, proto::NodeProto& message) {
    message = *record_of(node)->node;
    if (!message.name().empty()) message.set_name(node.name());
    std::vector<std::string> inputs;
    for (const Tensor input : node.inputs()) inputs.push_back(name_of(input));
    const auto first_capture = inputs.end() - node.captures;
    message.mutable_input()->Assign(inputs.begin(), first_capture);
    for (const Tensor output : node.outputs()) {
      const bool is_skipped =
          message.output(output->index()).empty() && output->users().empty() && name_of(output) == output->name();
      if (!is_skipped) message.set_output(output->index(), name_of(output));
    }
    drop_training_outputs(node, message);
    resolve_references(node, message, exported_);
    if (node.cell) return write_constant(node, *message.mutable_attribute(0));
    update_attributes(node, message, exported_);
    if (ir::has_edited_body(node)) return write_edited_bodies(node, message);
    ExternalValues({&node}).fill_in(message, exported_);
    if (!record_of(node)->is_call) rebind_subgraphs(message, {first_capture, inputs.end()}, values_);
  }

  void write_edited_bodies(const ir::Node& owner, proto::NodeProto& message) {
    exported_.model->set_ir_version(std::max(exported_.model->ir_version(), kSeparateInitializers));
    for (proto::AttributeProto& attribute : *message.mutable_attribute()) {
      const auto region = std::ranges::find(owner.regions, attribute.name(), &ir::Region::name);
      if (region == owner.regions.end()) continue;
      proto::GraphProto original;
      original.Swap(attribute.mutable_g());
      attribute.mutable_g()->set_name(original.name());
      write_edited_body(owner, *region->graph, original, *attribute.mutable_g());
    }
  }

  /// Its nodes are all the file's own, or stored.
  void write_edited_body(const ir::Node& owner, const ir::Graph& region, const proto::GraphProto& original,
                         proto::GraphProto& target) {
    const auto declare = [&](Tensor tensor, const std::string& name, proto::ValueInfoProto& info) {
      info.set_name(name);
      const bool is_outdated = info.type().has_tensor_type() && !compatible(decode_type(info.type()), tensor->type());
      if (is_outdated) encode_type(without_symbols(tensor->type()), *info.mutable_type());
    };
    const Tensors& parameters = region.parameters();
    for (int back = 1; back <= owner.captures; ++back)
      names_[parameters.end()[-back]] = name_of(owner.inputs().end()[-back]);
    for (const proto::ValueInfoProto& input : original.input()) {
      if (std::ranges::count(original.initializer(), input.name(), &proto::TensorProto::name) > 0) continue;
      const Tensor parameter = parameters[target.input_size()];
      declare(parameter, name_of(parameter), *target.add_input() = input);
    }
    const ir::Nodes nodes = ir::live_nodes(region);
    // The subgraphs within must avoid all of these names.
    for (const ir::Node* node : nodes) {
      for (const Tensor output : node->outputs()) name_of(output);
    }
    for (ir::Node* node : nodes) {
      if (record_of(*node) && record_of(*node)->node) {
        proto::NodeProto& message = *target.add_node();
        write_kept(*node, message);
        if (!message.name().empty()) message.set_name(node_names_.claim_like(message.name()));
      } else if (node->role != ir::Role::input) {
        write_leaf(*node, target);
      }
    }
    std::unordered_set<Tensor> given;
    for (const Tensor result : region.results()) {
      std::string name = name_of(result);
      if (result->producer().role != ir::Role::computed || !given.insert(result).second) {
        proto::NodeProto& identity = *target.add_node();
        identity.set_op_type("Identity");
        identity.add_input(name);
        identity.add_output(name = values_.claim_like(name));
      }
      const proto::ValueInfoProto& output = original.output(target.output_size());
      declare(result, name, *target.add_output() = output);
    }
  }

  /// A Constant node may have been assigned to, and its short forms are not in every opset.
  void write_constant(const ir::Node& node, proto::AttributeProto& attribute) {
    const Array value = node.cell->read();
    if (attribute.has_t()) return exported_.fill(*attribute.mutable_t(), value);
    constexpr int kShortFormsSince = 12;
    const bool is_allowed =
        standard_opset(*exported_.model) >= std::min<int64_t>(record_of(node)->opset, kShortFormsSince);
    if (!is_allowed || !(constant_of(node.attrs) == value)) encode_attribute("value", value, attribute, exported_);
  }

  // The interface.

  void write_inputs(bool keeps_defaults) {
    ir::NamedTensors inputs = graph_.inputs;
    for (const ir::Node* node : nodes_) {
      const Record* record = record_of(*node);
      if (!record || !record->input || node->role == ir::Role::input) continue;
      const bool is_default = keeps_defaults && model_of(*node).ir_version() >= kSeparateInitializers;
      if (is_default || exported_.model->ir_version() < kSeparateInitializers)
        inputs.emplace_back(name_of(node->output()), node->output());
    }
    if (keeps_defaults && inputs.size() > graph_.inputs.size()) restore_order(inputs);
    for (const auto& [name, input] : inputs) declarations_.declare(input, name, *main_.add_input());
  }

  /// A file may list its defaults among its other inputs.
  static void restore_order(ir::NamedTensors& inputs) {
    const auto source = [](const auto& entry) { return entry.second->producer().dialect.get(); };
    if (std::ranges::count(inputs, source(inputs.back()), source) < std::ssize(inputs)) return;
    std::unordered_map<const proto::ValueInfoProto*, size_t> positions;
    for (const auto& input : model_of(inputs.back().second->producer()).graph().input())
      positions.emplace(&input, positions.size());
    std::ranges::stable_sort(
        inputs, {}, [&](const auto& entry) { return positions.at(record_of(entry.second->producer())->input); });
  }

  void write_outputs() {
    for (const auto& [key, output] : graph_.outputs) {
      declarations_.declare(output, key, *main_.add_output());
      if (name_of(output) == key) continue;
      constexpr int kListIdentitySince = 14;
      const auto why = [&name = key] { return text("the output {} is a sequence under a second name", quote(name)); };
      if (output->type().is_list()) target_.need(kListIdentitySince, why);
      proto::NodeProto& identity = *main_.add_node();
      identity.set_op_type("Identity");
      identity.set_name(node_names_.claim_like(key));
      identity.add_input(name_of(output));
      identity.add_output(key);
    }
  }

  const ir::Graph& graph_;
  const ir::Nodes nodes_;
  const Declarations declarations_;
  Target& target_;
  ExportedModel& exported_;
  proto::GraphProto& main_;

  NameSet values_;
  NameSet node_names_;
  std::unordered_map<Tensor, std::string> names_;
  /// The names of the initializers that raising made, by `identity_of`.
  std::unordered_map<std::string, std::string> constants_;
};

}  // namespace

void write_graph(const ir::Graph& prepared, bool keeps_defaults, Target& target, ExportedModel& exported) {
  GraphWriter(prepared, target, exported).write(keeps_defaults);
}

}  // namespace regraft::onnx
