#pragma once

#include <utility>
#include <vector>

#include "ir/graph.h"

// PyTorch's exporters store equal tensors once, whether or not the model tied them, store a tied matrix twice if one of
// its layers transposes it, and leave out a bias of zeros. None of that matters to inference, and all of it to
// training.
namespace regraft::onnx {

/// Gives each parameter and buffer of the model one stored tensor, no more and no less.
void restore_parameters(ir::Graph& graph);

/// The tensors that this added, each with the one that the file merges it with. With null, those that it may have made
/// weights: such an original, which was a statistic too, a bias of zeros, or a parameter of one element.
std::vector<std::pair<Tensor, Tensor>> restored_parameters(const ir::Graph& graph);

/// The matrices that this made transposes of others.
Tensors tied_transposes(const ir::Graph& graph);
/// Makes one of those a weight of its own, as its file has it.
void untie(Tensor transpose);

/// Undoes that in a copy that is about to be written, wherever the values still allow. If the file is to have a step,
/// which assigns to its tensors, they stay as they are.
void store_as_exported(ir::Graph& prepared, bool has_step);

}  // namespace regraft::onnx
