#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"

// The node that `ops::kernel` adds.
namespace regraft {

/// Inputs: a vector with the rank and then the sizes of each output, and then the user's own. It has no derivative: a
/// rule is put around it, as around any node whose gradient is overridden.
extern const OpDef user_kernel_op;

struct UserKernel {
  std::string name;
  /// Checks its results, which have the types that it is told.
  std::shared_ptr<const std::function<std::vector<Array>(const std::vector<Array>&, const Types&)>> run;
  std::vector<DType> dtypes;
  bool operator==(const UserKernel&) const = default;
  Attributes describe() const { return {{"name", name}}; }
};

/// Throws if a lowered graph needs a kernel, which no file can hold.
void refuse_user_kernels(const ir::Graph& lowered);

}  // namespace regraft
