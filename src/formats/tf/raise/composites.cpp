// The composites that TensorFlow has an op for. The others are decomposed.
#include <algorithm>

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

/// Which of TensorFlow's flags for placing pixels is set, if any; nothing if no flag gives the same places.
std::optional<Attributes> alignment_attributes(const Resize& how) {
  const bool nearest = how.method == Interpolation::nearest;
  const auto is = [&](Alignment alignment, Rounding rounding) {
    return how.alignment == alignment && (!nearest || how.rounding == rounding);
  };
  if (is(Alignment::asymmetric, Rounding::down)) return Attributes{};
  if (is(Alignment::corners, Rounding::half_up)) return Attributes{{"align_corners", true}};
  if (is(nearest ? Alignment::half_pixel_unshifted : Alignment::half_pixel, Rounding::down)) {
    return Attributes{{"half_pixel_centers", true}};
  }
  return std::nullopt;
}

/// Whether TensorFlow, which multiplies by the ratio of the sizes, finds the same positions on this axis.
bool scales_alike(const CoreNode& n, size_t slot) {
  const Resize& how = n.params<Resize>();
  const Dim& input = n.input(0)->type().dim(how.axes[slot]);
  const Dim& output = n.type().dim(how.axes[slot]);
  if (n.count() > 2) {
    if (!n.input(2)->known()) return false;
    const double scale = n.input(2)->known().to_doubles()[slot];
    // The output's size is rounded down from this, so a whole scale is exact.
    if (scale != 1 && scale != 2 && scale != 4 && scale != 8) return false;
    return compatible(input * static_cast<int64_t>(scale), output);
  }
  // A nearest pixel can depend on the last bit of its position, which dividing by a power of two leaves alone.
  if (!how.divide_by_scale || how.method != Interpolation::nearest) return true;
  return how.alignment != Alignment::corners &&
         std::ranges::any_of(Shape{1, 2, 4, 8}, [&](int64_t scale) { return input * scale == output; });
}

Tensor raise_resize(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Resize& how = n.params<Resize>();
  const std::optional<Attributes> attrs = alignment_attributes(how);
  // TensorFlow's cubic weights come from a table, and it interpolates only in float32.
  const bool is_plain = how.method != Interpolation::cubic && !how.antialias && how.positions_per_pixel == 0;
  if (!attrs || !is_plain || x.rank() != 4 || x.dtype() != DType::float32) return {};

  Axes resized;
  Shape slots;
  for (size_t slot = 0; slot < how.axes.size(); ++slot) {
    if (!scales_alike(n, slot)) return {};
    const int64_t axis = how.axes[slot];
    if (x->type().dim(axis) == n.type().dim(axis)) continue;
    resized.push_back(axis);
    slots.push_back(static_cast<int64_t>(slot));
  }
  if (resized != Axes{1, 2} && resized != Axes{2, 3}) return {};
  const Axes order{0, resized[0], resized[1], resized[0] == 1 ? 3 : 1};
  Dims dims;
  for (const int64_t axis : order) dims.push_back(n.type().dim(axis));
  const char* op = how.method == Interpolation::nearest ? "ResizeNearestNeighbor" : "ResizeBilinear";
  const Tensors inputs{transpose(x, order), narrow(take(n.input(1), Array(slots)))};
  return transpose(standard(op, inputs, {x.dtype(), dims}, *attrs), inverse_permutation(order));
}

/// A plain LSTM is one BlockLSTM. TensorFlow has no op for a whole layer of any other cell.
Tensors raise_recurrent(const CoreNode& n) {
  const Recurrent& how = n.params<Recurrent>();
  const Tensor x = n.input(0);
  const Recurrent plain{.cell = RecurrentCell::lstm, .reverse = how.reverse, .has_peepholes = how.has_peepholes};
  if (how != plain || x.dtype() != DType::float32) return {};

  const Tensor hidden = n.input(5);
  const Tensor memory = n.input(6);
  const Tensor units = dim_of(n.input(2), 1);
  const auto gate = [&](Tensor rows, int index) { return slice(rows, {index * units}, {(index + 1) * units}, {0}); };
  // Its gates are the input, the candidate, the forget gate and the output.
  const auto reordered = [&](Tensor rows) {
    return concatenate({gate(rows, 0), gate(rows, 3), gate(rows, 2), gate(rows, 1)});
  };
  const auto peephole = [&](int index) {
    return how.has_peepholes ? gate(n.input(7), index) : full(n.graph(), {units}, 0, x.dtype());
  };
  const auto in_order = [&](Tensor steps) { return how.reverse ? flip(steps, {0}) : steps; };
  const Tensors inputs{dim_of(x, 0),
                       in_order(x),
                       memory,
                       hidden,
                       transpose(reordered(concatenate({n.input(1), n.input(2)}, 1)), {1, 0}),
                       peephole(0),
                       peephole(2),
                       peephole(1),
                       reordered(n.input(3) + n.input(4))};
  const Attributes attrs{
      {"T", x.dtype()}, {"forget_bias", 0.0}, {"cell_clip", -1.0}, {"use_peephole", how.has_peepholes}};
  const Tensors outputs = standard_node(n.graph(), "BlockLSTM", inputs, attrs, Types(7, n.type()));
  // Without steps, the last state is the first.
  const auto last = [&](Tensor first, Tensor steps) {
    return take(concatenate({expand_dims(first, {0}), slice(steps, {-1}, {kPastEnd}, {0})}), -1);
  };
  return {in_order(outputs[6]), last(hidden, outputs[6]), last(memory, outputs[1])};
}

bool is_stored_statistic(Tensor x) {
  while (x->producer().def->kind == OpKind::view) x = x->producer().input(0);
  return x->producer().role == ir::Role::state || x->producer().role == ir::Role::constant;
}

constexpr Raising kCompositeRaisings[] = {
    {&softmax_op, [](const CoreNode& n) { return along_last_axis(n, "Softmax"); }},
    {&log_softmax_op, [](const CoreNode& n) { return along_last_axis(n, "LogSoftmax"); }},
    {&resize_op, raise_resize},
    {&recurrent_op, raise_recurrent},
    {&softplus_op, "Softplus"},
};

}  // namespace

Tensors fuse_batch_normalization(const ir::Node& node) {
  const bool is_image = node.def->kind == OpKind::elementwise && node.output().rank() == 4;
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
