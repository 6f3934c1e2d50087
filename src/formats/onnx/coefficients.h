#pragma once

#include <optional>
#include <string_view>

#include "ir/graph.h"

// The ops of ai.onnx.ml have their coefficients as attributes. To be trained, each becomes a stored tensor, which its
// node reads as a further input until it is saved.
namespace regraft::onnx {

bool is_classical(const ir::Node& node, std::string_view op);

/// Whether it is a linear model, an SVM or a tree ensemble.
bool is_estimator(const ir::Node& node);

/// The input that stands for such an attribute.
size_t slot_of_coefficients(const ir::Node& node, std::string_view attribute);
/// The value of a list of floats, or of a tensor, which may have `_as_tensor` after the name. Null if there is none.
Array floats_among(const Attributes& attrs, std::string_view attribute);

/// Whether the file gave a tree classifier no negative weight, which makes a lone score a probability.
bool has_only_positive_votes(const ir::Node& node);

void lift_coefficients(ir::Graph& graph);
/// Whether the node is of another domain, or can be written as itself. With `has_step`, weights must stay tensors.
bool can_stay_classical(const ir::Node& node, bool has_step);
/// Makes attributes of them again, in a copy that is about to be written.
void embed_coefficients(ir::Graph& prepared);

}  // namespace regraft::onnx
