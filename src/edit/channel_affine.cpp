#include "edit/channel_affine.h"

#include <algorithm>
#include <cmath>

#include "autodiff/gradient.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "regraft/graph.h"

namespace regraft {

ir::Node* sole_reader(Tensor tensor) {
  if (tensor->users().size() != 1 || ir::is_declared_output(tensor)) return nullptr;
  ir::Node* node = tensor->users()[0];
  if (node->output_count() == 0 || !node->control_inputs().empty() || !node->control_users().empty()) return nullptr;
  for (const Tensor output : node->outputs()) {
    if (output->index() > 0 && ir::is_used(output)) return nullptr;
  }
  return node->output().dtype() == tensor.dtype() && !node->output()->failure ? node : nullptr;
}

ir::Nodes fixed_sources(Tensor tensor) {
  ir::Nodes sources;
  for (ir::Nodes pending{&tensor->producer()}; !pending.empty();) {
    ir::Node& node = *pending.back();
    pending.pop_back();
    if (std::ranges::count(sources, &node) > 0) continue;
    const bool is_plain = node.def ? node.def->kind != OpKind::structural
                                   : is_kind(node, {NodeKind::add, NodeKind::subtract, NodeKind::multiply,
                                                    NodeKind::divide, NodeKind::reshape, NodeKind::weight_transform});
    constexpr size_t kMostSources = 64;
    if (!(node.cell || is_plain) || !node.control_inputs().empty() || sources.size() == kMostSources) return {};
    if (std::ranges::any_of(node.outputs(), is_differentiated_against)) return {};
    sources.push_back(&node);
    for (const Tensor input : node.inputs()) {
      if (input) pending.push_back(&input->producer());
    }
  }
  return sources;
}

Array fixed_value(Tensor tensor) {
  const std::shared_ptr<Cell>& cell = tensor->producer().cell;
  return cell ? cell->read() : tensor.graph().compile({tensor}, {})({})[0];
}

std::optional<ChannelAffine> ChannelAffine::after(Tensor start, int axis, Tensor bias) {
  if (!is_float(start.dtype()) || !sole_reader(start) || !start->type().dim(axis).is_static()) return {};
  ChannelAffine run(axis, start->type().dim(axis).size());
  // The bias of a Gemm may be a matrix, and run along the rows.
  const bool is_matrix = bias && bias.has_rank() && bias.rank() > 1;
  if (bias && !run.shift_by(is_matrix ? run.broadcast_vector_of(bias, start) : run.vector_of(bias), 1)) return {};
  for (Tensor x = start; sole_reader(x) && run.take(*sole_reader(x), x); x = run.result())
    run.nodes_.push_back(sole_reader(x));
  const bool is_finite = std::ranges::all_of(run.scale_, [](double value) { return std::isfinite(value); });
  return run.scales_channels_ && is_finite ? std::optional(std::move(run)) : std::nullopt;
}

Array ChannelAffine::aligned(const Values& values) const {
  Shape shape(result().rank() - axis_, 1);
  shape[0] = channels_;
  return {values, shape};
}

/// A value for each channel, if the operand is fixed and has one element, or one for each along its only long axis.
std::optional<ChannelAffine::Values> ChannelAffine::vector_of(Tensor operand) const {
  if (!operand || !operand->type().is_static() || !is_float(operand.dtype())) return {};
  const Shape shape = operand->type().static_shape();
  const int64_t count = element_count(shape);
  if (count == 0 || (count > 1 && (count != channels_ || std::ranges::max(shape) != count))) return {};
  if (fixed_sources(operand).empty()) return {};
  Values values = fixed_value(operand).to_doubles();
  values.resize(channels_, values[0]);
  return values;
}

/// As `vector_of`, for an operand that is broadcast against `x`.
std::optional<ChannelAffine::Values> ChannelAffine::broadcast_vector_of(Tensor operand, Tensor x) const {
  if (!operand || !operand->type().is_static() || operand.rank() > x.rank()) return {};
  const int axis = axis_ - (x.rank() - operand.rank());
  const Dim along_channels = axis < 0 ? 1 : operand->type().dim(axis);
  return along_channels == operand->type().element_count() ? vector_of(operand) : std::nullopt;
}

bool ChannelAffine::shift_by(const std::optional<Values>& values, double sign) {
  for (int64_t c = 0; values && c < channels_; ++c) shift_[c] += sign * (*values)[c];
  return values.has_value();
}

bool ChannelAffine::scale_by(const std::optional<Values>& values, double power) {
  for (int64_t c = 0; values && c < channels_; ++c) {
    const double factor = std::pow((*values)[c], power);
    scale_[c] *= factor;
    shift_[c] *= factor;
  }
  return values.has_value();
}

bool ChannelAffine::take(const ir::Node& node, Tensor x) {
  const std::optional<BatchNormLayer> norm = node.input(0) == x ? as_batch_norm(node) : std::nullopt;
  return norm ? norm->channel_axis == axis_ && take_batch_norm(*norm) : take_arithmetic(node, x);
}

bool ChannelAffine::take_batch_norm(const BatchNormLayer& norm) {
  const auto scale = norm.scale ? vector_of(norm.scale) : Values(channels_, 1);
  const auto offset = norm.offset ? vector_of(norm.offset) : Values(channels_, 0);
  const auto mean = vector_of(norm.mean);
  auto variance = vector_of(norm.variance);
  if (!scale || !offset || !mean || !variance) return false;
  for (double& value : *variance) value += norm.epsilon;
  scales_channels_ = true;
  return shift_by(mean, -1) && scale_by(variance, -0.5) && scale_by(scale, 1) && shift_by(offset, 1);
}

bool ChannelAffine::take_arithmetic(const ir::Node& node, Tensor x) {
  if (node.inputs().size() != 2) return false;
  const bool is_first = node.input(0) == x;
  const Tensor other = node.input(is_first ? 1 : 0);
  const NodeKind kind = kind_of(node);
  if (kind == NodeKind::add_to_first_channels || kind == NodeKind::add_to_last_channels)
    return is_first && axis_ == (kind == NodeKind::add_to_first_channels ? 1 : x.rank() - 1) &&
           shift_by(vector_of(other), 1);
  if (kind == NodeKind::add) return shift_by(broadcast_vector_of(other, x), 1);
  if (kind == NodeKind::subtract) return is_first && shift_by(broadcast_vector_of(other, x), -1);
  const bool divides = is_first && kind == NodeKind::divide;
  if (!divides && kind != NodeKind::multiply) return false;
  if (!scale_by(broadcast_vector_of(other, x), divides ? -1 : 1)) return false;
  scales_channels_ |= other->type().element_count() == channels_;
  return true;
}

}  // namespace regraft
