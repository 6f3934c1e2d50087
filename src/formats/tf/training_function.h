#pragma once

#include "ir/graph.h"
#include "nn/regularization.h"

// Training a SavedModel of TensorFlow 2 with the functions that it holds for that; see formats/tf/record.h.
namespace regraft::tf {

/// TrainingRules::terms_of.
ops::TrainingTerms training_terms(const ir::Node& node);

/// TrainingRules::momenta_of.
std::vector<std::pair<Tensor, double>> saved_momenta(const ir::Node& node);

/// In a snapshot of `graph`, has each signature's call run the function for this mode, and give the penalties that the
/// snapshot asks for. It must not have been restructured yet.
void use_saved_functions(const ir::Graph& graph, ir::Graph& snapshot, bool training);

/// What training loses for each signature's call that has been inlined, or that the snapshot could not close; see
/// ir/calls.h.
std::vector<std::string> notes_on_open_calls(const ir::Graph& snapshot, bool training);

/// Whether the node has become such a call.
bool calls_saved_function(const ir::Node& node);
Tensors lower_saved_function(const ir::Node& call, const Tensors& inputs, Lowerer& lowerer);

/// For the Identity that a Dropout layer is in inference, what the layer's function for training gives. Else nothing.
Tensors lower_saved_dropout(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer);

}  // namespace regraft::tf
