// Which weights and activations become integers.
#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_set>

#include "ir/order.h"
#include "nn/qdq.h"
#include "ops/all.h"
#include "ops/families.h"
#include "passes/patterns.h"
#include "quantize/levels.h"
#include "quantize/schemes.h"

namespace regraft::quantization {
namespace {

using namespace ops;

/// Of weights that no integer kernel would read.
constexpr int64_t kLeastRoundedSize = 1024;
/// Leaves an int32 room for the sum that is added to a bias.
constexpr double kLargestBiasLevel = 1 << 30;

bool is_lookup(const ir::Node& node) {
  return node.is(take_op) && node.params.as<OnAxis>().axis == 0 && stored_value(node.input(0)).rank() == 2;
}

/// The axis along which an operand gets its scales, if it is a weight to be rounded.
std::optional<int> scaled_axis(const ir::Node& node, size_t slot) {
  const Array weights = stored_value(node.input(slot));
  if (weights.dtype() != DType::float32 || weights.rank() < 2) return {};
  if (!std::ranges::all_of(weights.values<float>(), [](float weight) { return std::isfinite(weight); })) return {};
  if (const std::optional<ChannelAxes> axes = channels_of(node); axes && slot == 1) return axes->of_weights;
  if (weights.size() < kLeastRoundedSize) return {};
  if (is_lookup(node)) return 0;
  if (node.is(conv_input_grad_op)) return 1;
  if (node.is(matmul_op)) {
    const auto [transpose_a, transpose_b] = node.params.as<Matmul>();
    return weights.rank() - ((slot == 0 ? transpose_a : !transpose_b) ? 1 : 2);
  }
  // The weights of a recurrent layer or of a loop.
  const bool is_layer = !node.regions.empty() || node.def->decompose;
  if (!is_layer || node.input(slot)->producer().role != ir::Role::weight) return {};
  return static_cast<int>(std::ranges::max_element(weights.shape()) - weights.shape().begin());
}

bool is_weighted_layer(const ir::Node& node) { return channels_of(node) && scaled_axis(node, 1); }

/// Whether the op's result lies on the grid of its first operand.
bool keeps_grid(const ir::Node& node) {
  if (node.is(pad_op)) return number_in(node.input(3)) == 0;
  return node.def->kind == OpKind::view || node.is(transpose_op) || node.is(slice_op) || node.is(max_pool_op);
}

/// Whether runtimes have an integer kernel for the op, with a new grid for its result.
bool joins_grids(const ir::Node& node) {
  return is_among(node, {&add_op, &multiply_op, &sigmoid_op, &tanh_op, &concatenate_op, &avg_pool_op, &mean_op});
}

/// TFLite's integer kernels of a sigmoid and a tanh have one grid each. That is worth a bit of precision, but no more.
Grid grid_for_kernel(const ir::Node& node, Grid best) {
  const Grid fixed = node.is(sigmoid_op) ? Grid{1.0F / 256, 0} : node.is(tanh_op) ? Grid{1.0F / 128, 128} : best;
  return fixed.scale <= 2 * best.scale ? fixed : best;
}

/// The addition of a product's bias, or null.
const ir::Node* bias_after(const ir::Node& product) {
  const ir::Node* sum = only_reader(product.output());
  const bool adds_bias = sum && sum->is(add_op) && per_channel(sum->input(sum->input(0) == product.output()), product);
  return adds_bias ? sum : nullptr;
}

/// Integer kernels clamp their results for free.
Tensor after_clamping(Tensor x) {
  for (const ir::Node* next = only_reader(x); next; next = only_reader(x)) {
    if (!next->is(relu_op) && !(next->is(clip_op) && number_in(next->input(1)) && number_in(next->input(2)))) break;
    x = next->output();
  }
  return x;
}

/// Where activations are rounded.
struct Placement {
  struct Point {
    /// The node that its error is put down to.
    const ir::Node* owner;
    /// The tensor whose values decide the grid.
    Tensor measured;
  };

  /// For all their readers. Any other input of a product is rounded for that product alone.
  std::unordered_map<Tensor, Point> results;
  ir::Nodes products;
  /// The results of the last dense layers, which only some runtimes have to round.
  std::unordered_set<Tensor> heads;

  Tensor measured(Tensor x) const { return results.contains(x) ? results.at(x).measured : x; }
};

/// Those that no other follows.
ir::Nodes last_of(ir::Nodes products) {
  ir::Nodes sources;
  for (const ir::Node* product : products) sources.push_back(&product->input(0)->producer());
  sources = ir::ancestors(sources);
  const std::unordered_set<const ir::Node*> inner(sources.begin(), sources.end());
  std::erase_if(products, [&](const ir::Node* product) { return inner.contains(product); });
  return products;
}

std::unordered_set<Tensor> find_heads(const ir::Nodes& last_products) {
  std::unordered_set<Tensor> heads;
  for (const ir::Node* product : last_products) {
    if (!product->is(matmul_op) || product->output().rank() != 2) continue;
    const ir::Node* sum = bias_after(*product);
    heads.insert(after_clamping((sum ? sum : product)->output()));
  }
  return heads;
}

/// A convolution has an integer kernel only if its result is rounded, and a matrix product needs no such thing. The ops
/// between one and the next product stay on integers too, where they can.
Placement place_roundings(const ir::Nodes& nodes, const std::function<bool(const ir::Node&)>& is_kept) {
  Placement placement;
  auto& results = placement.results;
  const auto is_rounded = [&](Tensor x) { return results.contains(x); };
  Tensors in_order;
  for (ir::Node* node : nodes) {
    if (node->output_count() != 1 || !is_single_precision(node->output()) || is_kept(*node)) continue;
    Tensor result = node->output();
    if (is_weighted_layer(*node)) {
      placement.products.push_back(node);
      if (node->is(matmul_op)) continue;
      if (const ir::Node* sum = bias_after(*node)) result = sum->output();
    } else if (keeps_grid(*node) && is_rounded(node->input(0))) {
      results[in_order.emplace_back(result)] = {node, placement.measured(node->input(0))};
      continue;
    } else if (!joins_grids(*node) || !std::ranges::all_of(node->inputs(), is_rounded)) {
      continue;
    }
    result = after_clamping(result);
    results[in_order.emplace_back(result)] = {node, result};
  }

  const ir::Nodes last = last_of(placement.products);
  std::unordered_set<Tensor> needed;
  for (const ir::Node* product : placement.products) needed.insert(product->input(0));
  std::ranges::reverse(in_order);
  for (const Tensor result : in_order) {
    const ir::Node& owner = *results.at(result).owner;
    // What a last transposed convolution gives, such as a picture or a mask, would lose too much.
    const bool is_inner = owner.is(conv_input_grad_op) && std::ranges::count(last, &owner) == 0;
    if (owner.is(conv_op) || is_inner || needed.contains(result)) {
      needed.insert(owner.inputs().begin(), owner.inputs().end());
      // Parts that are rounded to the grid of the whole are only copied.
      for (const Tensor part : owner.is(concatenate_op) ? owner.inputs() : Tensors()) {
        if (only_reader(part) == &owner && placement.measured(part) == part)
          results.at(part).measured = placement.measured(result);
      }
    } else {
      results.erase(result);
    }
  }
  placement.heads = find_heads(last);
  return placement;
}

/// The axis of a product's input that it sums over.
int input_axis(const ir::Node& product) {
  if (!product.is(matmul_op)) return 1;
  return product.input(0).rank() - (product.params.as<Matmul>().transpose_a ? 2 : 1);
}

struct Calibration {
  std::unordered_map<Tensor, Grid> grids;
  /// Of the heads. These cut nothing off, since the largest scores matter most.
  std::unordered_map<Tensor, Grid> ranges;
  /// Of the input of each product.
  std::unordered_map<const ir::Node*, ChannelMeans> means;
};

/// Builds one copy.
class IntegerCopy {
 public:
  IntegerCopy(Rebuild& copy, int bits, const Calibration& calibration, Placement placement)
      : copy_(copy), bits_(bits), calibration_(calibration), placement_(std::move(placement)) {}

  void add(const ir::Node& node, bool is_kept) {
    if (const auto bias = biases_.find(&node); bias != biases_.end()) {
      copy_.copy(node, bias->second);
    } else if (is_kept) {
      copy_.copy(node, copy_.inputs_of(node));
    } else if (is_lookup(node) && scaled_axis(node, 0)) {
      add_lookup(node);
    } else if (std::ranges::count(placement_.products, &node) > 0) {
      add_integer_product(node);
    } else {
      Tensors inputs = copy_.inputs_of(node);
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (const std::optional<int> axis = scaled_axis(node, i)) inputs[i] = weights_of(node, i, *axis);
      }
      copy_.copy(node, inputs);
    }
    const auto point = node.output_count() == 1 ? placement_.results.find(node.output()) : placement_.results.end();
    if (point != placement_.results.end()) copy_.set(node.output(), rounded(*point->second.owner, node.output()));
    if (node.output_count() == 1 && placement_.heads.contains(node.output())) mark_range(node.output());
  }

 private:
  struct Stored {
    Tensor levels;
    Tensor scale;
    Tensor zero_point;
  };

  Stored store(Tensor weights, const Levels& parts) const {
    const std::string name = weights->label.empty() ? "weights" : weights->label;
    return {copy_.store(parts.levels, name + "/levels"), copy_.store(parts.scale, name + "/scale"),
            parts.zero_point ? copy_.store(parts.zero_point, name + "/zero_point") : Tensor()};
  }

  /// Those that several nodes read are stored once.
  const Stored& channels_of_shared(Tensor weights, int axis) {
    Stored& stored = shared_[weights][axis];
    if (!stored.levels) stored = store(weights, round_channels(stored_value(weights), axis));
    return stored;
  }

  Tensor rounded(const ir::Node& owner, Tensor x) {
    Tensor& result = rounded_[x];
    if (result) return result;
    const Grid& grid = calibration_.grids.at(placement_.measured(x));
    const Tensor scale = constant(copy_.graph(), Array::scalar(grid.scale));
    const Tensor zero_point = constant(copy_.graph(), Array::scalar(grid.zero_point));
    return result = copy_.gated(owner, copy_[x], quantize_dequantize(copy_[x], scale, zero_point));
  }

  /// A layer that is last only because later ones are kept has no range.
  void mark_range(Tensor x) {
    const auto range = calibration_.ranges.find(x);
    if (range == calibration_.ranges.end()) return;
    copy_.set(x, quantizable(copy_[x], constant(copy_.graph(), Array::scalar(range->second.scale)),
                             constant(copy_.graph(), Array::scalar(range->second.zero_point))));
  }

  /// Only the rows that are picked become floats.
  void add_lookup(const ir::Node& node) {
    const Stored& table = channels_of_shared(node.input(0), 0);
    const Tensor ids = copy_[node.input(1)];
    const Tensor rows = cast(take(table.levels, ids), DType::float32);
    const Tensor scaled = rows * expand_dims(take(table.scale, ids), {-1});
    copy_.set(node.output(), copy_.gated(node, take(copy_[node.input(0)], ids), scaled));
  }

  bool takes_blocks(const ir::Node& node, size_t slot, int axis) const {
    if (bits_ != 4 || slot != 1 || !channels_of(node) || node.is(conv_input_grad_op)) return false;
    const Tensor weights = node.input(1);
    const Array value = stored_value(weights);
    const bool is_table = std::ranges::any_of(weights->users(), [](const ir::Node* user) { return user->is(take_op); });
    return !is_table && value.shape()[axis] % 2 == 0 && value.size() / value.shape()[axis] >= kBlockRows;
  }

  Tensor weights_of(const ir::Node& node, size_t slot, int axis) {
    const Tensor weights = node.input(slot);
    if (!takes_blocks(node, slot, axis)) {
      const Stored& stored = channels_of_shared(weights, axis);
      return copy_.gated(node, copy_[weights], dequantize_channels(stored.levels, stored.scale, axis));
    }
    Tensor& floats = blocks_[weights][axis];
    if (!floats) {
      const Array value = stored_value(weights);
      const Stored stored = store(weights, round_blocks(value, axis));
      floats = dequantize_blocks(stored.levels, stored.scale, stored.zero_point);
      if (axis == 0) floats = transpose(floats, {1, 0});
      if (value.rank() > 2) floats = reshape(floats, value.shape());
    }
    return copy_.gated(node, copy_[weights], floats);
  }

  /// The bias makes up for what the rounding loses on average.
  void add_integer_product(const ir::Node& node) {
    const Tensor x = rounded(node, node.input(0));
    const int axis = channels_of(node).value_or(ChannelAxes{}).of_weights;
    const ir::Node* sum = bias_after(node);
    const auto multiply_by = [&](Tensor weights) {
      Tensors inputs = copy_.inputs_of(node);
      inputs[0] = x;
      inputs[1] = weights;
      copy_.copy(node, inputs);
    };
    if (!sum) return multiply_by(weights_of(node, 1, axis));

    const Tensor weights = node.input(1);
    const Tensor old_bias = sum->input(sum->input(0) == node.output());
    std::vector<double> bias = per_channel(old_bias, node).value_or(std::vector<double>());
    const float input_scale = calibration_.grids.at(placement_.measured(node.input(0))).scale;
    std::vector<double> least_scales;
    for (const double term : bias) least_scales.push_back(std::abs(term) / input_scale / kLargestBiasLevel);
    Stored stored = channels_of_shared(weights, axis);
    if (!std::ranges::equal(least_scales, stored.scale->known().to_doubles(), std::less_equal<>()))
      stored = store(weights, round_channels(stored_value(weights), axis, least_scales));
    multiply_by(copy_.gated(node, copy_[weights], dequantize_channels(stored.levels, stored.scale, axis)));

    const Levels levels{stored.levels->known(), stored.scale->known()};
    const std::vector<double> losses = calibration_.means.at(&node).mean_losses(stored_value(weights), levels, axis);
    // An output of a transposed convolution meets only one in so many cells of the filter.
    const int64_t phases =
        node.is(conv_input_grad_op) ? element_count(node.params.as<Convolution>().window.strides) : 1;
    for (size_t c = 0; c < bias.size(); ++c) bias[c] += losses[c] / static_cast<double>(phases);
    // Kernels add it to their int32 sums, except in a batch of matrices, where runtimes expect a float.
    Tensor terms = node.is(matmul_op) && x.rank() > 2 ? copy_.store(Array(bias).cast(DType::float32), old_bias->label)
                                                      : integer_bias(old_bias, bias, levels.scale, input_scale);
    if (!node.is(matmul_op)) terms = align_with_axis(terms, 1, x.rank());
    biases_[sum] = {copy_[node.output()], copy_.gated(node, constant(copy_.graph(), stored_value(old_bias)), terms)};
  }

  Tensor integer_bias(Tensor old_bias, std::vector<double> bias, const Array& weight_scales, float input_scale) const {
    std::vector<float> scales;
    for (const float scale : weight_scales.values<float>()) scales.push_back(scale * input_scale);
    for (size_t c = 0; c < bias.size(); ++c) bias[c] = std::rint(bias[c] / scales[c]);
    const Stored stored = store(old_bias, {Array(bias).cast(DType::int32), Array(scales)});
    return dequantize_channels(stored.levels, stored.scale, 0);
  }

  Rebuild& copy_;
  int bits_;
  const Calibration& calibration_;
  Placement placement_;
  ir::TensorMap rounded_;
  std::unordered_map<Tensor, std::map<int, Stored>> shared_;
  std::unordered_map<Tensor, std::map<int, Tensor>> blocks_;
  /// The new operands of each addition of a bias.
  std::unordered_map<const ir::Node*, Tensors> biases_;
};

class Integers final : public Scheme {
 public:
  Integers(const Network& network, int bits, const std::vector<Batch>& batches)
      : network_(network), bits_(bits), nodes_(ir::live_nodes(network.graph())) {
    if (!batches.empty()) calibrate(batches);
  }

  LayerNames layers() const override {
    LayerNames names;
    for (const ir::Node* node : nodes_) {
      for (size_t i = 0; i < node->inputs().size(); ++i) {
        if (scaled_axis(*node, i)) names.insert(network_.layer_of(*node));
      }
    }
    for (const auto& [result, point] : placement_without({}).results) names.insert(network_.layer_of(*point.owner));
    return names;
  }

  void apply(Rebuild& copy, const LayerNames& kept) const override {
    IntegerCopy builder(copy, bits_, calibration_, placement_without(kept));
    copy.for_each_node([&](const ir::Node& node) { builder.add(node, kept.contains(network_.layer_of(node))); });
  }

 private:
  Placement placement_without(const LayerNames& kept) const {
    if (calibration_.grids.empty()) return {};
    return place_roundings(nodes_, [&](const ir::Node& node) { return kept.contains(network_.layer_of(node)); });
  }

  /// Measures all that is rounded, whichever layers are kept.
  void calibrate(const std::vector<Batch>& batches) {
    const Placement placement = place_roundings(nodes_, [](const ir::Node&) { return false; });
    std::unordered_map<Tensor, Distribution> distributions;
    for (const auto& [result, point] : placement.results) distributions[result];
    for (const Tensor head : placement.heads) distributions[head];
    for (const ir::Node* product : placement.products) distributions[product->input(0)];
    Tensors tensors;
    for (const ir::Node* node : nodes_) {
      std::ranges::copy_if(node->outputs(), std::back_inserter(tensors),
                           [&](Tensor x) { return distributions.contains(x); });
    }
    observe(network_, tensors, batches, [&](Tensor x, const Array& values) {
      if (!distributions[x].add_to_range(values))
        fail("{} gives a NaN or an infinity on the calibration data, so it has no range",
             network_.layer_of(x->producer()));
    });
    observe(network_, tensors, batches,
            [&](Tensor x, const Array& values) { distributions[x].add_to_histogram(values); });
    for (const auto& [tensor, distribution] : distributions) {
      const Grid best = distribution.best_grid();
      calibration_.grids[tensor] =
          placement.results.contains(tensor) ? grid_for_kernel(tensor->producer(), best) : best;
    }
    for (const Tensor head : placement.heads) calibration_.ranges[head] = distributions[head].whole_grid();

    observe(network_, tensors, batches, [&](Tensor x, const Array& values) {
      for (const ir::Node* reader : std::set(x->users().begin(), x->users().end())) {
        if (std::ranges::count(placement.products, reader) > 0 && reader->input(0) == x)
          calibration_.means[reader].add(values, input_axis(*reader), calibration_.grids.at(placement.measured(x)));
      }
    });
  }

  const Network& network_;
  int bits_;
  ir::Nodes nodes_;
  Calibration calibration_;
};

}  // namespace

std::unique_ptr<Scheme> integer_scheme(const Network& network, int weight_bits, const std::vector<Batch>& batches) {
  return std::make_unique<Integers>(network, weight_bits, batches);
}

}  // namespace regraft::quantization
