#include "formats/tf/training_function.h"

#include <algorithm>
#include <unordered_set>

#include "formats/tf/import.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/record.h"
#include "ir/calls.h"
#include "ir/copy.h"

namespace regraft::tf {
namespace {

constexpr const char* kSavedFunction = "_saved_function";

/// In a user's graph it reads the outputs of a signature's call, and stands for the penalties that come with those. A
/// snapshot has `total_op` of the penalties themselves in its place.
constinit const OpDef penalties_op{
    .name = "penalties",
    .kind = OpKind::structural,
    .expand = [](const ir::Node&, const Tensors&, Lowerer& lowerer) -> Tensors {
      return {ops::to_tensor(lowerer.graph(), 0, DType::float32)};
    },
};

constinit const OpDef total_op{
    .name = "total",
    .kind = OpKind::structural,
    .expand = [](const ir::Node&, const Tensors& inputs, Lowerer& lowerer) -> Tensors {
      Tensor total = ops::to_tensor(lowerer.graph(), 0, DType::float32);
      for (const Tensor penalty : inputs) total = total + ops::sum(ops::cast(penalty, DType::float32));
      return {total};
    },
};

const TrainingRecord* record_of(const ir::Node& node) {
  return node_def_of(node) ? model_of(node).training.get() : nullptr;
}

/// Null unless the node computes the signature's outputs, as its file has it.
const TrainingRecord* record_of_call(const ir::Node& node) {
  const TrainingRecord* record = is_call(node) ? record_of(node) : nullptr;
  const bool is_it = record && node_def_of(node)->name() == record->call;
  return is_it && std::ssize(node.inputs()) <= node_def_of(node)->input_size() ? record : nullptr;
}

const TrainingRecord* record_of_opened_call(const ir::Node& node) {
  const ir::Operation* call = ir::opened_call(node);
  return call ? record_of_call(ir::Node(node.graph(), *call, node.id())) : nullptr;
}

bool has_penalties(const TrainingRecord& record) {
  return !record.penalties.empty() || (record.training && record.training->has_losses);
}

/// A variable or a constant that the call does not read, by its name in the file. Null if the graph has lost it.
const ir::Node* find_beside(const ir::Graph& graph, const ir::Node& call, const std::string& name) {
  const std::string& own = node_def_of(call)->name();
  const std::string scope = call.name().ends_with(own) ? call.name().substr(0, call.name().size() - own.size()) : "";
  const ir::Node* node = graph.find_node(scope + name);
  return node && node->cell && node->dialect == call.dialect ? node : nullptr;
}

/// Functions that were traced apart draw the same numbers if the program had set a seed, as one graph would not.
void forget_seeds(const ir::Graph& function) {
  std::unordered_set<const ir::Graph*> seen;
  for (ir::Nodes pending = function.nodes(); !pending.empty();) {
    ir::Node& node = *pending.back();
    pending.pop_back();
    node.attrs.erase("seed");
    node.attrs.erase("seed2");
    for (const ir::Region& region : node.regions) {
      if (seen.insert(region.graph.get()).second) std::ranges::copy(region.graph->nodes(), std::back_inserter(pending));
    }
  }
}

/// Whether a function may assign to the variable that is this argument of its.
bool may_assign(Tensor handle) {
  return std::ranges::any_of(handle->users(), [&](const ir::Node* user) {
    if (!is_call(*user)) return !is_op(*user, "ReadVariableOp");
    const auto position = static_cast<size_t>(std::ranges::find(user->inputs(), handle) - user->inputs().begin());
    return position >= user->region().parameters().size() || may_assign(user->region().parameters()[position]);
  });
}

/// A signature's call in a snapshot.
class ModelCall {
 public:
  ModelCall(const ir::Graph& graph, ir::Node& call)
      : graph_(graph),
        call_(call),
        inputs_(call.inputs()),
        import_(function_importer(model_of(call).meta_graph, call.dialect)) {}

  /// Returns the penalties that come with the outputs.
  Tensors run(const Trace& trace) {
    Tensors inputs;
    for (const size_t argument : trace.arguments) inputs.push_back(inputs_.at(argument));
    const std::shared_ptr<ir::Graph> function = bind(trace.function, inputs);
    forget_seeds(*function);
    const Tensors results = function->results();
    for (size_t i = 0; i < results.size(); ++i) function->exit().erase_input(results.size() - 1 - i);
    for (const size_t result : trace.results) function->exit().add_input(results[result]);

    Tensors penalties;
    for (size_t i = trace.first_loss; i < results.size(); ++i) {
      function->exit().add_input(results[i]);
      penalties.push_back(call_.add_output());
    }
    while (!call_.inputs().empty()) call_.erase_input(call_.inputs().size() - 1);
    for (const Tensor input : inputs) call_.add_input(input);
    call_.regions = {{"f", function}};
    call_.op = "StatefulPartitionedCall";
    call_.attrs = {{"f", trace.function.name}, {kSavedFunction, true}};
    return penalties;
  }

  Tensor penalty(const SavedFunction& saved) {
    Tensors inputs;
    const std::shared_ptr<ir::Graph> function = bind(saved, inputs);
    const ir::Operation operation{
        .op = "StatefulPartitionedCall", .dialect = call_.dialect, .regions = {{"f", function}}};
    ir::Node& node = call_.graph().add(operation, inputs, 1);
    node.origin =
        std::make_shared<const std::string>(text("{}: function {}", call_.dialect->file(), quote(saved.name)));
    return node.output();
  }

 private:
  std::shared_ptr<ir::Graph> bind(const SavedFunction& saved, Tensors& inputs) {
    std::shared_ptr<ir::Graph> function = import_(saved.name);
    if (!function) fail("{}: the function {} is missing from the file", call_.describe(), quote(saved.name));
    for (const std::string& name : saved.captures) inputs.push_back(capture(name));
    return function;
  }

  Tensor capture(const std::string& name) {
    const auto& names = node_def_of(call_)->input();
    const auto position = static_cast<size_t>(std::ranges::find(names, name) - names.begin());
    if (position < inputs_.size()) return inputs_[position];
    const ir::Node* leaf = find_beside(graph_, call_, name);
    if (!leaf)
      fail("{}: training it needs {}, which is no longer in the graph; train without training mode", call_.describe(),
           quote(name));
    ir::Graph& snapshot = call_.graph();
    for (const ir::Node* node : snapshot.nodes()) {
      if (node->output_count() == 1 && node->output()->source == leaf->output()) return node->output();
    }
    ir::Node& copy = snapshot.add(*leaf, {}, 1);
    copy.origin = std::make_shared<const std::string>(leaf->describe());
    copy.output()->source = leaf->output();
    return copy.output();
  }

  const ir::Graph& graph_;
  ir::Node& call_;
  Tensors inputs_;
  FunctionImporter import_;
};

}  // namespace

ops::TrainingTerms training_terms(const ir::Node& node) {
  ops::TrainingTerms terms;
  if (const TrainingRecord* record = node.cell ? record_of(node) : nullptr) {
    const std::string& name = node_def_of(node)->name();
    if (const auto found = record->constraints.find(name); found != record->constraints.end())
      terms.constraints.push_back(
          {node.output(), [formula = found->second](Tensor x) { return ops::constrain(x, formula); }});
    if (const auto found = record->regularizers.find(name);
        found != record->regularizers.end() && record->penalties.empty())
      terms.weight_penalties.push_back(
          {node.output(), [formula = found->second](Tensor x) { return ops::penalty(x, formula); }});
  }
  const TrainingRecord* record = ir::opened_call(node) ? record_of_opened_call(node) : record_of_call(node);
  if (record && has_penalties(*record)) {
    terms.activity_penalties.push_back(
        {node.output(), [](Tensor output) {
           const Facts scalar{Type::of(DType::float32, {})};
           return emit_typed(graph_of(output), {.def = &penalties_op}, output->producer().outputs(), {scalar}).output();
         }});
  }
  return terms;
}

std::vector<std::pair<Tensor, double>> saved_momenta(const ir::Node& node) {
  const TrainingRecord* record = record_of_call(node);
  if (!record || record->momenta.empty()) return {};
  const std::optional<Trace>& trace = record->training;
  const std::shared_ptr<ir::Graph> function =
      trace ? function_importer(model_of(node).meta_graph, node.dialect)(trace->function.name) : nullptr;
  const auto is_moved = [&](const std::string& name) {
    const std::vector<std::string>& captures = trace->function.captures;
    const auto from_end = captures.end() - std::ranges::find(captures, name);
    return from_end > 0 && may_assign(function->parameters().end()[-from_end]);
  };
  std::vector<std::pair<Tensor, double>> momenta;
  for (size_t i = 0; i < node.inputs().size(); ++i) {
    const auto found = record->momenta.find(node_def_of(node)->input(static_cast<int>(i)));
    if (found != record->momenta.end())
      momenta.emplace_back(node.input(i), !function || is_moved(found->first) ? found->second : 1);
  }
  return momenta;
}

void use_saved_functions(const ir::Graph& graph, ir::Graph& snapshot, bool training) {
  for (ir::Node* node : snapshot.nodes()) {
    const TrainingRecord* record = record_of_call(*node);
    if (!record) continue;
    ir::Nodes readers = successors(*node);
    std::erase_if(readers, [](const ir::Node* reader) { return !reader->is(penalties_op); });
    if (readers.empty() && (!training || !record->training)) continue;

    ModelCall call(graph, *node);
    const std::optional<Trace>& trace = training ? record->training : record->inference;
    const bool is_needed = trace && trace->results.size() == node->output_count();
    Tensors penalties = is_needed ? call.run(*trace) : Tensors();
    if (readers.empty()) continue;
    for (const SavedFunction& function : record->penalties) penalties.push_back(call.penalty(function));
    for (ir::Node* reader : readers) {
      while (!reader->inputs().empty()) reader->erase_input(reader->inputs().size() - 1);
      for (const Tensor penalty : penalties) reader->add_input(penalty);
      reader->def = &total_op;
    }
  }
}

std::vector<std::string> notes_on_open_calls(const ir::Graph& snapshot, bool training) {
  const auto matters = [&](const TrainingRecord* record) {
    return record && (has_penalties(*record) || (training && record->training));
  };
  std::vector<std::string> notes;
  const auto add = [&](const std::string& cause, const Dialect& dialect) {
    notes.push_back(
        text("{}, so the functions that {} holds for training, with their dropout and regularisers, are left out",
             cause, dialect.file()));
  };
  std::unordered_set<const Dialect*> seen;
  for (const ir::Node* node : snapshot.nodes()) {
    const ir::Operation* opened = ir::opened_call(*node);
    if (calls_saved_function(*node) || record_of_call(*node) || record_of_opened_call(*node))
      seen.insert((opened ? opened->dialect : node->dialect).get());
    if (matters(record_of_opened_call(*node)))
      add(text("nodes inside {} have been edited or are read", quote(node->name())), *opened->dialect);
  }
  for (const ir::Node* node : snapshot.nodes()) {
    if (node->role == ir::Role::computed && matters(record_of(*node)) && seen.insert(node->dialect.get()).second)
      add("the model's call has been inlined", *node->dialect);
  }
  return notes;
}

bool calls_saved_function(const ir::Node& node) { return node.attrs.contains(kSavedFunction); }

Tensors lower_saved_dropout(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  const TrainingRecord* record = is_op(node, "Identity") ? record_of(node) : nullptr;
  const std::string_view scope = std::string_view{node.name()}.substr(0, node.name().rfind("/Identity"));
  if (!record || scope == node.name()) return {};
  const auto found = record->dropouts.find(std::string(scope.substr(scope.rfind('/') + 1)));
  if (found == record->dropouts.end()) return {};
  const std::shared_ptr<ir::Graph> function = function_importer(model_of(node).meta_graph, node.dialect)(found->second);
  forget_seeds(*function);
  return lowerer.inline_region(*function, inputs);
}

Tensors lower_saved_function(const ir::Node& call, const Tensors& inputs, Lowerer& lowerer) {
  try {
    return lowerer.inline_region(call.region(), inputs);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::unsupported || !lowerer.mode()) throw;
    throw error.within("its function for training cannot run, so train without training mode (--no-training-mode)");
  }
}

}  // namespace regraft::tf
