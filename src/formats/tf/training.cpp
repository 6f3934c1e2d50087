#include "formats/tf/training.h"

#include <algorithm>
#include <unordered_set>

#include "formats/tf/flow/passes.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/norms.h"
#include "formats/tf/record.h"
#include "formats/tf/training_function.h"
#include "ir/order.h"
#include "nn/all.h"

namespace regraft::tf {
namespace {

bool mentions(const ir::Node& node, std::string_view word) { return node.name().find(word) != std::string::npos; }

std::string last_part_of_name(const ir::Node& node) { return node.name().substr(node.name().rfind('/') + 1); }

bool is_random(const ir::Node& node) { return is_tf(node) && node.op.find("Random") != std::string::npos; }

/// Whether the branch has dropout, or normalises by the statistics of the batch.
bool trains(const ir::Region& branch) {
  return std::ranges::any_of(branch.graph->nodes(), [](const ir::Node* node) {
    return is_fused_for_training(*node) || mentions(*node, "AssignMovingAvg") ||
           (is_random(*node) && mentions(*node, "dropout"));
  });
}

/// Whether some If trains just when this flag, or a copy of it, holds.
bool turns_training_on(Tensor flag) {
  return std::ranges::any_of(flag->users(), [&](const ir::Node* user) {
    if (is_identity(*user) || is_op(*user, "Squeeze")) return turns_training_on(user->output());
    return is_op(*user, {"If", "StatelessIf"}) && user->input(0) == flag &&
           std::ranges::all_of(user->regions, [](const ir::Region& branch) {
             return trains(branch) == (branch.name == "then_branch");
           });
  });
}

bool is_mode_switch(const ir::Node& node, const Tensors& inputs) {
  if (!is_op(node, "PlaceholderWithDefault") || inputs.size() != 1) return false;
  if (inputs[0].dtype() != DType::boolean || inputs[0].rank() != 0) return false;
  const std::string name = last_part_of_name(node);
  return has_word("keras_learning_phase is_training training phase_train", name) || turns_training_on(node.output());
}

/// Whether the node's file lists it among the ops to run with every training step.
bool is_listed_update(const ir::Node& node) {
  const proto::NodeDef* definition = node_def_of(node);
  if (!definition) return false;
  const auto& collections = model_of(node).meta_graph->collection_def();
  const auto updates = collections.find("update_ops");
  return updates != collections.end() &&
         std::ranges::any_of(updates->second.node_list().value(), [&](std::string_view name) {
           return name.substr(0, name.find(':')) == definition->name();
         });
}

/// A rate of dropout that must be fed to have any, as its default is the one for inference.
bool is_idle_rate(const ir::Node& node, const Tensors& inputs) {
  if (!is_op(node, "PlaceholderWithDefault") || inputs.size() != 1 || inputs[0]->known().size() != 1) return false;
  const std::string name = last_part_of_name(node);
  const bool keeps = name.find("keep") != std::string::npos;
  const bool is_rate = keeps || name == "rate" || name.find("drop") != std::string::npos;
  return is_rate && is_float(inputs[0].dtype()) && inputs[0]->known().to_doubles()[0] == (keeps ? 1 : 0);
}

/// Keras 3 leaves only the generator of its random numbers.
bool had_dropout(const proto::GraphDef& graph) {
  const auto is_trace = [](const proto::NodeDef& node) {
    return node.name().find("ropout") != std::string::npos || node.name().find("seed_generator") != std::string::npos;
  };
  return std::ranges::any_of(graph.node(), is_trace) ||
         std::ranges::any_of(graph.library().function(), [&](const proto::FunctionDef& function) {
           return std::ranges::any_of(function.node_def(), is_trace);
         });
}

bool lacks_its_gradient(const ir::Node& node) {
  const std::string rule = attribute_or(node, "_gradient_op_type", std::string());
  // Every call and loop has the attribute, for TensorFlow's own use.
  return is_tf(node) && node.regions.empty() && !rule.empty() && rule != "Identity";
}

bool has_sequence_output(const ModelFile& file) {
  const auto signature = file.meta_graph->signature_def().find(file.signature);
  return signature == file.meta_graph->signature_def().end() ||
         std::ranges::any_of(signature->second.outputs(),
                             [](const auto& output) { return output.second.tensor_shape().dim_size() > 2; });
}

std::vector<std::string> notes_on(const Dialect& dialect, const ModelFile& file, bool is_random) {
  const TrainingRecord record = file.training ? *file.training : TrainingRecord();
  std::vector<std::string> notes;
  const auto add = [&](std::string_view note) { notes.push_back(text("{} {}", dialect.file(), note)); };
  if (!record.dropouts.empty()) {
    add("holds these outputs only as they are in inference, so only its Dropout layers drop anything in training");
  } else if (!record.training && !is_random && had_dropout(file.meta_graph->graph_def())) {
    add("holds these outputs only as they are in inference, so they are trained without dropout");
  }
  if (!record.training && record.has_activity_regularizer)
    add("holds these outputs without their activity regularisers, so those are left out");
  if (record.is_of_keras3) add("holds no regularisers or constraints, so any that the model had are left out");
  if (record.has_mask && has_sequence_output(file))
    add("does not hold the mask of its outputs, so padded steps count in the loss");
  if (record.is_description_damaged)
    add("has a damaged keras_metadata.pb, so any constraints on its weights are left out");
  return notes;
}

}  // namespace

bool is_statistic_update(const ir::Node& node) {
  // Keras lists none.
  const auto is_keras_update = [](const ir::Node& each) {
    return (mentions(each, "AssignMovingAvg") || mentions(each, "AssignNewValue")) && assigns_variable(each);
  };
  return is_listed_update(node) || (is_choice(node) ? holds_within(node, is_keras_update) : is_keras_update(node));
}

ir::Nodes statistic_updates(const ir::Graph& graph, const ir::Graph& snapshot) {
  std::unordered_set<Tensor> fed;
  for (const Tensor parameter : snapshot.parameters()) fed.insert(parameter->source);
  std::unordered_set<const Cell*> read;
  for (const ir::Node* node : snapshot.nodes()) read.insert(node->cell.get());
  // The averages of weights have the same name, but a model does not read those.
  const auto is_wanted = [&](const ir::Node& update) {
    if (is_listed_update(update)) return true;
    const auto is_statistic = [&](Tensor input) {
      const ir::Node& variable = definition_of(input)->producer();
      return variable.role == ir::Role::state && read.contains(variable.cell.get());
    };
    return is_choice(update) ? std::ranges::any_of(update.inputs(), is_statistic) : is_statistic(update.input(0));
  };
  const auto lies_outside = [&](const ir::Node* node) {
    return node->role == ir::Role::input || (node->role == ir::Role::weight && !read.contains(node->cell.get()));
  };
  ir::Nodes updates = graph.nodes();
  std::erase_if(updates, [&](ir::Node* node) {
    if (!is_statistic_update(*node) || !is_wanted(*node)) return true;
    return std::ranges::any_of(ir::ancestors({node}, fed), lies_outside);
  });
  return updates;
}

bool spells_out_training(const ir::Node& node) {
  if (!is_choice(node)) return calls_saved_function(node);
  // A layer that was written by hand assigns its statistics in one branch, and reads them in the other.
  return changes_state(node) || std::ranges::any_of(node.regions, trains);
}

Tensors lower_for_training(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  if (is_mode_switch(node, inputs)) return {ops::to_tensor(lowerer.graph(), true, DType::boolean)};
  if (is_idle_rate(node, inputs)) {
    lowerer.note(text("{} does not say what {} was in training, so there is no dropout unless that is fed",
                      node.dialect->file(), quote(node.name())));
  }
  const Tensors dropped = lowerer.training() ? lower_saved_dropout(node, inputs, lowerer) : Tensors();
  return dropped.empty() ? lower_norm_for_training(node, lowerer) : dropped;
}

std::vector<std::string> training_notes(const ir::Nodes& nodes) {
  std::vector<std::string> notes;
  std::unordered_set<const Dialect*> seen;
  for (const ir::Node* node : nodes) {
    if (is_tf(*node) && holds_within(*node, lacks_its_gradient))
      notes.push_back(text("{} names a custom gradient that it does not hold, so the forward ops are differentiated",
                           node->dialect->file()));
    if (!is_tf(*node) || !seen.insert(node->dialect.get()).second) continue;
    const bool draws = std::ranges::any_of(
        nodes, [&](const ir::Node* each) { return each->dialect == node->dialect && holds_within(*each, is_random); });
    std::ranges::copy(notes_on(*node->dialect, model_of(*node), draws), std::back_inserter(notes));
  }
  return notes;
}

}  // namespace regraft::tf
