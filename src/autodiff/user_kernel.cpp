#include "autodiff/user_kernel.h"

#include "ir/order.h"
#include "regraft/message.h"

namespace regraft {
namespace {

Types infer_user_kernel(const InferArgs& op) {
  Types types;
  for (const DType dtype : op.params<UserKernel>().dtypes) types.push_back({dtype});
  if (!op.input(0).is_static()) return types;  // Some rank is not known yet.
  const Dims sizes = op.sizes(0);
  auto next = sizes.begin();
  for (Type& type : types) {
    const int64_t rank = (next++)->size();
    type.shape = Dims(next, next + rank);
    next += rank;
  }
  return types;
}

}  // namespace

constinit const OpDef user_kernel_op{
    .name = "kernel",
    .infer = infer_user_kernel,
    .vjp = [](const VjpArgs& op) -> Tensors {
      unsupported("a derivative passes through the kernel {}, which was given no gradient",
                  quote(op.params<UserKernel>().name));
    },
    .shape_operands = {0},
};

void refuse_user_kernels(const ir::Graph& lowered) {
  for (const ir::Node* node : ir::live_nodes(lowered)) {
    for (const ir::Region& region : node->regions) refuse_user_kernels(*region.graph);
    if (!node->is(user_kernel_op)) continue;
    unsupported("{}: the kernel {} is code, which no file can hold; build it from regraft's ops to save it",
                node->describe(), quote(node->params.as<UserKernel>().name));
  }
}

}  // namespace regraft
