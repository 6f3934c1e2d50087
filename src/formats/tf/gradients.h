#pragma once

#include <functional>
#include <memory>
#include <string>

#include "formats/tf/schema/model.pb.h"
#include "ir/graph.h"

// The derivatives that a file defines itself: `tf.custom_gradient` in a SavedModel, and the `grad_func` of a Defun.
namespace regraft::tf {

/// Null for a function that the file lacks.
using FunctionImporter = std::function<std::shared_ptr<ir::Graph>(const std::string& name)>;

/// Makes each such derivative in a function a region of an IdentityN; see `identity_n` in lower/derivatives.h.
void attach_custom_gradients(const proto::MetaGraphDef& file, const std::shared_ptr<const Dialect>& dialect,
                             const std::string& name, ir::Graph& function, const FunctionImporter& import_function);

}  // namespace regraft::tf
