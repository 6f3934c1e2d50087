// What a layer is to an edit.
#include "ir/queries.h"

#include <algorithm>

#include "formats/keras/dialect.h"

namespace regraft::keras {
namespace {

std::vector<ops::Product> attention_projections(const ir::Node& node) {
  std::vector<ops::Product> products;
  const std::vector<std::string>& slots = signature_of(node).slots;
  for (const std::string part : {"query", "key", "value", "gate", "attention_output"}) {
    const Tensor kernel = input_named(node, part + "/kernel");
    if (!kernel || !kernel->type().is_static()) continue;
    const int summed = part == "attention_output" ? 2 : 1;
    products.push_back({.weight_slot = static_cast<size_t>(std::ranges::find(slots, part + "/kernel") - slots.begin()),
                        .shape = kernel->type().static_shape(),
                        .in_axes = ops::axis_range(0, std::min(summed, kernel.rank())),
                        .out_axes = ops::axis_range(summed, kernel.rank()),
                        .output = part == "attention_output" ? node.output() : Tensor(),
                        .bias = input_named(node, part + "/bias"),
                        .part = part});
  }
  return products;
}

}  // namespace

std::vector<ops::Product> KerasDialect::products_of(const ir::Node& node) const {
  if (is_layer(node, {"MultiHeadAttention", "GroupQueryAttention", "GroupedQueryAttention"}))
    return attention_projections(node);
  if (!is_layer(node, {"Dense", "EinsumDense"})) return {};
  std::vector<ops::Product> products =
      ops::einsum_products(node, node.op == "Dense" ? "...i,io->...o" : config_of(node).word("equation"));
  for (ops::Product& product : products) {
    product.bias = input_named(node, "bias");
    // Activations, masks and penalties all belong to the layer's own output.
    product.is_plain = false;
  }
  return products;
}

std::optional<LinearLayer> KerasDialect::as_linear(const ir::Node& node) const {
  if (!is_layer(node, {"Dense", "Conv1D", "Conv2D", "Conv3D", "DepthwiseConv1D", "DepthwiseConv2D"})) return {};
  const Config config = config_of(node);
  if (config.flag("lora_rank")) return {};
  const int last = node.input(1).rank() - 1;
  return LinearLayer{last, last - 1, config.word("data_format", "") == "channels_first" ? -last : -1,
                     config.flag("use_bias", true), config.word("activation", "linear") != "linear"};
}

std::optional<BatchNormLayer> KerasDialect::as_batch_norm(const ir::Node& node) const {
  if (!is_layer(node, {"BatchNormalization"})) return {};
  const Config config = config_of(node);
  const Shape axes = config.integers("axis");
  if (config.flag("training") || axes.size() != 1) return {};
  return BatchNormLayer{input_named(node, "gamma"),       input_named(node, "beta"),
                        input_named(node, "moving_mean"), input_named(node, "moving_variance"),
                        config.number("epsilon"),         static_cast<int>(axes[0])};
}

}  // namespace regraft::keras
