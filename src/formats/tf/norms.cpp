#include "formats/tf/norms.h"

#include <algorithm>

#include "formats/tf/lower/table.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/record.h"
#include "nn/all.h"
#include "nn/normalization.h"

namespace regraft::tf {
namespace {

using namespace ops;

constexpr double kKerasMomentum = 0.99;

bool is_fused(const ir::Node& node) {
  return is_op(node, {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}) && node.inputs().size() == 5;
}

/// The first and the last operand of the node that makes the tensor, or nulls if it is of another op.
std::pair<Tensor, Tensor> operands(Tensor result, std::initializer_list<std::string_view> ops) {
  if (result && is_op(result->producer(), "Cast") && result->producer().inputs().size() == 1)
    result = result->producer().input(0);
  if (!result || !is_op(result->producer(), ops) || result->producer().inputs().empty()) return {};
  return {result->producer().inputs().front(), result->producer().inputs().back()};
}

/// `x * slope + (offset - mean * slope)`, where `slope = rsqrt(variance + epsilon) * scale`.
std::optional<BatchNorm> spelt_out_at(const ir::Node& sum) {
  if (!is_op(sum, {"Add", "AddV2"}) || sum.inputs().size() != 2) return std::nullopt;
  const auto [x, slope] = operands(sum.input(0), {"Mul"});
  const auto [offset, subtracted] = operands(sum.input(1), {"Sub"});
  auto [mean, same_slope] = operands(offset ? subtracted : sum.input(1), {"Mul"});
  if (!offset) mean = operands(mean, {"Neg"}).first;
  const auto [factor, scale] = operands(slope, {"Mul"});
  const auto [variance, epsilon] = operands(operands(scale ? factor : slope, {"Rsqrt"}).first, {"Add", "AddV2"});
  if (!mean || !variance || operands(slope, {"Mul", "Rsqrt"}) != operands(same_slope, {"Mul", "Rsqrt"}))
    return std::nullopt;
  return BatchNorm{x, scale, offset, mean, variance, epsilon};
}

/// The stored tensor of the same layer that is called `part`, where `mean` is its moving mean.
std::shared_ptr<Cell> beside(const ir::Node& mean, std::string_view part) {
  constexpr std::string_view kMean = "moving_mean";
  std::string name = mean.name();
  const size_t at = name.rfind(kMean);
  const ir::Node* node =
      at == std::string::npos ? nullptr : mean.graph().find_node(name.replace(at, kMean.size(), part));
  return node ? node->cell : nullptr;
}

bool is_statistic(Tensor read) {
  const ir::Node* variable = variable_behind(read);
  return variable && variable->role == ir::Role::state && variable->output().rank() >= 1;
}

/// One norm, with its operands lowered.
class NormLowering {
 public:
  NormLowering(const ir::Node& node, const BatchNorm& norm, Lowerer& lowerer) : node_(node), lowerer_(lowerer) {
    const auto lowered = [&](Tensor source) { return source ? lowerer.lowered(source) : Tensor(); };
    norm_ = {lowered(norm.x),    lowered(norm.scale),    lowered(norm.offset),
             lowered(norm.mean), lowered(norm.variance), lowered(norm.epsilon)};
  }

  Tensors lower() {
    const bool is_frozen = is_frozen_norm(lowerer_, {norm_.scale, norm_.offset}, norm_.mean);
    const bool reads_statistics = is_statistic(norm_.mean) && is_statistic(norm_.variance);
    const bool is_for_inference = norm_.epsilon ? reads_statistics : !is_fused_for_training(node_);
    if (is_for_inference) return lowerer_.training() && !is_frozen ? by_batch() : Tensors();
    return is_frozen && (reads_statistics || read_statistics()) ? by_statistics() : Tensors();
  }

 private:
  bool read_statistics() {
    const auto& known = lowerer_.mode()->frozen_statistics;
    for (const Tensor weight : {norm_.scale, norm_.offset}) {
      const ir::Node* variable = weight ? variable_behind(weight) : nullptr;
      const auto found = variable ? known.find(variable->cell.get()) : known.end();
      if (found == known.end()) continue;
      const auto read = [&](const std::shared_ptr<Cell>& cell) {
        const CursorScope outermost(lowerer_.graph(), {});
        return emit_stored(lowerer_.graph(), cell, ir::Role::state);
      };
      norm_.mean = cast(reshape(read(found->second.mean), shape_of(weight)), weight.dtype());
      norm_.variance = cast(reshape(read(found->second.variance), shape_of(weight)), weight.dtype());
      return true;
    }
    return false;
  }

  Tensors fused(bool is_training) const {
    ir::Node changed(node_.graph(), node_, node_.id());
    changed.attrs["is_training"] = is_training;
    changed.attrs["exponential_avg_factor"] = 1.0;
    const Tensors inputs{norm_.x, norm_.scale, norm_.offset, norm_.mean, norm_.variance};
    return find_lowering(node_.op)->lower(TfNode(changed, inputs, lowerer_));
  }

  Tensor scaled_and_shifted(Tensor y) const {
    return to_tensor(lowerer_.graph(), scale_and_shift(y, norm_.scale, norm_.offset), norm_.x.dtype());
  }

  Tensors by_statistics() const {
    if (!norm_.epsilon) return fused(false);
    return {scaled_and_shifted((norm_.x - norm_.mean) / sqrt(norm_.variance + norm_.epsilon))};
  }

  Tensors by_batch() const {
    if (!norm_.epsilon) {
      Tensors outputs = fused(true);
      move(outputs[1], outputs[2]);
      return outputs;
    }
    const Tensor x = to_tensor(lowerer_.graph(), norm_.x, promote(norm_.x.dtype(), norm_.mean.dtype()));
    const int missing = x.rank() - norm_.mean.rank();
    if (norm_.epsilon->known().size() != 1 || missing < 0) return {};
    // The statistics are taken over the axes that they are broadcast along.
    Axes axes = axis_range(0, missing);
    for (int axis = missing; axis < x.rank(); ++axis) {
      if (norm_.mean->type().dim(axis - missing) == 1 && (axis == 0 || x->type().dim(axis) != 1)) axes.push_back(axis);
    }
    if (axes.empty()) return {};
    move(mean(x, axes), var(x, axes));
    return {scaled_and_shifted(standardize(x, axes, norm_.epsilon->known().to_doubles()[0]))};
  }

  void move(Tensor batch_mean, Tensor batch_variance) const {
    const ir::Node* variable = variable_behind(norm_.mean);
    if (!variable || lowerer_.mode()->updated_by_file.contains(variable->cell.get())) return;
    const auto& momenta = lowerer_.mode()->momenta;
    double momentum = 1 - attribute_or(node_, "exponential_avg_factor", 1.0);
    if (momenta.contains(variable->cell.get())) {
      momentum = momenta.at(variable->cell.get());
    } else if (momentum == 0) {
      momentum = kKerasMomentum;
      lowerer_.note(text("{} does not hold the momentum of its batch normalisation, so that is Keras's default, {}",
                         node_.dialect->file(), kKerasMomentum));
    }
    move_statistic(norm_.mean, batch_mean, momentum);
    move_statistic(norm_.variance, batch_variance, momentum);
  }

  const ir::Node& node_;
  Lowerer& lowerer_;
  BatchNorm norm_;
};

}  // namespace

std::optional<BatchNorm> batch_norm_at(const ir::Node& node) {
  if (!is_fused(node)) return spelt_out_at(node);
  return BatchNorm{node.input(0), node.input(1), node.input(2), node.input(3), node.input(4), {}};
}

bool is_fused_for_training(const ir::Node& node) { return is_fused(node) && attribute_or(node, "is_training", true); }

void describe_norms(const ir::Graph& graph, TrainingMode& mode) {
  for (const ir::Node* node : graph.nodes()) {
    if (!node->cell || !node_def_of(*node)) continue;
    if (const auto& record = model_of(*node).training) {
      const auto momentum = record->momenta.find(node_def_of(*node)->name());
      if (momentum != record->momenta.end()) mode.momenta[node->cell.get()] = momentum->second;
    }
    // Keras, tf.layers and Slim agree on these names.
    const std::shared_ptr<Cell> variance = beside(*node, "moving_variance");
    if (!variance) continue;
    const Cell* weights[] = {beside(*node, "gamma").get(), beside(*node, "beta").get()};
    if (std::ranges::any_of(weights, [&](const Cell* weight) { return mode.trained.contains(weight); })) continue;
    for (const Cell* weight : weights) {
      if (weight) mode.frozen_statistics[weight] = {node->cell, variance};
    }
  }
}

Tensors lower_norm_for_training(const ir::Node& node, Lowerer& lowerer) {
  const std::optional<BatchNorm> norm = batch_norm_at(node);
  return norm ? NormLowering(node, *norm, lowerer).lower() : Tensors();
}

}  // namespace regraft::tf
