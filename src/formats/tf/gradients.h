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

/// The name of the function that a `_gradient_op_type` asks for, and its part of the object graph. That is null if the
/// file lacks either, as it does once frozen.
std::pair<std::string, const proto::SavedConcreteFunction*> find_registered_gradient(const proto::MetaGraphDef& file,
                                                                                     const std::string& op_type);

/// What stands for an object in a function: a tensor, by the name that it was traced with, or an argument, counting the
/// last as 1. Neither, if nothing does.
struct Capture {
  std::string tensor = {};
  int64_t from_end = 0;
};
Capture find_capture(const proto::MetaGraphDef& file, int id, const std::string& function);

/// Makes each such derivative in a function a region of an IdentityN; see `identity_n` in lower/derivatives.h.
void attach_custom_gradients(const proto::MetaGraphDef& file, const std::shared_ptr<const Dialect>& dialect,
                             const std::string& name, ir::Graph& function, const FunctionImporter& import_function);

}  // namespace regraft::tf
