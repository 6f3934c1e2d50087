#include "formats/tf/write/encode.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <climits>

#include "formats/tf/values.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

void set(proto::AttrValue& out, bool value) { out.set_b(value); }
void set(proto::AttrValue& out, int64_t value) { out.set_i(value); }
void set(proto::AttrValue& out, double value) { out.set_f(static_cast<float>(value)); }
void set(proto::AttrValue& out, const std::string& value) { out.set_s(value); }
void set(proto::AttrValue& out, DType value) { out.set_type(encode(value)); }
void set(proto::AttrValue& out, const Array& value) { *out.mutable_tensor() = encode(value); }
void set(proto::AttrValue& out, const PartialShape& value) { *out.mutable_shape() = encode(value); }

void append(proto::AttrValue::ListValue& out, int64_t value) { out.add_i(value); }
void append(proto::AttrValue::ListValue& out, double value) { out.add_f(static_cast<float>(value)); }
void append(proto::AttrValue::ListValue& out, const std::string& value) { out.add_s(value); }
void append(proto::AttrValue::ListValue& out, DType value) { out.add_type(encode(value)); }
void append(proto::AttrValue::ListValue& out, const PartialShape& value) { *out.add_shape() = encode(value); }

template <class T>
void set(proto::AttrValue& out, const std::vector<T>& values) {
  proto::AttrValue::ListValue& list = *out.mutable_list();
  for (const T& value : values) append(list, value);
}

}  // namespace

proto::DataType encode(DType dtype) {
  for (int code = proto::DT_FLOAT; code <= proto::DT_UINT64 && dtype != DType::unknown; ++code) {
    if (to_dtype(static_cast<proto::DataType>(code)) == dtype) return static_cast<proto::DataType>(code);
  }
  unsupported("the dtype {} cannot be written for TensorFlow", dtype);
}

proto::DataType encode_dtype(const Type& type) { return type.is_list() ? proto::DT_VARIANT : encode(type.dtype); }

proto::TensorShapeProto encode(const PartialShape& shape) {
  proto::TensorShapeProto out;
  out.set_unknown_rank(!shape);
  for (const Dim& size : shape.value_or(Dims())) out.add_dim()->set_size(size.is_static() ? size.size() : -1);
  return out;
}

proto::TensorShapeProto encode_shape(const Type& type) { return encode(type.is_list() ? Dims() : type.shape); }

proto::TensorProto encode(const Array& array) {
  proto::TensorProto out;
  out.set_dtype(encode(array.dtype()));
  *out.mutable_tensor_shape() = encode(Type::of(array).shape);
  out.set_tensor_content(static_cast<const char*>(array.data()), array.bytes());
  return out;
}

proto::TensorProto encode_strings(const std::vector<std::string>& strings, const Shape& shape) {
  proto::TensorProto out;
  out.set_dtype(proto::DT_STRING);
  *out.mutable_tensor_shape() = encode(Type::of(DType::string, shape).shape);
  for (const std::string& value : strings) out.add_string_val(value);
  return out;
}

proto::AttrValue encode_attribute(const Attribute& attribute) {
  proto::AttrValue out;
  std::visit([&](const auto& value) { set(out, value); }, attribute);
  return out;
}

void refill_constant(proto::NodeDef& constant, const Array& value) {
  proto::TensorProto& tensor = *(*constant.mutable_attr())["value"].mutable_tensor();
  if (listed_values(tensor, value.dtype()).size() == 0 || to_array(tensor) != value) tensor = encode(value);
}

std::string serialize(const google::protobuf::MessageLite& message) {
  if (message.ByteSizeLong() > INT_MAX) {
    unsupported("a TensorFlow graph cannot be larger than 2 GiB; a SavedModel keeps the weights apart from it");
  }
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream stream(&bytes);
    google::protobuf::io::CodedOutputStream coded(&stream);
    coded.SetSerializationDeterministic(true);
    message.SerializeWithCachedSizes(&coded);
  }
  return bytes;
}

}  // namespace regraft::tf
