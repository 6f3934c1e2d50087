#pragma once

#include <vector>

#include "runtime/backend.h"

namespace regraft {

/// The kernel for a request; one that does nothing if every output is empty.
Kernel kernel_for(const Backend& backend, const KernelRequest& request);

/// Calls a kernel outside a memory plan, on outputs that the caller has allocated.
void call_kernel(const Kernel& kernel, const std::vector<Array>& inputs, std::vector<Array>& outputs);

/// Runs an op whose sizes are only known at run time. It keeps the kernel for as long as they stay the same.
class DynamicCall {
 public:
  /// Output 0 takes over the memory of input `donor`, if there is one and nothing else holds it.
  std::vector<Array> operator()(const Backend& backend, const OpDef& op, const Params& params,
                                const std::vector<Array>& inputs, int donor = -1);

 private:
  bool is_set_up_for(const std::vector<Array>& inputs) const;
  void set_up(const Backend& backend, const OpDef& op, const Params& params, const std::vector<Array>& inputs);

  /// The shape of each input, with the elements of the shape operands.
  std::vector<std::pair<Shape, Array>> key_;
  std::vector<std::pair<DType, Shape>> outputs_;
  Kernel kernel_;
};

}  // namespace regraft
