#include "formats/tflite/write.h"

#include <algorithm>
#include <unordered_map>

#include "formats/export.h"
#include "formats/raise.h"
#include "formats/selection.h"
#include "formats/tflite/codes.h"
#include "formats/tflite/integer_kernels.h"
#include "formats/tflite/raise/raise.h"
#include "formats/tflite/raise/raised.h"
#include "formats/tflite/update.h"
#include "ir/copy.h"
#include "ir/order.h"
#include "ir/queries.h"
#include "nn/qdq.h"
#include "nn/quantization.h"
#include "ops/control_flow.h"
#include "passes/lower.h"
#include "regraft/named.h"

namespace regraft::tflite {
namespace {

/// Writes a raised graph, or one of its regions, as a subgraph.
class SubgraphWriter {
 public:
  SubgraphWriter(ModelBuilder& file, const std::string& name) : file_(file), index_(std::ssize(file.model.subgraphs)) {
    file.model.subgraphs.push_back({.name = name});
  }

  void write(const ir::Graph& graph) {
    for (const int64_t result : write_nodes(graph, add_inputs(graph.parameters()))) add_output(result);
  }

 private:
  /// Not to be kept, as a region adds subgraphs.
  Subgraph& subgraph() const { return file_.model.subgraphs[index_]; }

  int64_t add_tensor(const Type& type, const std::string& name) {
    if (type.is_list()) return add_tensor(matrix_for(type), name);
    // Here a refusal can still name the node.
    code_of(type.dtype);
    Shape shape;
    for (int axis = 0; axis < type.rank(); ++axis) {
      shape.push_back(type.dim(axis).is_static() ? type.dim(axis).size() : -1);
      if (shape.back() > INT32_MAX) unsupported("{} is too long for TFLite", type);
    }
    return add_tensor({name, type.dtype, shape});
  }

  int64_t add_tensor(TensorInfo tensor) { return file_.add_tensor(subgraph(), std::move(tensor)); }

  int64_t add_constant(const Array& value, const std::string& name = "constant") {
    if (is_storage(value.dtype())) unsupported("weights of {} cannot be written for TFLite", value.dtype());
    const int64_t index = add_tensor(Type::of(value), name);
    subgraph().tensors[index].buffer = file_.add_buffer(value);
    return index;
  }

  /// A new tensor of the same type.
  int64_t add_like(int64_t index, const std::string& name) {
    const TensorInfo& tensor = subgraph().tensors[index];
    return add_tensor({name, tensor.dtype, tensor.shape, 0, tensor.quantization});
  }

  void add_operator(Operator op) const { subgraph().operators.push_back(std::move(op)); }

  Shape add_inputs(const Tensors& values) {
    for (const Tensor value : values) {
      const int64_t index = add_tensor(value->type(), "argument");
      subgraph().inputs.push_back(index);
    }
    return subgraph().inputs;
  }

  /// The runtime wants each output to be computed, and to be listed once. So others are copied.
  int64_t add_output(int64_t index) {
    const auto gives_it = [&](const Operator& op) { return std::ranges::count(op.outputs, index) > 0; };
    if (std::ranges::none_of(subgraph().operators, gives_it) || std::ranges::count(subgraph().outputs, index) > 0) {
      const Shape sizes = subgraph().tensors[index].shape;
      const bool is_static = std::ranges::count(sizes, -1) == 0;
      const int64_t shape = is_static ? add_constant(Array(sizes).cast(DType::int32))
                                      : add_tensor(Type::of(DType::int32, {std::ssize(sizes)}), "shape");
      if (!is_static) add_operator({"SHAPE", {index}, {shape}, {{"out_type", DType::int32}}});
      const int64_t copy = add_like(index, "copy");
      add_operator({"RESHAPE", {index, shape}, {copy}});
      index = copy;
    }
    subgraph().outputs.push_back(index);
    return index;
  }

  /// Returns the results.
  Shape write_nodes(const ir::Graph& graph, const Shape& arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) indices_[graph.parameters()[i]] = arguments[i];
    for (const ir::Node* node : ir::ancestors_of(graph.results())) {
      try {
        if (node->role != ir::Role::input) write_node(*node);
      } catch (const Error& error) {
        throw node->regions.empty() ? error.within(node->describe()) : error;
      }
    }
    return indices_of(graph.results());
  }

  Shape indices_of(const Tensors& values) const {
    Shape indices;
    for (const Tensor value : values) indices.push_back(indices_.at(value));
    return indices;
  }

  Shape add_results(const ir::Node& node) {
    for (const Tensor output : node.outputs())
      indices_[output] = add_tensor(output->type(), output->label.empty() ? node.op : output->label);
    return indices_of(node.outputs());
  }

  void write_node(const ir::Node& node) {
    if (node.cell) {
      indices_[node.output()] =
          add_constant(node.cell->read(), node.output()->label.empty() ? "constant" : node.output()->label);
    } else if (node.is(ops::while_op)) {
      write_while(node);
    } else if (node.is(ops::if_op)) {
      const Attributes options{{"then_subgraph_index", write_branch(node.region(0), "then")},
                               {"else_subgraph_index", write_branch(node.region(1), "else")}};
      add_operator({"IF", indices_of(node.inputs()), add_results(node), options});
    } else if (raising::raised_as(node.output(), kAliasOp)) {
      indices_[node.output()] = indices_.at(node.input(0));
    } else if (node.is(raising::standard_op)) {
      Attributes options = node.attrs;
      options.erase(kVersion);
      add_operator({node.op, indices_of(node.inputs()), add_results(node), options,
                    static_cast<int>(ir::attribute_or(node, kVersion, int64_t{1}))});
      if (node.attrs.contains(kScale)) {
        const int64_t levels = indices_.at(node.op == "QUANTIZE" ? node.output() : node.input(0));
        subgraph().tensors[levels].quantization = {{static_cast<float>(ir::attribute_or(node, kScale, 1.0))},
                                                   {ir::attribute_or(node, kZeroPoint, int64_t{0})}};
      }
    } else {
      unsupported("the op {} cannot be written for TFLite", node.op);
    }
  }

  int64_t write_branch(const ir::Graph& region, const std::string& name) const {
    SubgraphWriter branch(file_, name);
    branch.write(region);
    return branch.index_;
  }

  /// The values that go round are whether to go on, the count of iterations, the variables and the captures.
  void write_while(const ir::Node& node) {
    const ir::Graph& region = node.region();
    Tensors values = region.parameters();
    values.insert(values.begin(), node.input(0));

    SubgraphWriter head(file_, "cond");
    head.add_output(head.add_inputs(values)[0]);

    SubgraphWriter body(file_, "body");
    const Shape arguments = body.add_inputs(values);
    Shape results = body.write_nodes(region, {arguments.begin() + 1, arguments.end()});
    const int64_t count = *results.insert(results.begin() + 1, body.add_like(arguments[1], "iteration"));
    body.add_operator({"ADD", {arguments[1], body.add_constant(Array::scalar<int64_t>(1))}, {count}, {}, 4});
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (i < results.size() && results[i] != arguments[i]) {
        body.add_output(results[i]);
      } else {
        body.subgraph().outputs.push_back(arguments[i]);
      }
    }

    Shape inputs = indices_of(node.inputs());
    inputs.insert(inputs.begin() + 1, add_constant(Array::scalar<int64_t>(0)));
    Shape outputs = add_results(node);
    outputs.insert(outputs.begin(), add_like(inputs[0], "go_on"));
    while (outputs.size() < inputs.size()) outputs.push_back(add_like(inputs[outputs.size()], "captured"));
    add_operator(
        {"WHILE", inputs, outputs, {{"cond_subgraph_index", head.index_}, {"body_subgraph_index", body.index_}}});
  }

  ModelBuilder& file_;
  int64_t index_;
  std::unordered_map<Tensor, int64_t> indices_;
};

/// A file's description of its inputs and outputs, and its label files, still hold if those differ in the batch at
/// most.
void keep_metadata(const ir::Graph& selected, Model& model) {
  const ir::Node* input = selected.inputs.empty() ? nullptr : &selected.inputs[0].second->producer();
  if (!input || !record_of(*input)) return;
  const auto& source = static_cast<const TfliteDialect&>(*input->dialect);
  const auto is_alike = [](const auto& now, const auto& then) {
    const Type& type = now.second->type();
    const Shape* shape = then.second.first->tensor ? &then.second.first->tensor->shape : nullptr;
    const auto agree = [](const Dim& size, int64_t old) { return old < 0 || size == old; };
    return origin_of(now.second) == then.second && shape && type.shape && type.shape->size() == shape->size() &&
           (shape->empty() || std::equal(type.shape->begin() + 1, type.shape->end(), shape->begin() + 1, agree));
  };
  if (!std::ranges::equal(selected.inputs, source.inputs, is_alike) ||
      !std::ranges::equal(selected.outputs, source.outputs, is_alike))
    return;
  for (const auto& [name, buffer] : source.model().metadata) {
    if (name != "TFLITE_METADATA") continue;
    model.metadata.emplace_back(name, model.buffers.size());
    model.buffers.push_back(source.model().buffers[buffer]);
  }
  model.archive = source.model().archive;
}

Signature name_interface(Subgraph& main, const ir::Graph& prepared) {
  const auto named = [&](const NamedTensors& interface, const Shape& indices) {
    NamedIndices entries;
    for (size_t i = 0; i < indices.size(); ++i)
      entries.emplace_back(main.tensors[indices[i]].name = interface[i].first, indices[i]);
    return entries;
  };
  return {"serving_default", 0, named(prepared.inputs, main.inputs), named(prepared.outputs, main.outputs)};
}

bool has_few_bits(const ir::Node& node) {
  const auto is_narrow = [](Tensor x) { return ops::is_level(x.dtype()) || x.dtype() == DType::float16; };
  return node.is(ops::fake_quantize_op) || std::ranges::any_of(node.outputs(), is_narrow);
}

std::string file_of(const SaveRequest& request) {
  const std::shared_ptr<ir::Graph> selected = select_for_saving(request.graph, request.options);
  if (std::optional<std::string> updated = updated_file(*selected)) return *std::move(updated);

  const ExportTarget target{.keeps = [](const ir::Node&) { return false; }, .needs_ranks = true, .has_complex = false};
  SaveOptions options = request.options;
  const bool had_few_bits = round_as_stored(*selected);
  if (had_few_bits) {
    options.scope.reset();
    options.inputs.reset();
    options.outputs = selected->outputs;
  }
  const std::shared_ptr<ir::Graph> prepared = prepare_export(had_few_bits ? *selected : request.graph, options, target);
  ModelBuilder file;
  std::vector<Facts> facts;
  std::vector<Quantization> grids;
  for (const NamedTensors* interface : {&prepared->inputs, &prepared->outputs}) {
    for (const auto& [name, tensor] : *interface) {
      if (tensor->type().is_list() || tensor.dtype() == DType::string)
        unsupported("{} is a {}, which cannot be written for TFLite; save as ONNX", quote(name), tensor->type());
      file.reserve_name(name);
      if (interface != &prepared->inputs) continue;
      facts.push_back(tensor->facts());
      const Record* record = record_of(tensor->producer());
      const bool has_grid = record && record->tensor && record->tensor->quantization.scales.size() == 1;
      grids.push_back(has_grid ? record->tensor->quantization : Quantization());
    }
  }
  // Now that the state has become inputs, all that is stored is constant. Lowering it again folds what follows from
  // that.
  for (ir::Node* node : prepared->nodes()) {
    if (node->cell) node->role = ir::Role::constant;
  }
  const std::shared_ptr<ir::Graph> snapshot =
      ir::snapshot(*prepared, values_of(prepared->inputs), values_of(prepared->outputs), {});
  const std::shared_ptr<ir::Graph> lowered = lower(*snapshot, facts, {.label_for = &Tensor::name}).graph;
  const bool is_compact = had_few_bits || std::ranges::any_of(lowered->nodes(), [](const ir::Node* node) {
                            return ir::holds_within(*node, has_few_bits);
                          });
  raise_to_builtins(*lowered, grids);

  SubgraphWriter(file, "main").write(*lowered);
  if (is_compact) use_integer_kernels(file);
  file.model.signatures = {name_interface(file.model.subgraphs[0], *prepared)};
  keep_metadata(*selected, file.model);
  return encode_model(file.model);
}

}  // namespace

void write(const SaveRequest& request, const std::string& path) { replace_file(path, file_of(request)); }

void encode(const SaveRequest& request, const ByteSink& sink) { sink(file_of(request)); }

}  // namespace regraft::tflite
