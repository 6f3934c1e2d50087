// Builds the graph of one signature.
//
// An op on quantised tensors becomes the op on floats, between DEQUANTIZE and QUANTIZE nodes. The levels keep the
// file's name. Stored tensors all lie in the main graph, as floats, and subgraphs capture them.
#include "formats/tflite/read.h"

#include <algorithm>
#include <map>

#include "base/limits.h"
#include "formats/tflite/dialect.h"
#include "formats/tflite/roles.h"
#include "formats/tflite/storage.h"
#include "ir/queries.h"
#include "regraft/message.h"

namespace regraft::tflite {
namespace {

Attributes attributes_of(const Quantization& levels) {
  return {{"scale", std::vector<double>(levels.scales.begin(), levels.scales.end())},
          {"zero_point", levels.zero_points},
          {"quantized_dimension", levels.axis}};
}

Type declared_type(const TensorInfo& tensor) {
  Dims dims;
  for (const int64_t size : tensor.shape) dims.push_back(size < 0 ? Dim::unknown() : Dim(size));
  return {tensor.dtype, dims};
}

std::string variable_name(const Operator& handle) { return std::get<std::string>(handle.options.at("shared_name")); }

/// What all the subgraphs share.
class ModelReader {
 public:
  ModelReader(std::shared_ptr<TfliteDialect> dialect, ir::Graph& main) : dialect_(std::move(dialect)), main_(main) {}

  const Model& model() const { return dialect_->model(); }

  const Subgraph& subgraph_at(const Operator& op, const std::string& option) const {
    const int64_t index = std::get<int64_t>(op.options.at(option));
    if (index < 0 || index >= std::ssize(model().subgraphs))
      fail(Error::Kind::file, "it refers to subgraph {}, but the file has {}", index, model().subgraphs.size());
    return model().subgraphs[index];
  }

  /// A few subgraphs that each call the next twice would otherwise never be read to the end.
  void grow(int64_t nodes) { check_node_count(size_ += nodes); }

  /// Its outputs have the names and the declared types of `results`.
  ir::Node& add(ir::Graph& graph, ir::Operation operation, Record record, const Tensors& inputs,
                const std::vector<std::pair<std::string, Type>>& results) {
    grow(std::max<int64_t>(std::ssize(results), 1));
    for (const auto& [name, type] : results) record.dtypes.push_back(type.dtype);
    for (const Tensor input : inputs) record.inputs.push_back(origin_of(input));
    record.attrs = operation.attrs;
    operation.dialect = dialect_;
    operation.extra = dialect_->records.emplace_back(std::make_shared<Record>(std::move(record)));
    ir::Node& node = graph.add(std::move(operation), inputs, results.size());
    const std::string base = results.empty() || results[0].first.empty() ? node.op : results[0].first;
    const std::string own = graph.unique_name(base.empty() ? "CUSTOM" : base);
    graph.set_name(node, own);
    for (size_t i = 0; i < results.size(); ++i) {
      const std::string& name = results[i].first;
      graph.set_name(node.output(i), i == 0 ? own : graph.unique_name(name.empty() ? text("{}:{}", own, i) : name));
      node.output(i)->declared = results[i].second;
    }
    return node;
  }

  /// Tensors that differ only in their names are one.
  Tensor stored(const TensorInfo& tensor) {
    const auto [first, end] = stored_.equal_range(tensor.buffer);
    for (auto entry = first; entry != end && tensor.buffer != 0; ++entry) {
      if (hold_the_same(*record_of(entry->second->producer())->tensor, tensor)) return entry->second;
    }
    return stored_.emplace(tensor.buffer, add_stored(tensor, tensor.name, kConstantOp))->second;
  }

  Tensor add_stored(const TensorInfo& tensor, const std::string& name, std::string_view op) {
    Record record{.obstacle = tensor.obstacle, .tensor = &tensor};
    if (tensor.dtype == DType::string || tensor.dtype == DType::unknown)
      record.obstacle = "only stored numbers are supported";
    ir::Operation leaf{.op = std::string(op)};
    Type type = declared_type(tensor);
    if (record.obstacle.empty()) {
      leaf.role = op == kVariableOp ? ir::Role::state : ir::Role::constant;
      leaf.cell = std::make_shared<Cell>(value_of(tensor));
      type = Type::of(leaf.cell->read());
    }
    return add(main_, std::move(leaf), std::move(record), {}, {{name, type}}).output();
  }

  /// A resource variable.
  struct Variable {
    const TensorInfo* initial = nullptr;
    /// Null until it is used.
    Tensor leaf = {};
    Tensor current = {};
  };

  Variable& variable(const std::string& name) { return variables_[name]; }
  const std::map<std::string, Variable>& variables() const { return variables_; }

  /// The converter's initialiser assigns a constant to each variable.
  void initialize(const Subgraph& initializer) {
    std::map<int64_t, std::string> handles;
    for (const Operator& op : initializer.operators) {
      if (op.is_custom) continue;
      if (op.op == "VAR_HANDLE" && op.outputs.size() == 1) handles[op.outputs[0]] = variable_name(op);
      if (op.op != "ASSIGN_VARIABLE" || op.inputs.size() != 2 || !handles.contains(op.inputs[0]) || op.inputs[1] < 0)
        continue;
      const TensorInfo& value = initializer.tensors[op.inputs[1]];
      variables_[handles[op.inputs[0]]].initial = model().buffers[value.buffer].empty() ? nullptr : &value;
    }
  }

  /// The subgraphs that are being read.
  std::vector<const Subgraph*> call_stack;

 private:
  Array value_of(const TensorInfo& tensor) const {
    try {
      if (!tensor.is_variable) return decode_value(tensor, model().buffers[tensor.buffer]);
      // A state with an open batch size is that of one example.
      Shape shape = tensor.shape;
      std::ranges::replace(shape, -1, 1);
      return Array::zeros(value_dtype(tensor), shape);
    } catch (const Error& error) {
      throw error.within(text("tensor {}", quote(tensor.name)));
    }
  }

  std::shared_ptr<TfliteDialect> dialect_;
  ir::Graph& main_;
  std::multimap<size_t, Tensor> stored_;
  std::map<std::string, Variable> variables_;
  int64_t size_ = 0;
};

/// Reads the main subgraph, or one call of another.
class SubgraphReader {
 public:
  /// The subgraphs of one operator, and what they use from the graph around it.
  struct Call {
    SubgraphReader& caller;
    std::vector<ir::Region> regions = {};
    Tensors captured = {};
  };

  SubgraphReader(ModelReader& model, const Subgraph& source, ir::Graph& graph, Call* call = nullptr)
      : model_(model), source_(source), graph_(graph), call_(call), slots_(source.tensors.size()) {}

  void read_main(const Signature* signature) {
    // The subgraph has the order, and the signature the names.
    const auto named = [&](const Shape& indices, const NamedIndices* keys) {
      NamedIndices entries;
      for (const int64_t index : indices) {
        if (std::ranges::count(entries, index, &NamedIndices::value_type::second) > 0) continue;
        const size_t count = entries.size();
        if (keys)
          std::ranges::copy_if(*keys, std::back_inserter(entries),
                               [&](const auto& key) { return key.second == index; });
        if (entries.size() == count) entries.emplace_back("", index);
      }
      return entries;
    };
    const auto declare = [&](NamedTensors& interface, const std::string& key, int64_t index, Tensor tensor) {
      const std::string name = key.empty() ? slots_[index].value.name() : key;
      if (std::ranges::count(interface, name, &NamedTensors::value_type::first) > 0)
        fail(Error::Kind::file, "the signature has the name {} twice", quote(name));
      interface.emplace_back(name, tensor);
      if (slots_[index].is_quantized && !key.empty())
        graph_.add_alias(key + std::string(kDequantizedSuffix), real(index));
    };
    model_.grow(std::ssize(source_.outputs));
    for (const auto& [key, index] : named(source_.inputs, signature ? &signature->inputs : nullptr)) {
      const TensorInfo& tensor = source_.tensors[index];
      const ir::Node& input =
          model_.add(graph_, {.op = std::string(kInputOp), .role = ir::Role::input}, {.tensor = &tensor}, {},
                     {{tensor.name.empty() ? key : tensor.name, declared_type(tensor)}});
      define(index, input.output(), static_cast<bool>(tensor.quantization));
      declare(graph_.inputs, key, index, input.output());
    }
    read_operators();
    const ir::Nodes assignments = assign_variables();
    for (const auto& [key, index] : named(source_.outputs, signature ? &signature->outputs : nullptr)) {
      // This also gives a quantised output the floats that a loss needs.
      const Tensor floats = real(index);
      if (source_.tensors[index].quantization && !slots_[index].is_quantized) quantize(index, floats);
      Tensor output = slots_[index].value;
      if (!assignments.empty()) {
        ir::Node& after = model_.add(graph_, {.op = std::string(kOutputOp)}, {}, {output},
                                     {{output.name() + "/output", output->declared}});
        for (ir::Node* assignment : assignments) after.add_control_input(*assignment);
        output = after.output();
      }
      declare(graph_.outputs, key, index, output);
    }
  }

 private:
  struct Slot {
    Tensor value = {};
    /// Whether `value` is levels. `real` is then their floats, once something has read them.
    bool is_quantized = false;
    Tensor real = {};
    /// For a handle.
    std::optional<std::string> variable = {};
  };

  void define(int64_t index, Tensor value, bool is_quantized = false) { slots_[index] = {value, is_quantized}; }

  /// A tensor of the main graph, as this one sees it.
  Tensor from_main(Tensor outer) {
    if (!call_) return outer;
    outer = call_->caller.from_main(outer);
    Tensors& captured = call_->captured;
    const size_t position = std::ranges::find(captured, outer) - captured.begin();
    if (position == captured.size()) {
      captured.push_back(outer);
      for (const ir::Region& region : call_->regions) region.graph->add_parameter();
    }
    return graph_.parameters()[source_.inputs.size() + position];
  }

  Tensor contents_of(const std::string& name) {
    ModelReader::Variable& variable = model_.variable(name);
    if (!variable.current) {
      if (!variable.initial)
        unsupported("the variable {} is read, but the file gives it no constant to start from", quote(name));
      variable.current = variable.leaf = model_.add_stored(*variable.initial, name, kVariableOp);
    }
    return from_main(variable.current);
  }

  /// The numbers that a tensor stands for.
  Tensor real(int64_t index) {
    if (index == kNoTensor) return {};
    const TensorInfo& tensor = source_.tensors[index];
    Slot& slot = slots_[index];
    if (slot.variable) return contents_of(*slot.variable);
    if (!slot.value) {
      const bool is_stored = !model_.model().buffers[tensor.buffer].empty() || std::ranges::count(tensor.shape, 0) > 0;
      if (!is_stored && !tensor.is_variable && tensor.obstacle.empty())
        fail(Error::Kind::file, "the tensor {} is read before anything computes it", quote(tensor.name));
      slot.value =
          from_main(tensor.is_variable ? model_.add_stored(tensor, tensor.name, kVariableOp) : model_.stored(tensor));
    }
    const bool is_sparse = tensor.sparsity && !tensor.is_variable && !model_.model().buffers[tensor.buffer].empty();
    if (!slot.real && (slot.is_quantized || is_sparse)) {
      Type type = declared_type(tensor);
      type.dtype = value_dtype(tensor);
      const ir::Operation operation =
          slot.is_quantized ? ir::Operation{.op = "DEQUANTIZE", .attrs = attributes_of(tensor.quantization)}
                            : ir::Operation{.op = "DENSIFY", .attrs = {{"mask", sparsity_mask(tensor)}}};
      const std::string name = tensor.name + std::string(slot.is_quantized ? kDequantizedSuffix : "/dense");
      slot.real = model_.add(graph_, operation, {.obstacle = tensor.obstacle}, {slot.value}, {{name, type}}).output();
    }
    return slot.real ? slot.real : slot.value;
  }

  void quantize(int64_t index, Tensor floats) {
    const TensorInfo& tensor = source_.tensors[index];
    define(index,
           model_
               .add(graph_, {.op = "QUANTIZE", .attrs = attributes_of(tensor.quantization)}, {.tensor = &tensor},
                    {floats}, {{tensor.name, declared_type(tensor)}})
               .output(),
           true);
  }

  void read_operators() {
    if (std::ranges::count(model_.call_stack, &source_) > 0) fail(Error::Kind::file, "a subgraph calls itself");
    check_nesting(model_.call_stack.size(), "subgraphs");
    model_.call_stack.push_back(&source_);
    for (const Operator& op : source_.operators) {
      try {
        if (op.is_custom || !read_variable_op(op)) read_operator(op);
      } catch (const Error& error) {
        const std::string name = op.outputs.empty() ? "" : source_.tensors[op.outputs[0]].name;
        throw error.within(text("node {} ({})", quote(name), escaped(op.op)));
      }
    }
    model_.call_stack.pop_back();
  }

  /// Only the order of the operators says what a read sees. So each takes the value that was last assigned.
  bool read_variable_op(const Operator& op) {
    if (op.op == "CALL_ONCE") {
      model_.initialize(model_.subgraph_at(op, "init_subgraph_index"));
    } else if (op.op == "VAR_HANDLE" && op.outputs.size() == 1) {
      slots_[op.outputs[0]] = {.variable = variable_name(op)};
    } else if (op.op == "ASSIGN_VARIABLE") {
      if (op.inputs.size() != 2 || op.inputs[0] < 0 || op.inputs[1] < 0 || !slots_[op.inputs[0]].variable)
        fail(Error::Kind::file, "expected a variable and a value");
      if (call_) unsupported("a variable cannot be assigned inside a loop or a branch");
      const std::string name = *slots_[op.inputs[0]].variable;
      if (model_.variable(name).initial) contents_of(name);
      model_.variable(name).current = real(op.inputs[1]);
    } else {
      return false;
    }
    return true;
  }

  ir::Nodes assign_variables() {
    ir::Nodes assignments;
    for (const auto& [name, variable] : model_.variables()) {
      if (variable.leaf && variable.current != variable.leaf)
        assignments.push_back(
            &model_.add(graph_, {.op = "ASSIGN_VARIABLE"}, {}, {variable.leaf, variable.current}, {}));
    }
    return assignments;
  }

  void read_operator(const Operator& op) {
    const auto is = [&](std::string_view name) { return !op.is_custom && op.op == name; };
    const bool is_unary = op.inputs.size() == 1 && op.outputs.size() == 1 && op.inputs[0] != kNoTensor;
    if (is("QUANTIZE") && is_unary && source_.tensors[op.outputs[0]].quantization)
      return quantize(op.outputs[0], real(op.inputs[0]));

    ir::Operation operation{.op = op.op, .attrs = op.options};
    Record record{.is_custom = op.is_custom, .tensor = op.outputs.empty() ? nullptr : &source_.tensors[op.outputs[0]]};
    Tensors inputs;
    // These two read the levels themselves.
    if ((is("DEQUANTIZE") || is("CAST")) && is_unary && slots_[op.inputs[0]].is_quantized) {
      inputs = {slots_[op.inputs[0]].value};
      if (is("DEQUANTIZE")) operation.attrs = attributes_of(source_.tensors[op.inputs[0]].quantization);
    } else {
      for (const int64_t index : op.inputs) inputs.push_back(real(index));
    }

    // What is only made dense is still a stored tensor.
    const auto is_rounded = [&](int64_t index) { return source_.tensors[index].quantization && !is("DENSIFY"); };
    std::vector<std::pair<std::string, Type>> results;
    for (const int64_t index : op.outputs) {
      const TensorInfo& tensor = source_.tensors[index];
      Type type = declared_type(tensor);
      if (tensor.quantization) type.dtype = DType::float32;
      // A file does not tell a scalar from a tensor of unknown rank.
      if (tensor.shape.empty()) type.shape.reset();
      results.emplace_back(tensor.name + std::string(is_rounded(index) ? kUnquantizedSuffix : ""), type);
      if (!tensor.obstacle.empty()) record.obstacle = tensor.obstacle;
    }
    // The op changes these in place. The node gives their new values after its own results.
    Shape states;
    for (const size_t slot : op.is_custom ? std::vector<size_t>() : state_inputs(op.op)) {
      if (slot >= op.inputs.size() || op.inputs[slot] == kNoTensor) break;
      // The converter gives a state to every fused sequence, though most layers are meant to start from zeros.
      operation.attrs[kStateful] = !op.options.contains("time_major");
      const TensorInfo& state = source_.tensors[states.emplace_back(op.inputs[slot])];
      results.emplace_back(state.name + "/next", Type{value_dtype(state)});
      if (!state.quantization) continue;
      const std::string prefix = state_prefix(slot);
      operation.attrs[prefix + "dtype"] = state.dtype;
      for (const auto& [name, value] : attributes_of(state.quantization)) operation.attrs[prefix + name] = value;
    }
    if (!op.is_custom) read_subgraphs(op, operation, inputs);

    const ir::Node& node = model_.add(graph_, std::move(operation), std::move(record), inputs, results);
    for (size_t i = 0; i < states.size(); ++i) define(states[i], node.output(op.outputs.size() + i));
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      const int64_t index = op.outputs[i];
      is_rounded(index) ? quantize(index, node.output(i)) : define(index, node.output(i));
      if (is("WHILE") && i < op.inputs.size() && op.inputs[i] != kNoTensor)
        slots_[index].variable = slots_[op.inputs[i]].variable;
    }
  }

  void read_subgraphs(const Operator& op, ir::Operation& operation, Tensors& inputs) {
    Call call{*this};
    std::vector<const Subgraph*> sources;
    const size_t first = op.op == "IF" ? 1 : 0;
    for (const char* name : {"cond", "body", "then", "else", "decomposition"}) {
      const std::string option = name + std::string("_subgraph_index");
      if (!op.options.contains(option)) continue;
      const Subgraph& source = *sources.emplace_back(&model_.subgraph_at(op, option));
      if (first + source.inputs.size() != inputs.size() || std::ranges::count(inputs, Tensor()) > 0)
        fail(Error::Kind::file, "its operands are not those of its subgraph {}", quote(source.name));
      ir::Graph& region = *call.regions.emplace_back(ir::Region{name, std::make_shared<ir::Graph>()}).graph;
      while (region.parameters().size() < source.inputs.size()) region.add_parameter();
      model_.grow(1 + std::ssize(source.inputs));
    }
    for (size_t k = 0; k < sources.size(); ++k) {
      const Subgraph& source = *sources[k];
      ir::Graph& region = *call.regions[k].graph;
      SubgraphReader inner(model_, source, region, &call);
      for (size_t i = 0; i < source.inputs.size(); ++i)
        inner.slots_[source.inputs[i]] = {.value = region.parameters()[i],
                                          .variable = slots_[op.inputs[first + i]].variable};
      inner.read_operators();
      for (const int64_t index : source.outputs) region.exit().add_input(inner.real(index));
    }
    operation.regions = std::move(call.regions);
    operation.captures = static_cast<int>(call.captured.size());
    inputs.insert(inputs.end(), call.captured.begin(), call.captured.end());
  }

  ModelReader& model_;
  const Subgraph& source_;
  ir::Graph& graph_;
  Call* call_;
  std::vector<Slot> slots_;
};

/// By default that of the first subgraph, which is the one that the runtime runs. Null if it has none.
const Signature* choose_signature(const Model& model, const std::optional<std::string>& key) {
  std::vector<std::string> keys;
  for (const Signature& signature : model.signatures) {
    if (key ? signature.key == *key : signature.subgraph == 0) return &signature;
    keys.push_back(signature.key);
  }
  if (key)
    fail(Error::Kind::not_found, "there is no signature {}; the file has {}", quote(*key),
         keys.empty() ? "none" : quote_all(keys));
  return nullptr;
}

}  // namespace

bool sniff(const ModelSource& source) { return source.is_file() && has_identifier(source.open().read(0, 8)); }

void read(const ModelSource& source, const LoadOptions& options, const Graph& result) {
  ir::Graph& graph = *result.operator->();
  const FileReader file = source.open();
  check_memory(file.size());
  const auto dialect = std::make_shared<TfliteDialect>(source.path, file.read());
  const Signature* signature = choose_signature(dialect->model(), options.signature);
  ModelReader model(dialect, graph);
  SubgraphReader(model, dialect->model().subgraphs[signature ? signature->subgraph : 0], graph).read_main(signature);
  assign_roles(graph);
  for (const auto& [name, input] : graph.inputs) dialect->inputs.emplace_back(name, origin_of(input));
  for (const auto& [name, output] : graph.outputs) dialect->outputs.emplace_back(name, origin_of(output));
}

}  // namespace regraft::tflite
