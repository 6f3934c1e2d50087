#include "formats/onnx/lower/table.h"

namespace regraft::onnx {

const Lowering* find_lowering(const ir::Node& node) {
  static const LoweringIndex<Lowering> index{
      activation_lowerings(), attention_lowerings(),      control_flow_lowerings(), convolution_lowerings(),
      detection_lowerings(),  elementwise_lowerings(),    fused_lowerings(),        generator_lowerings(),
      indexing_lowerings(),   linear_algebra_lowerings(), loss_lowerings(),         normalization_lowerings(),
      optimizer_lowerings(),  quantization_lowerings(),   recurrent_lowerings(),    reduction_lowerings(),
      resampling_lowerings(), sequence_lowerings(),       shape_lowerings(),        signal_lowerings(),
      classical_lowerings(),  feature_lowerings(),        tree_lowerings(),         generative_lowerings()};
  const Record& record = *record_of(node);
  return record.is_call ? nullptr
                        : index.find(record.domain.empty() ? node.op : record.domain + "." + node.op, record.opset);
}

}  // namespace regraft::onnx
