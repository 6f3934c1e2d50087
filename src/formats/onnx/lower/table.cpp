#include "formats/onnx/lower/table.h"

#include <map>
#include <unordered_map>

namespace regraft::onnx {
namespace {

constexpr Lowerings (*kFamilies[])() = {
    activation_lowerings, attention_lowerings,      control_flow_lowerings, convolution_lowerings,
    detection_lowerings,  elementwise_lowerings,    fused_lowerings,        generator_lowerings,
    indexing_lowerings,   linear_algebra_lowerings, loss_lowerings,         normalization_lowerings,
    optimizer_lowerings,  packing_lowerings,        quantization_lowerings, recurrent_lowerings,
    reduction_lowerings,  resampling_lowerings,     sequence_lowerings,     shape_lowerings,
    signal_lowerings,
};

/// The forms of one op, newest first.
using Forms = std::map<int64_t, const Lowering*, std::greater<>>;

std::unordered_map<std::string_view, Forms> index_families() {
  std::unordered_map<std::string_view, Forms> by_name;
  for (const auto family : kFamilies) {
    for (const Lowering& row : family()) {
      if (!by_name[row.op].emplace(row.since, &row).second) fail("{}-{} has two lowerings", row.op, row.since);
    }
  }
  return by_name;
}

}  // namespace

const Lowering* find_lowering(const ir::Node& node) {
  static const auto by_name = index_families();
  const Record& record = *record_of(node);
  const auto forms = by_name.find(record.domain.empty() ? node.op : record.domain + "." + node.op);
  if (forms == by_name.end() || record.is_call) return nullptr;
  const auto form = forms->second.lower_bound(record.opset);
  return form == forms->second.end() ? nullptr : form->second;
}

}  // namespace regraft::onnx
