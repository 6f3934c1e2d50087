#include "formats/onnx/read.h"

#include <algorithm>
#include <tuple>
#include <unordered_set>

#include "base/limits.h"
#include "formats/onnx/body.h"
#include "formats/onnx/coefficients.h"
#include "formats/onnx/decode.h"
#include "formats/onnx/dialect.h"
#include "formats/onnx/dtypes.h"
#include "formats/onnx/merged.h"
#include "formats/onnx/roles.h"
#include "formats/onnx/training.h"
#include "regraft/message.h"

namespace regraft::onnx {
namespace {

using Opsets = std::map<std::string_view, int64_t>;
using FunctionKey = std::tuple<std::string_view, std::string_view, std::string_view>;

std::string_view canonical_domain(std::string_view domain) { return domain == "ai.onnx" ? "" : domain; }

Opsets with_imports(Opsets opsets, const google::protobuf::RepeatedPtrField<proto::OperatorSetIdProto>& imports) {
  for (const auto& entry : imports) opsets[canonical_domain(entry.domain())] = entry.version();
  return opsets;
}

Container container_of(const proto::TypeProto& type) {
  if (!type.has_optional_type()) return type.has_sequence_type() ? Container::sequence : Container::tensor;
  return type.optional_type().elem_type().has_sequence_type() ? Container::optional_sequence
                                                              : Container::optional_tensor;
}

void store(ir::Operation& leaf, Array value) {
  leaf.role = ir::Role::constant;
  leaf.cell = std::make_shared<Cell>(std::move(value));
}

/// Runs `decode`. What is valid but unsupported only becomes the node's obstacle, as the node may never be needed.
template <class Decode>
void decode_for(Record& record, Decode decode) {
  try {
    decode();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::unsupported) throw;
    record.obstacle = error.what();
  }
}

/// A named value.
struct Binding {
  Tensor tensor;
  Container container = Container::tensor;
};

/// A subgraph or a function's body, once it is read.
struct Body {
  std::shared_ptr<ir::Graph> graph = std::make_shared<ir::Graph>();
  std::vector<Container> results = {};
  /// How many nodes it has once every call is inlined.
  int64_t size = 0;
};

/// An optional is laid out unlike what it holds, so a Loop cannot take one for the other.
bool keeps_optionals(const proto::GraphProto& body, const std::vector<Binding>& inputs,
                     const std::vector<Container>& results) {
  for (int i = 2; i < body.input_size() && i < std::ssize(inputs) && i <= std::ssize(results); ++i) {
    const bool declared = body.input(i).type().has_optional_type();
    if (is_optional(inputs[i].container) != declared || is_optional(results[i - 1]) != declared) return false;
  }
  return true;
}

/// What all the graphs of one model share.
struct Model {
  const ModelFile& file;
  std::shared_ptr<const OnnxDialect> dialect;
  Opsets opsets;
  std::map<FunctionKey, const proto::FunctionProto*> functions = {};

  /// Calls that agree in their attributes and in the containers of their inputs share a body.
  std::map<std::tuple<const proto::FunctionProto*, AttributeProtos, std::vector<Container>>, Body> instances = {};
  std::vector<const proto::FunctionProto*> call_stack = {};
  int64_t size = 0;

  /// A few functions that each call the next twice would otherwise never finish inlining.
  void grow(int64_t nodes) { check_node_count(size += nodes); }
};

/// Reads the main graph, a subgraph, or one instance of a function.
class GraphReader {
 public:
  GraphReader(Model& model, ir::Graph& graph, const Opsets& opsets, const AttributeProtos& arguments)
      : model_(model), graph_(graph), opsets_(opsets), arguments_(arguments) {}

  void read_main(const proto::GraphProto& source) {
    graph_.inputs = read_part(source);
    std::unordered_set<std::string_view> listed;
    for (const proto::ValueInfoProto& output : source.output()) {
      if (!listed.insert(output.name()).second) continue;
      graph_.outputs.emplace_back(output.name(), look_up_result(output.name()).tensor);
    }
  }

  /// Adds the main graph, or the training algorithm that continues it, and returns its inputs.
  ir::NamedTensors read_part(const proto::GraphProto& source) {
    ir::NamedTensors inputs;
    const Inputs stored = inputs_with_defaults(source);
    for (const proto::ValueInfoProto& input : source.input()) {
      if (stored.contains(input.name())) continue;
      const Record record{.results = {container_of(input.type())}, .input = &input};
      const Tensor tensor = add({.op = std::string(kInputOp), .role = ir::Role::input}, record).output();
      define_input(input, tensor);
      inputs.emplace_back(input.name(), tensor);
    }
    read_contents(source, stored);
    return inputs;
  }

 private:
  using Inputs = std::unordered_map<std::string_view, const proto::ValueInfoProto*>;

  /// The inputs that are also initializers, and so need not be fed.
  static Inputs inputs_with_defaults(const proto::GraphProto& source) {
    Inputs all;
    for (const proto::ValueInfoProto& input : source.input()) all.emplace(input.name(), &input);
    Inputs stored;
    for (const auto& tensor : source.initializer()) stored.insert(all.extract(tensor.name()));
    for (const auto& tensor : source.sparse_initializer()) stored.insert(all.extract(tensor.values().name()));
    return stored;
  }

  void read_contents(const proto::GraphProto& source, const Inputs& stored) {
    const auto input_named = [&](const std::string& name) { return stored.contains(name) ? stored.at(name) : nullptr; };
    for (const proto::TensorProto& tensor : source.initializer()) {
      add_initializer(tensor, tensor, {.input = input_named(tensor.name()), .initializer = &tensor});
    }
    for (const proto::SparseTensorProto& tensor : source.sparse_initializer()) {
      const proto::TensorProto& values = tensor.values();
      add_initializer(tensor, values, {.input = input_named(values.name()), .sparse_initializer = &tensor});
    }
    read_nodes(source.node());
    for (const auto* infos : {&source.value_info(), &source.output()}) {
      for (const proto::ValueInfoProto& info : *infos) {
        const auto found = values_.find(info.name());
        if (found == values_.end() || found->second.tensor->producer().role != ir::Role::computed) continue;
        if (info.has_type()) found->second.tensor->declared = decode_type(info.type());
      }
    }
  }

  template <class Message>
  void add_initializer(const Message& message, const proto::TensorProto& values, Record record) {
    ir::Operation leaf{.op = std::string(kInitializerOp)};
    try {
      decode_for(record, [&] { store(leaf, decode_tensor(message, model_.file)); });
    } catch (const Error& error) {
      throw error.within(text("initializer {}", quote(values.name())));
    }
    const Tensor tensor = add(std::move(leaf), std::move(record)).output();
    tensor->declared = Type::of(dtype_of_code(values.data_type()), {message.dims().begin(), message.dims().end()});
    define(values.name(), {tensor});
  }

  void read_nodes(const NodeProtos& nodes) {
    for (const proto::NodeProto* node : sorted_nodes(nodes, arguments_)) {
      try {
        read_node(*node);
      } catch (const Error& error) {
        throw error.within(describe(*node));
      }
    }
    name_nodes();
  }

  void read_node(const proto::NodeProto& source) {
    const std::string_view domain = canonical_domain(source.domain());
    const auto opset = opsets_.find(domain);
    Record record{.domain = std::string(domain), .opset = opset == opsets_.end() ? 0 : opset->second, .node = &source};
    ir::Operation operation{.op = source.op_type()};
    const AttributeProtos attributes = attributes_of(source, arguments_);
    for (const auto& entry : attributes) {
      decode_for(record, [&] {
        if (auto value = decode_attribute(*entry.second, model_.file)) operation.attrs.emplace(entry.first, *value);
      });
    }

    std::vector<Binding> inputs;
    for (const std::string& name : source.input()) inputs.push_back(name.empty() ? Binding{} : look_up(name));
    if (!inputs.empty()) record.operand = inputs[0].container;
    if (const auto type = attributes.find("type"); type != attributes.end() && type->second->has_tp()) {
      record.operand = container_of(type->second->tp());
    }

    std::vector<Container> results;
    const auto function = model_.functions.find({domain, source.op_type(), source.overload()});
    if (function != model_.functions.end()) {
      const Body& body = instantiate(*function->second, attributes, inputs);
      if (std::ssize(body.results) < source.output_size()) fail("its function has {} outputs", body.results.size());
      record.is_call = true;
      operation.regions.push_back({"function", body.graph});
      results = body.results;
    } else if (domain.empty() && operation.op == "Constant") {
      if (!inputs.empty() || source.output_size() != 1) fail("expected no inputs and one output");
      if (Array value = constant_of(operation.attrs)) store(operation, std::move(value));
      if (!operation.cell && record.obstacle.empty()) record.obstacle = "only a constant of numbers is supported";
    } else {
      results = read_subgraphs(attributes, operation, record, inputs);
      if (domain.empty()) results = result_containers(operation.op, record.operand, std::move(results));
    }
    add_node(std::move(operation), std::move(record), inputs, results);
  }

  void add_node(ir::Operation operation, Record record, const std::vector<Binding>& inputs,
                const std::vector<Container>& results) {
    // An op's outputs can say what it does, and trailing ones without a name are as good as absent.
    const auto& names = record.node->output();
    int count = names.size();
    while (count > 1 && names[count - 1].empty()) --count;

    record.results = results;
    if (!operation.cell) record.attrs = operation.attrs;
    ir::Node& node = add(std::move(operation), std::move(record), count);
    for (const Binding& input : inputs) node.add_input(input.tensor);
    for (int i = 0; i < count; ++i) {
      if (!names[i].empty()) define(names[i], {node.output(i), i < std::ssize(results) ? results[i] : Container{}});
    }
    if (node.cell) node.output()->declared = Type::of(node.cell->read());
  }

  /// What a standard op gives, from what its first input is and what its last subgraph gives. The rest are tensors.
  static std::vector<Container> result_containers(std::string_view op, Container operand, std::vector<Container> body) {
    const bool is_sequence = operand == Container::sequence || operand == Container::optional_sequence;
    if (op == "Identity") return {operand};
    if (op == "Optional") return {is_sequence ? Container::optional_sequence : Container::optional_tensor};
    if (op == "OptionalGetElement") return {is_sequence ? Container::sequence : Container::tensor};
    if (op == "Loop" && !body.empty()) body.erase(body.begin());
    const bool makes_sequences = op.starts_with("Sequence") && op != "SequenceAt" && op != "SequenceLength";
    if (makes_sequences || op == "SplitToSequence") body.assign(std::max<size_t>(body.size(), 1), Container::sequence);
    return body;
  }

  /// Makes a region of each subgraph and appends their captures to `inputs`. Returns what the last one gives.
  std::vector<Container> read_subgraphs(const AttributeProtos& attributes, ir::Operation& operation, Record& record,
                                        std::vector<Binding>& inputs) {
    const Names captures = captures_of(attributes, arguments_);
    for (const std::string_view name : captures) inputs.push_back(look_up(name));
    operation.captures = static_cast<int>(captures.size());

    std::vector<Container> results;
    for (const auto& [attribute, source] : subgraphs_of(attributes)) {
      Body body;
      GraphReader inner(model_, *body.graph, opsets_, arguments_);
      const Inputs stored = inputs_with_defaults(*source);
      for (const proto::ValueInfoProto& input : source->input()) {
        if (!stored.contains(input.name())) inner.define_input(input, body.graph->add_parameter());
      }
      // A sibling may capture a name that this graph defines for itself.
      const Names own_captures = captures.empty() ? captures : captures_of(*source, arguments_);
      const std::unordered_set<std::string_view> used(own_captures.begin(), own_captures.end());
      for (const std::string_view name : captures) {
        const Tensor parameter = body.graph->add_parameter();
        if (used.contains(name)) inner.define(name, {parameter, look_up(name).container});
      }
      inner.read_contents(*source, stored);
      for (const proto::ValueInfoProto& output : source->output()) inner.add_result(body, output.name());
      if (operation.op == "Loop" && !keeps_optionals(*source, inputs, body.results)) {
        record.obstacle = "a loop variable must be declared optional on all sides, or on none";
      }
      operation.regions.push_back({std::string(attribute), body.graph});
      results = std::move(body.results);
    }
    return results;
  }

  const Body& instantiate(const proto::FunctionProto& function, AttributeProtos arguments,
                          const std::vector<Binding>& inputs) {
    if (std::ssize(inputs) > function.input_size()) fail("its function has {} inputs", function.input_size());
    if (std::ranges::count(model_.call_stack, &function) > 0) fail("the function calls itself, which ONNX forbids");
    check_nesting(model_.call_stack.size() + 1, "function calls");
    for (const auto& fallback : function.attribute_proto()) arguments.emplace(fallback.name(), &fallback);
    std::vector<Container> containers(function.input_size());
    std::ranges::transform(inputs, containers.begin(), &Binding::container);

    const auto [entry, is_new] = model_.instances.try_emplace({&function, arguments, containers});
    Body& body = entry->second;
    if (!is_new) {
      model_.grow(body.size);
      return body;
    }
    const int64_t size_before = model_.size;
    const Opsets opsets = with_imports(model_.opsets, function.opset_import());
    GraphReader inner(model_, *body.graph, opsets, arguments);
    for (int i = 0; i < function.input_size(); ++i) {
      inner.define(function.input(i), {body.graph->add_parameter(), containers[i]});
    }
    model_.call_stack.push_back(&function);
    inner.read_nodes(function.node());
    model_.call_stack.pop_back();
    for (const std::string& name : function.output()) inner.add_result(body, name);
    body.size = model_.size - size_before;
    return body;
  }

  ir::Node& add(ir::Operation operation, Record record, size_t output_count = 1) {
    model_.grow(1);
    operation.dialect = model_.dialect;
    operation.extra = std::make_shared<const Record>(std::move(record));
    return graph_.add(std::move(operation), {}, output_count);
  }

  void add_result(Body& body, const std::string& name) const {
    const Binding& result = look_up_result(name);
    graph_.exit().add_input(result.tensor);
    body.results.push_back(result.container);
  }

  void define(std::string_view name, Binding binding) {
    if (name.empty()) fail("an input or an initializer has no name");
    if (!values_.emplace(name, binding).second) fail("{} is defined twice", quote(name));
    graph_.set_name(binding.tensor, std::string(name));
  }

  void define_input(const proto::ValueInfoProto& input, Tensor tensor) {
    tensor->declared = decode_type(input.type());
    define(input.name(), {tensor, container_of(input.type())});
  }

  const Binding& look_up(std::string_view name) const {
    const auto found = values_.find(name);
    if (found == values_.end()) fail("it reads {}, which is not an input, an initializer or an output", quote(name));
    return found->second;
  }

  const Binding& look_up_result(const std::string& name) const {
    if (!values_.contains(name)) fail("nothing computes the output {}", quote(name));
    return values_.at(name);
  }

  /// ONNX lets names of nodes be missing or repeat. The file's own are given out first, so that they are kept.
  void name_nodes() {
    const ir::Nodes nodes = graph_.nodes();
    const auto name_in_file = [](const ir::Node& node) {
      const Record* record = record_of(node);
      return record && record->node ? record->node->name() : "";
    };
    for (ir::Node* node : nodes) {
      const std::string name = name_in_file(*node);
      if (!name.empty() && !graph_.find_node(name)) graph_.set_name(*node, name);
    }
    for (ir::Node* node : nodes) {
      if (node->name().empty()) {
        std::string name = name_in_file(*node);
        if (name.empty() && node->output_count() > 0) name = node->output()->name();
        graph_.set_name(*node, name.empty() || graph_.find_node(name) ? graph_.unique_name(name + node->op) : name);
      }
      for (const Tensor output : node->outputs()) {
        if (!output->name().empty()) continue;
        graph_.set_name(output, graph_.unique_name(text("{}:{}", node->name(), output->index())));
      }
    }
  }

  Model& model_;
  ir::Graph& graph_;
  const Opsets& opsets_;
  const AttributeProtos& arguments_;
  std::unordered_map<std::string_view, Binding> values_;
};

/// The cells hold the main graph's values from now on, and may be given new ones.
void drop_stored_data(const ir::Graph& graph) {
  const auto drop = [](const proto::TensorProto& tensor) { drop_data(const_cast<proto::TensorProto&>(tensor)); };
  for (const ir::Node* node : graph.nodes()) {
    const Record* record = record_of(*node);
    if (!record || (!node->cell && node->inputs().empty())) continue;
    if (record->initializer) {
      if (!record->was_merged) drop(*record->initializer);
    } else if (node->cell && record->node && record->node->attribute(0).has_t()) {
      drop(record->node->attribute(0).t());
    }
  }
}

}  // namespace

bool sniff(const ModelSource& source) { return looks_like_model(source); }

void read(const ModelSource& source, const LoadOptions& /*options*/, const Graph& result) {
  ir::Graph& graph = *result.operator->();
  const ModelFile file(source);
  const proto::ModelProto& message = *file.model();
  // Opsets came with version 3 of the format.
  const Opsets implied = message.ir_version() < 3 ? Opsets{{"", 1}} : Opsets{};
  Model model{file, std::make_shared<const OnnxDialect>(source.path, file.model()),
              with_imports(implied, message.opset_import())};
  if (model.opsets.empty()) fail(Error::Kind::file, "this ONNX file imports no opset; it may be truncated");
  for (const proto::FunctionProto& function : message.functions()) {
    const FunctionKey key{canonical_domain(function.domain()), function.name(), function.overload()};
    if (!model.functions.emplace(key, &function).second)
      fail("the function {} is defined twice", quote(function.name()));
  }
  const AttributeProtos no_arguments;
  GraphReader reader(model, graph, model.opsets, no_arguments);
  reader.read_main(message.graph());
  // A file that has its own step says which tensors that changes.
  if (message.training_info().empty()) restore_parameters(graph);
  assign_roles(graph);
  read_training_info(message, graph, [&](const proto::GraphProto& algorithm) { reader.read_part(algorithm); });
  drop_stored_data(graph);
  lift_coefficients(graph);
  resolve_gradients(graph);
}

}  // namespace regraft::onnx
