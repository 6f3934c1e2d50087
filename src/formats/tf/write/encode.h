#pragma once

#include "formats/tf/schema/graph.pb.h"
#include "ir/type.h"
#include "regraft/tensor.h"

// From regraft's own values to protobuf messages.
namespace regraft::tf {

proto::DataType encode(DType dtype);
/// A list is a variant.
proto::DataType encode_dtype(const Type& type);
proto::TensorShapeProto encode(const PartialShape& shape);
/// A list is a scalar.
proto::TensorShapeProto encode_shape(const Type& type);
proto::TensorProto encode(const Array& array);
proto::TensorProto encode_strings(const std::vector<std::string>& strings, const Shape& shape);
proto::AttrValue encode_attribute(const Attribute& attribute);

/// Gives a Const this value. If it lists that value already, it is left as it is.
void refill_constant(proto::NodeDef& constant, const Array& value);

/// The same bytes for the same message, with maps in the order of their keys.
std::string serialize(const google::protobuf::MessageLite& message);

}  // namespace regraft::tf
