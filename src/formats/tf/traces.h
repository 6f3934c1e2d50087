#pragma once

#include <functional>
#include <optional>
#include <string>

#include "formats/tf/objects.h"

// The functions that a SavedModel of TensorFlow 2 holds besides its signatures.
namespace regraft::tf {

/// If the file lacks the signature, or has none at all, gives the graph the interface of a function of the saved object
/// instead, by adding a call of it. Throws if there is neither. False, and no change, where a signature is to be used.
bool call_saved_function(ModelFile& file, const Objects& objects, const std::optional<std::string>& signature,
                         const std::shared_ptr<const Dialect>& dialect, ir::Graph& graph);

/// Adds what the description of a layer says to the record. It is JSON, in Keras's terms.
using LayerReader = std::function<void(const SavedLayer&, TrainingRecord&)>;

/// For the interface that the graph has.
TrainingRecord read_training_record(const ModelFile& file, const Objects& objects, const ir::Graph& graph,
                                    const LayerReader& read_layer);

}  // namespace regraft::tf
