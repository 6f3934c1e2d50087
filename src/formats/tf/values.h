#pragma once

#include "formats/tf/schema/graph.pb.h"
#include "regraft/tensor.h"

// From protobuf messages to regraft's own values.
namespace regraft::tf {

/// DType::unknown for one that regraft lacks. A reference has the dtype of what it refers to.
DType to_dtype(proto::DataType dtype);

/// Whether an Array can hold this dtype.
constexpr bool is_storable(DType dtype) { return is_numeric(dtype) || dtype == DType::boolean; }

PartialShape to_partial_shape(const proto::TensorShapeProto& shape);
/// Throws unless every size is known.
Shape to_shape(const proto::TensorShapeProto& shape);

/// Makes every true element of a boolean array a 1, whatever byte the file had for it.
void normalize_booleans(Array& array);

/// The values in the tensor's typed list, as a vector.
Array listed_values(const proto::TensorProto& tensor, DType dtype);
/// The whole tensor, whose dtype must be storable.
Array to_array(const proto::TensorProto& tensor);

/// The integers of a tensor of a quantised dtype, such as quint8. Null for any other.
Array to_levels(const proto::TensorProto& tensor);

/// Whether the tensor is a few listed values that stand for a great many, and so should not be spelt out.
bool is_large_fill(const proto::TensorProto& tensor);

/// A function becomes its name, a tensor of strings their list, and a large fill its listed values.
/// A tensor of a dtype that regraft lacks becomes DType::unknown.
Attribute to_attribute(const proto::AttrValue& value);

}  // namespace regraft::tf
