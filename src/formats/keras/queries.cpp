// What a layer is to an edit.
#include "ir/queries.h"

#include "formats/keras/dialect.h"

namespace regraft::keras {

std::optional<LinearLayer> KerasDialect::as_linear(const ir::Node& node) const {
  if (!is_layer(node, {"Dense", "Conv1D", "Conv2D", "Conv3D", "DepthwiseConv1D", "DepthwiseConv2D"})) return {};
  const Config config = config_of(node);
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
