#include "formats/tf/import.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <unordered_set>

#include "base/limits.h"
#include "formats/selection.h"
#include "formats/tf/declared.h"
#include "formats/tf/gradients.h"
#include "formats/tf/lower/table.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/values.h"
#include "ir/order.h"

namespace regraft::tf {
namespace {

using NodeDefs = google::protobuf::RepeatedPtrField<proto::NodeDef>;

/// How many outputs a node is believed to have on the word of those that read it.
constexpr size_t kMostOutputs = 1 << 16;
/// Until this version of the format, an empty shape also meant an unknown one.
constexpr int kLastProducerWithoutScalarShapes = 21;

/// Splits `prefix:index`. Without a number at the end, the index is 0.
std::pair<std::string, size_t> split_index(std::string_view name) {
  const size_t colon = name.rfind(':');
  size_t index = 0;
  if (colon != std::string_view::npos) {
    const auto [end, error] = std::from_chars(name.data() + colon + 1, name.data() + name.size(), index);
    if (error == std::errc() && end == name.data() + name.size()) return {std::string(name.substr(0, colon)), index};
  }
  return {std::string(name), 0};
}

Tensor add_named_output(ir::Node& node) {
  const Tensor output = node.add_output();
  node.graph().set_name(output, text("{}:{}", node.name(), output->index()));
  return output;
}

ir::Node& resolve_node(const ir::Graph& graph, const std::string& name) {
  ir::Node* node = graph.find_node(name);
  if (!node) fail("there is no node named {}", quote(name));
  return *node;
}

Tensor resolve_output(ir::Node& node, size_t index) {
  const bool count_is_known = node.def || find_lowering(node.op) || is_call(node);
  while (!count_is_known && index >= node.output_count() && index < kMostOutputs) add_named_output(node);
  if (index >= node.output_count()) fail("{} ({}) has no output {}", quote(node.name()), quote(node.op), index);
  return node.output(index);
}

void check_acyclic(const ir::Graph& graph) {
  std::vector<bool> ordered(graph.id_limit());
  for (const ir::Node* node : forward_order(graph)) ordered[node->id()] = true;
  for (const ir::Node* node : graph.nodes()) {
    if (!ordered[node->id()]) fail("node {} depends on a cycle that is not a loop", quote(node->name()));
  }
}

class Importer {
 public:
  Importer(std::shared_ptr<proto::MetaGraphDef> file, std::shared_ptr<const Dialect> dialect)
      : file_(std::move(file)), dialect_(std::move(dialect)) {
    for (const proto::OpDef& op : file_->meta_info_def().stripped_op_list().op()) op_defs_[op.name()] = &op;
    if (!file_->graph_def().has_library()) return;
    for (proto::FunctionDef& function : *file_->mutable_graph_def()->mutable_library()->mutable_function()) {
      functions_[function.signature().name()].definition = &function;
    }
  }

  void import_main(ir::Graph& graph, int first) {
    import_nodes(*file_->mutable_graph_def()->mutable_node(), graph, false, first);
  }

  /// Null for a function that is missing or calls itself, which is only a fault if the call is run.
  std::shared_ptr<ir::Graph> import_function(const std::string& name) {
    const auto entry = functions_.find(name);
    if (entry == functions_.end()) return nullptr;
    Function& function = entry->second;
    if (std::exchange(function.visited, true)) return function.region;
    check_nesting(++depth_, "function calls");
    try {
      function.region = to_region(*function.definition);
      attach_custom_gradients(*file_, dialect_, name, *function.region,
                              [this](const std::string& gradient) { return import_function(gradient); });
    } catch (const Error& error) {
      // Only the innermost function is named, as the whole chain of calls would not fit a line.
      if (std::exchange(function_named_, true)) throw;
      throw error.within(text("function {}", quote(name)));
    }
    --depth_;
    return function.region;
  }

 private:
  struct Function {
    proto::FunctionDef* definition = nullptr;
    /// Null until the function is used, and while it is being read.
    std::shared_ptr<ir::Graph> region;
    bool visited = false;
  };

  void import_nodes(NodeDefs& definitions, ir::Graph& graph, bool in_function, int first = 0) {
    const auto for_each_node = [&](const auto& step) {
      for (int i = first; i < definitions.size(); ++i) {
        proto::NodeDef& definition = definitions[i];
        try {
          step(definition);
        } catch (const Error& error) {
          throw error.within(text("node {}", quote(definition.name())));
        }
      }
    };
    for_each_node([&](proto::NodeDef& definition) { add_node(definition, graph, in_function); });
    for_each_node([&](const proto::NodeDef& definition) {
      ir::Node& node = *graph.find_node(definition.name());
      for (const std::string& input : definition.input()) {
        if (!in_function) add_if_unbound(input, graph);
        if (input.starts_with('^')) {
          node.add_control_input(resolve_node(graph, input.substr(1)));
        } else {
          node.add_input(in_function ? resolve_in_function(graph, input) : resolve_tensor(graph, input));
        }
      }
      if (node.role != ir::Role::computed && !node.inputs().empty()) fail("a {} takes no inputs", node.op);
    });
    check_acyclic(graph);
  }

  void add_node(proto::NodeDef& definition, ir::Graph& graph, bool in_function) {
    if (definition.name().empty()) fail("a node has no name");
    ir::Operation operation{.op = definition.op(), .dialect = dialect_};
    operation.extra = std::shared_ptr<const void>(file_, &definition);
    for (const auto& [name, value] : definition.attr()) operation.attrs.emplace(name, to_attribute(value));
    operation.regions = regions_of(definition);

    ir::Node& node = graph.add(std::move(operation), {}, 0);
    graph.set_name(node, definition.name());
    for (const Type& type : declared_outputs(node, find_op_def(node.op))) add_named_output(node)->declared = type;
    if (is_op(node, "Const")) store_constant(definition, node, in_function);
    if (is_op(node, {"Placeholder", "PlaceholderV2"})) node.role = ir::Role::input;

    const bool is_old = file_->graph_def().versions().producer() <= kLastProducerWithoutScalarShapes;
    if ((is_old && is_op(node, "Placeholder")) || is_op(node, "Variable")) {
      PartialShape& shape = node.output()->declared.shape;
      if (shape && shape->empty()) shape.reset();
    }
  }

  static void store_constant(proto::NodeDef& definition, ir::Node& node, bool in_function) {
    const auto value = definition.mutable_attr()->find("value");
    if (value == definition.attr().end() || !value->second.has_tensor()) fail("a Const needs a tensor as its value");
    proto::TensorProto& tensor = *value->second.mutable_tensor();
    node.output()->declared = Type::of(to_dtype(tensor.dtype()), to_shape(tensor.tensor_shape()));
    const auto* array = find_attribute<Array>(node, "value");
    if (!array || is_large_fill(tensor)) return;
    node.role = ir::Role::constant;
    node.cell = std::make_shared<Cell>(*array);
    // A function is written back whole, but the main graph node by node, with what the cells hold by then.
    if (!in_function) std::string().swap(*tensor.mutable_tensor_content());
  }

  void add_if_unbound(std::string_view input, ir::Graph& graph) const {
    if (input.starts_with('^')) input.remove_prefix(1);
    if (!input.starts_with(kUnboundInputPrefix)) return;
    const auto [name, index] = split_index(input);
    if (graph.find_node(name)) return;
    ir::Node& node = graph.add({.op = "Placeholder", .dialect = dialect_, .role = ir::Role::input}, {}, 0);
    graph.set_name(node, name);
    graph.add_alias(name.substr(kUnboundInputPrefix.size()), add_named_output(node));
    if (index != 0) unsupported("the unbound input {} is not the first output of its node", quote(input));
  }

  const proto::OpDef* find_op_def(const std::string& op) const {
    if (const auto entry = functions_.find(op); entry != functions_.end())
      return &entry->second.definition->signature();
    const auto entry = op_defs_.find(op);
    return entry == op_defs_.end() ? nullptr : entry->second;
  }

  /// In a function, an argument is a bare name, and any other tensor is `node:argument:index`.
  Tensor resolve_in_function(const ir::Graph& graph, const std::string& name) const {
    const auto [prefix, index] = split_index(name);
    const size_t colon = prefix.find(':');
    ir::Node& node = resolve_node(graph, prefix.substr(0, colon));
    if (colon == std::string::npos) return resolve_output(node, index);
    const std::string argument = prefix.substr(colon + 1);

    std::optional<size_t> position = index;
    if (const Lowering* row = find_lowering(node.op)) {
      position = row->output_position(node.attrs, argument, index);
    } else if (const proto::OpDef* definition = find_op_def(node.op)) {
      position = output_position(node, *definition, argument, index);
    } else {
      node.attrs[kOutputsByName] = true;
    }
    if (!position) fail("{} ({}) has no output {}", quote(node.name()), quote(node.op), quote(name));
    return resolve_output(node, *position);
  }

  /// The functions that a node uses, in the order of the attributes' names.
  std::vector<ir::Region> regions_of(const proto::NodeDef& definition) {
    std::vector<ir::Region> regions;
    const auto add = [&](const std::string& name, const std::string& function) {
      if (std::shared_ptr<ir::Graph> region = import_function(function)) regions.push_back({name, std::move(region)});
    };
    if (!find_lowering(definition.op())) add(definition.op(), definition.op());
    for (const std::string& name : sorted_keys(definition.attr())) {
      const proto::AttrValue& value = definition.attr().at(name);
      if (name.starts_with('_')) continue;
      if (value.has_func()) add(name, value.func().name());
      for (const proto::NameAttrList& function : value.list().func()) add(name, function.name());
    }
    return regions;
  }

  std::shared_ptr<ir::Graph> to_region(proto::FunctionDef& function) {
    auto region = std::make_shared<ir::Graph>();
    for (const proto::OpDef::ArgDef& argument : function.signature().input_arg()) {
      const Tensor parameter = region->insert_parameter(region->parameters().size());
      region->set_name(parameter->producer(), argument.name());
      region->set_name(parameter, argument.name());
      parameter->declared.dtype = to_dtype(argument.type());
    }
    import_nodes(*function.mutable_node_def(), *region, true);
    for (const proto::OpDef::ArgDef& result : function.signature().output_arg()) {
      const auto value = function.ret().find(result.name());
      if (value == function.ret().end()) fail("nothing is returned as {}", quote(result.name()));
      region->exit().add_input(resolve_in_function(*region, value->second));
    }
    for (const std::string& key : sorted_keys(function.control_ret())) {
      region->exit().add_control_input(resolve_node(*region, function.control_ret().at(key)));
    }
    return region;
  }

  std::shared_ptr<proto::MetaGraphDef> file_;
  std::shared_ptr<const Dialect> dialect_;
  std::unordered_map<std::string, const proto::OpDef*> op_defs_;
  std::unordered_map<std::string, Function> functions_;
  size_t depth_ = 0;
  bool function_named_ = false;
};

}  // namespace

void import_graph(const std::shared_ptr<proto::MetaGraphDef>& meta_graph, std::shared_ptr<const Dialect> dialect,
                  ir::Graph& graph, int first) {
  Importer(meta_graph, std::move(dialect)).import_main(graph, first);
  infer_dequeued_shapes(graph);
  infer_unbound_dtypes(graph);
}

FunctionImporter function_importer(const std::shared_ptr<proto::MetaGraphDef>& meta_graph,
                                   std::shared_ptr<const Dialect> dialect) {
  return std::bind_front(&Importer::import_function, std::make_shared<Importer>(meta_graph, std::move(dialect)));
}

Tensor resolve_tensor(ir::Graph& graph, std::string_view name) {
  const auto [node, index] = split_index(name);
  return resolve_output(resolve_node(graph, node), index);
}

}  // namespace regraft::tf
