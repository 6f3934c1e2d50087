#include "formats/onnx/record.h"

namespace regraft::onnx {

const Record* record_of(const ir::Node& node) {
  return node.dialect && node.dialect->name() == "onnx" ? static_cast<const Record*>(node.extra.get()) : nullptr;
}

Container recorded_container(Tensor tensor) {
  const Record* record = record_of(tensor->producer());
  return record && tensor->index() < std::ssize(record->results) ? record->results[tensor->index()] : Container::tensor;
}

bool is_standard(const ir::Node& node, std::string_view op) {
  const Record* record = node.op == op ? record_of(node) : nullptr;
  return record && record->domain.empty() && !record->is_call;
}

}  // namespace regraft::onnx
