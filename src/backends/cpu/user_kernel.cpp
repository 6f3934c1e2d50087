#include "autodiff/user_kernel.h"

#include <cstring>
#include <utility>
#include <vector>

#include "backends/cpu/kernels.h"

namespace regraft::cpu {
namespace {

Kernel make_user_kernel(const KernelRequest& request) {
  std::vector<std::pair<DType, Shape>> operands;
  for (size_t i = 1; i < request.inputs.size(); ++i) operands.emplace_back(request.dtype(i), request.shape(i));
  return {[run = request.params<UserKernel>().run, operands, types = request.outputs](const Buffers& buffers) {
    std::vector<Array> arguments;
    for (const auto& [dtype, shape] : operands)
      arguments.push_back(Array::view(buffers.inputs[arguments.size() + 1], dtype, shape));
    const std::vector<Array> results = (*run)(arguments, types);
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].size() > 0) std::memcpy(buffers.outputs[i], results[i].data(), results[i].bytes());
    }
  }};
}

// The user's code is given 16-bit floats as they are.
constexpr KernelEntry kUserKernels[] = {{&user_kernel_op, make_user_kernel, true}};

}  // namespace

KernelTable user_kernels() { return kUserKernels; }

}  // namespace regraft::cpu
