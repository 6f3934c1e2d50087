#pragma once

#include "formats/onnx/write/storage.h"
#include "ir/type.h"
#include "regraft/tensor.h"

// From regraft's own values to the messages for types, attributes and sparse tensors.
namespace regraft::onnx {

/// A size is written if it is a constant or a name that a user or a file chose. Any other symbol would differ from one
/// save to the next. An optional stays one.
void encode_type(const Type& type, proto::TypeProto& message);

void encode_attribute(const std::string& name, const Attribute& value, proto::AttributeProto& message,
                      ExportedModel& exported);

/// Stores the elements that are not zero.
void encode_sparse(const Array& value, proto::SparseTensorProto& message, ExportedModel& exported);

}  // namespace regraft::onnx
