#pragma once

#include <optional>

#include "formats/onnx/file.h"
#include "ir/type.h"
#include "regraft/tensor.h"

// From the messages for tensors, types and attributes to regraft's own values.
namespace regraft::onnx {

/// These throw an Error of the kind `unsupported` for strings.
Array decode_tensor(const proto::TensorProto& tensor, const ModelFile& file);
Array decode_tensor(const proto::SparseTensorProto& tensor, const ModelFile& file);

/// Sequences and optionals are both lists.
Type decode_type(const proto::TypeProto& type);

/// The oldest files do not say which field holds the value.
proto::AttributeProto::AttributeType type_of(const proto::AttributeProto& attribute);

/// A type becomes its dtype. Gives nothing for graphs. Lists of tensors or of types are unsupported.
std::optional<Attribute> decode_attribute(const proto::AttributeProto& attribute, const ModelFile& file);

/// The value of a Constant node, or null if it has none that an Array can hold.
Array constant_of(const Attributes& attrs);

/// Frees the elements of a tensor that was decoded.
void drop_data(proto::TensorProto& tensor);

}  // namespace regraft::onnx
