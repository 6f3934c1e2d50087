#include "formats/onnx/merged.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "formats/fixed_values.h"
#include "formats/onnx/pytorch.h"
#include "formats/onnx/record.h"
#include "formats/onnx/schema.pb.h"
#include "ir/queries.h"

namespace regraft::onnx {
namespace {

void edit_record(ir::Node& node, const std::function<void(Record&)>& edit) {
  Record record = *record_of(node);
  edit(record);
  node.extra = std::make_shared<const Record>(std::move(record));
}

void make_stored(ir::Node& node, Array value, ir::Role role) {
  node.erase_input(0);
  node.op = kInitializerOp;
  node.role = role;
  node.output()->declared = Type::of(value);
  node.cell = std::make_shared<Cell>(std::move(value));
}

void make_computed(ir::Node& node, const std::string& op, Tensor input) {
  node.op = op;
  node.role = ir::Role::computed;
  node.cell = nullptr;
  node.add_input(input);
}

/// One that is also an input can be overridden, for all its readers at once.
bool is_candidate(const ir::Node& node) {
  if (!node.cell || !record_of(node)->initializer || record_of(node)->input || ir::is_declared_output(node.output()))
    return false;
  return is_float(node.cell->read().dtype()) && node.cell->read().rank() > 0 && node.cell->read().size() > 0;
}

/// Where a stored tensor is read.
struct WeightUse {
  /// The node that reads it. That may be an Identity, which then stands for its own first reader.
  ir::Node* reader;
  size_t input;
  const ir::Node* layer;
  size_t slot;
  /// The parameter or the buffer that it is read as, if the file says.
  std::string name = {};

  bool is_copy() const { return reader != layer; }
  /// 3 and 4 for the mean and the variance of a batch normalisation, and otherwise 0.
  size_t statistic() const { return is_standard(*layer, "BatchNormalization") && slot >= 3 ? slot : 0; }
  bool is_bias_or_scale() const {
    const auto is_product = [](Tensor x) { return x && is_standard(x->producer(), "MatMul"); };
    if (layer->op == "Add") return std::ranges::any_of(layer->inputs(), is_product);
    return layer->op.ends_with("Normalization") ||
           (slot == 2 && (layer->op.starts_with("Conv") || layer->op == "Gemm"));
  }
};

std::vector<WeightUse> uses_of(Tensor stored, const ExportedProgram& program) {
  std::vector<WeightUse> uses;
  ir::Nodes readers = stored->users();
  std::ranges::sort(readers, {}, &ir::Node::id);
  readers.erase(std::unique(readers.begin(), readers.end()), readers.end());
  for (ir::Node* reader : readers) {
    for (size_t i = 0; i < reader->inputs().size(); ++i) {
      if (reader->input(i) != stored || !reader->dialect->differentiable(*reader, i)) continue;
      WeightUse use{reader, i, reader, i};
      if (is_standard(*reader, "Identity")) {
        const Tensor copy = reader->output();
        if (copy->users().empty() || ir::is_declared_output(copy)) continue;
        use.layer = copy->users().front();
        use.slot = std::ranges::find(use.layer->inputs(), copy) - use.layer->inputs().begin();
        if (is_from_pytorch(*reader) && !is_anonymous(copy->name())) use.name = copy->name();
      } else {
        const Argument argument = program.argument(*reader, i);
        use.name = argument.kind == Argument::Kind::absent ? "constant" : argument.name;
      }
      uses.push_back(use);
    }
  }
  std::ranges::stable_sort(uses, {}, [](const WeightUse& use) { return use.layer->id(); });
  return uses;
}

/// Sorts the readers of each stored tensor by the parameter that they mean, and gives each such group its own.
class WeightSplitter {
 public:
  WeightSplitter(ir::Graph& graph, const ExportedProgram& program) : graph_(graph), program_(program) {
    for (ir::Node* node : graph.nodes()) {
      if (is_candidate(*node)) uses_.emplace_back(node, uses_of(node->output(), program_));
    }
    for (const auto& [leaf, uses] : uses_) inspect(*leaf, uses);
    for (auto& [leaf, uses] : uses_) separate(*leaf, uses);
  }

 private:
  using Group = std::vector<WeightUse>;

  void inspect(const ir::Node& leaf, const std::vector<WeightUse>& uses) {
    const auto is_another = [&](const WeightUse& use) {
      const std::string& own = use.is_copy() ? leaf.output()->name() : uses[0].name;
      return !use.name.empty() && !own.empty() && use.name != own;
    };
    has_identities_ |= std::ranges::any_of(uses, &WeightUse::is_copy);
    has_copied_layers_ |= std::ranges::any_of(uses, is_another) && !is_uniform(leaf.cell->read());
  }

  bool mean_the_same(const ir::Node& leaf, const WeightUse& first, const WeightUse& later) const {
    if (!first.name.empty() && !later.name.empty()) return first.name == later.name;
    if (first.statistic() != later.statistic()) return false;
    if (!is_from_pytorch(leaf)) return true;
    if (later.is_copy() && !later.name.empty()) return false;
    if (first.is_copy() && !first.name.empty()) return false;
    const bool is_fresh = is_uniform(leaf.cell->read());
    if (!program_.is_known() && !first.is_copy() && !later.is_copy()) {
      // TorchScript's exporter reads one initializer twice only for a tie, but an optimiser may have come after it.
      const bool is_doubtful = is_fresh && !has_identities_ && first.is_bias_or_scale() && later.is_bias_or_scale();
      if (!is_doubtful || leaf.cell->read().size() == 1) return true;
    }
    const std::string module = module_of(*first.layer);
    const bool is_repeat = is_same_module(module, module_of(*later.layer));
    // Values that were drawn at random are equal only if they are tied, or if whole layers were copied.
    if (!is_fresh) return is_repeat || !has_copied_layers_;
    if (program_.is_known()) return is_repeat && first.layer->op == later.layer->op && first.slot == later.slot;
    return is_repeat && first.slot == later.slot &&
           first.layer->name().substr(module.size()) == later.layer->name().substr(module_of(*later.layer).size());
  }

  void separate(ir::Node& leaf, const std::vector<WeightUse>& uses) {
    std::vector<Group> groups;
    for (const WeightUse& use : uses) {
      const auto known =
          std::ranges::find_if(groups, [&](const Group& group) { return mean_the_same(leaf, group[0], use); });
      (known == groups.end() ? groups.emplace_back() : *known).push_back(use);
    }
    const auto claim = [&](const Group& group) {
      return group[0].name == leaf.output()->name() ? 2 : std::ranges::all_of(group, &WeightUse::is_copy) ? 0 : 1;
    };
    const auto keeper = std::ranges::max_element(groups, {}, claim);
    for (auto group = groups.begin(); group != groups.end(); ++group) {
      // An Identity that is the only reader still names its own parameter.
      if (group == keeper && (claim(*group) > 0 || group->front().name.empty())) continue;
      const Tensor own = store_apart(leaf, group->front());
      for (const WeightUse& use : *group) {
        if (use.reader != &own->producer()) use.reader->set_input(use.input, own);
      }
    }
  }

  Tensor store_apart(const ir::Node& leaf, const WeightUse& use) {
    ir::Node& own = use.is_copy() ? *use.reader : graph_.add(leaf, {}, 1);
    if (use.is_copy()) {
      make_stored(own, leaf.cell->read(), leaf.role);
    } else {
      graph_.name_after(own, use.name.empty() ? leaf.output()->name() : use.name);
      own.cell = std::make_shared<Cell>(leaf.cell->read());
      own.output()->declared = leaf.output()->declared;
    }
    edit_record(own, [&](Record& record) {
      record.initializer = record_of(leaf)->initializer;
      record.was_merged = true;
    });
    return own.output();
  }

  ir::Graph& graph_;
  const ExportedProgram& program_;
  std::vector<std::pair<ir::Node*, std::vector<WeightUse>>> uses_;
  /// Whether the exporter's marks of what it merged are still there.
  bool has_identities_ = false;
  /// Whether parameters of different names share values that no initialiser gives twice, as after a `deepcopy`.
  bool has_copied_layers_ = false;
};

const char* element_at(const Array& matrix, int64_t row, int64_t column) {
  return static_cast<const char*>(matrix.data()) + (row * matrix.shape()[1] + column) * size_of(matrix.dtype());
}

bool is_transpose(const Array& a, const Array& b) {
  if (a.dtype() != b.dtype() || a.shape() != Shape{b.shape()[1], b.shape()[0]}) return false;
  for (int64_t i = 0; i < a.shape()[0]; ++i) {
    for (int64_t k = 0; k < a.shape()[1]; ++k) {
      if (std::memcmp(element_at(a, i, k), element_at(b, k, i), size_of(a.dtype())) != 0) return false;
    }
  }
  return true;
}

Array transposed(const Array& matrix) {
  Array result = Array::empty(matrix.dtype(), {matrix.shape()[1], matrix.shape()[0]});
  const size_t size = size_of(matrix.dtype());
  auto* next = static_cast<char*>(result.mutable_data());
  for (int64_t k = 0; k < matrix.shape()[1]; ++k) {
    for (int64_t i = 0; i < matrix.shape()[0]; ++i, next += size) std::memcpy(next, element_at(matrix, i, k), size);
  }
  return result;
}

const proto::NodeProto& transpose_message() {
  static const proto::NodeProto message = [] {
    proto::NodeProto node;
    node.set_op_type("Transpose");
    node.add_output("y");
    return node;
  }();
  return message;
}

/// The head of a language model is its embedding, and the exporter has folded the transposition between them.
void tie_transposed(const ir::Graph& graph) {
  ir::Nodes named;
  ir::Nodes folded;
  for (ir::Node* node : graph.nodes()) {
    if (!is_candidate(*node) || !is_from_pytorch(*node) || node->cell->read().rank() != 2) continue;
    if (record_of(*node)->was_merged || node->output()->users().empty() || is_uniform(node->cell->read())) continue;
    (is_anonymous(node->output()->name()) ? folded : named).push_back(node);
  }
  for (ir::Node* node : folded) {
    const Array value = node->cell->read();
    const auto source =
        std::ranges::find_if(named, [&](const ir::Node* each) { return is_transpose(each->cell->read(), value); });
    if (source == named.end() || is_transpose(value, value)) continue;
    const ir::Node& reader = *node->output()->users().front();
    if (!record_of(reader)->domain.empty()) continue;
    make_computed(*node, "Transpose", (*source)->output());
    edit_record(*node, [&](Record& record) {
      record.node = &transpose_message();
      record.opset = record_of(reader)->opset;
    });
  }
}

/// Stands for the initializer that a bias of zeros does not have.
const proto::TensorProto& no_message() { return proto::TensorProto::default_instance(); }

bool takes_bias(const ir::Node& node) {
  return is_standard(node, "Gemm") || is_standard(node, "Conv") || is_standard(node, "ConvTranspose");
}

void restore_bias(ir::Node& layer, const ExportedProgram& program) {
  if (!takes_bias(layer) || layer.inputs().size() != 2 || !layer.input(1) || !layer.input(1)->producer().cell) return;
  const Argument bias = program.argument(layer, 2);
  const Array kernel = layer.input(1)->producer().cell->read();
  if (bias.kind != Argument::Kind::parameter || kernel.rank() < 2) return;
  const bool has_rows = layer.op == "Conv" || attribute_or<int64_t>(layer, "transB", 0) != 0;
  const int64_t groups =
      std::clamp<int64_t>(attribute_or<int64_t>(layer, "group", 1), 1, std::max<int64_t>(kernel.shape()[0], 1));
  const Array zeros = Array::zeros(kernel.dtype(), {has_rows ? kernel.shape()[0] : kernel.shape()[1] * groups});

  ir::Graph& graph = layer.graph();
  // A layer that is called again has it already.
  if (const Tensor known = graph.find_tensor(bias.name)) {
    if (known->producer().cell && known->producer().cell->read() == zeros) layer.add_input(known);
    return;
  }
  ir::Node& leaf =
      graph.add({.op = std::string(kInitializerOp),
                 .dialect = layer.dialect,
                 .extra = std::make_shared<const Record>(Record{.was_merged = true, .initializer = &no_message()}),
                 .role = ir::Role::constant,
                 .cell = std::make_shared<Cell>(zeros)},
                {}, 1);
  graph.name_after(leaf, bias.name);
  leaf.output()->declared = Type::of(zeros);
  layer.add_input(leaf.output());
}

void drop_if_zeros(ir::Node& bias) {
  const Array value = bias.cell->read();
  const ir::Nodes layers = bias.output()->users();
  const auto had_none = [&](const ir::Node* layer) {
    return takes_bias(*layer) && record_of(*layer)->node->input_size() == 2 && layer->inputs().size() == 3 &&
           layer->input(2) == bias.output();
  };
  if (!std::ranges::all_of(layers, had_none) || !(value == Array::zeros(value.dtype(), value.shape()))) return;
  for (ir::Node* layer : layers) layer->erase_input(2);
  bias.graph().remove(bias);
}

void store_transposed(Tensor transpose) {
  ir::Node& node = transpose->producer();
  const ir::Node& source = node.input(0)->producer();
  make_stored(node, transposed(source.cell->read()), source.role);
  edit_record(node, [](Record& own) { own.node = nullptr; });
}

void merge(ir::Node& copy, const ir::Node& original) {
  if (!record_of(copy)->node) {
    ir::replace_uses(copy.output(), original.output());
    copy.graph().remove_aliases([&](Tensor tensor) { return tensor == copy.output(); });
    return copy.graph().remove(copy);
  }
  copy.attrs.clear();
  make_computed(copy, "Identity", original.output());
  for (ir::Node* user : ir::Nodes(copy.output()->users())) {
    const bool read_original =
        is_standard(*user, "Identity") && record_of(*user)->node->input(0) == original.output()->name();
    if (read_original) user->set_input(0, original.output());
  }
}

}  // namespace

void restore_parameters(ir::Graph& graph) {
  const ExportedProgram program(graph);
  const WeightSplitter splitter(graph, program);
  tie_transposed(graph);
  for (ir::Node* node : graph.nodes()) restore_bias(*node, program);
}

std::vector<std::pair<Tensor, Tensor>> restored_parameters(const ir::Graph& graph) {
  std::vector<std::pair<Tensor, Tensor>> restored;
  std::map<const proto::TensorProto*, Tensor> originals;
  for (const ir::Node* node : graph.nodes()) {
    const Record* record = node->cell ? record_of(*node) : nullptr;
    if (!record) continue;
    if (record->was_merged) {
      const Tensor original = originals[record->initializer];
      restored.emplace_back(node->output(), original);
      if (original) restored.emplace_back(original, Tensor());
    } else {
      originals[record->initializer] = node->output();
      if (node->cell->read().size() == 1 && is_from_pytorch(*node)) restored.emplace_back(node->output(), Tensor());
    }
  }
  return restored;
}

Tensors tied_transposes(const ir::Graph& graph) {
  Tensors tied;
  for (const ir::Node* node : graph.nodes()) {
    if (!record_of(*node) || record_of(*node)->node != &transpose_message()) continue;
    const ir::Node& source = node->input(0)->producer();
    if (source.cell && source.cell->read().rank() == 2 && node->attrs.empty()) tied.push_back(node->output());
  }
  return tied;
}

void untie(Tensor transpose) {
  store_transposed(transpose);
  transpose->graph().note_edit();
  transpose->graph().invalidate_facts();
}

void store_as_exported(ir::Graph& prepared, bool has_step) {
  if (!has_step) std::ranges::for_each(tied_transposes(prepared), store_transposed);
  std::map<const proto::TensorProto*, const ir::Node*> originals;
  for (ir::Node* node : prepared.nodes()) {
    const Record* record = record_of(*node);
    if (!record || !record->initializer) continue;
    if (record->initializer == &no_message()) {
      if (!has_step && !ir::is_declared_output(node->output())) drop_if_zeros(*node);
      continue;
    }
    if (record->node == &transpose_message()) continue;
    if (!record->was_merged) {
      originals[record->initializer] = node;
    } else if (const ir::Node* original = originals[record->initializer];
               original && !has_step && !ir::is_declared_output(node->output()) &&
               original->cell->read() == node->cell->read()) {
      merge(*node, *original);
    } else {
      edit_record(*node, [](Record& own) { own.node = nullptr; });
    }
  }
}

}  // namespace regraft::onnx
