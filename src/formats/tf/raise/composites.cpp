// The composites that TensorFlow has an op for. The others are decomposed.
#include <algorithm>

#include "formats/images.h"
#include "formats/tf/raise/table.h"
#include "passes/patterns.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor along_last_axis(const CoreNode& n, const char* op) {
  const int axis = n.params<OnAxis>().axis;
  const Tensor x = moveaxis(n.input(0), axis, -1);
  return moveaxis(standard(op, {x}, x->type()), -1, axis);
}

Tensor raise_resize(const CoreNode& n) {
  return resize_as_image(n, [](bool is_nearest, const Tensors& inputs, const Type& type, const Attributes& attrs) {
    return standard(is_nearest ? "ResizeNearestNeighbor" : "ResizeBilinear", inputs, type, attrs);
  });
}

bool is_stored_statistic(Tensor x) {
  while (x->producer().def->kind == OpKind::view) x = x->producer().input(0);
  return x->producer().role == ir::Role::state || x->producer().role == ir::Role::constant;
}

constexpr Raising kCompositeRaisings[] = {
    {&softmax_op, [](const CoreNode& n) { return along_last_axis(n, "Softmax"); }},
    {&log_softmax_op, [](const CoreNode& n) { return along_last_axis(n, "LogSoftmax"); }},
    {&resize_op, raise_resize},
    {&softplus_op, "Softplus"},
};

}  // namespace

Tensors fuse_batch_normalization(const ir::Node& node) {
  const bool is_image = node.def->kind == OpKind::elementwise && node.output().has_rank() && node.output().rank() == 4;
  const auto norm =
      is_image && node.output().dtype() == DType::float32 ? match_batch_normalization(node, 3) : std::nullopt;
  // TensorFlow's derivative of the op passes nothing to the mean and the variance.
  if (!norm || !is_stored_statistic(norm->inputs[3]) || !is_stored_statistic(norm->inputs[4])) return {};
  // With oneDNN, TensorFlow fuses these activations with the op and a convolution, and then has no kernel for that.
  const ir::Nodes& readers = node.output()->users();
  if (readers.size() == 1 && (readers[0]->is(tanh_op) || readers[0]->is(sigmoid_op))) return {};
  const Attributes attrs{{"U", DType::float32}, {"epsilon", norm->epsilon}, {"is_training", false}};
  return {standard("FusedBatchNormV3", norm->inputs, node.output()->type(), attrs)};
}

Raisings composite_raisings() { return kCompositeRaisings; }

}  // namespace regraft::tf
