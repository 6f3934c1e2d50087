#include "formats/onnx/write/encode.h"

#include <algorithm>

#include "formats/onnx/dtypes.h"
#include "regraft/message.h"

namespace regraft::onnx {
namespace {

using AttributeKind = proto::AttributeProto;

struct AttributeEncoder {
  AttributeKind::AttributeType operator()(int64_t number) const {
    message.set_i(number);
    return AttributeKind::INT;
  }
  AttributeKind::AttributeType operator()(bool flag) const { return (*this)(int64_t{flag}); }
  AttributeKind::AttributeType operator()(DType dtype) const { return (*this)(int64_t{code_of(dtype)}); }
  AttributeKind::AttributeType operator()(double number) const {
    message.set_f(static_cast<float>(number));
    return AttributeKind::FLOAT;
  }
  AttributeKind::AttributeType operator()(const std::string& word) const {
    message.set_s(word);
    return AttributeKind::STRING;
  }
  AttributeKind::AttributeType operator()(const Array& value) const {
    exported.fill(*message.mutable_t(), value);
    return AttributeKind::TENSOR;
  }
  AttributeKind::AttributeType operator()(const std::vector<int64_t>& numbers) const {
    message.mutable_ints()->Assign(numbers.begin(), numbers.end());
    return AttributeKind::INTS;
  }
  AttributeKind::AttributeType operator()(const std::vector<double>& numbers) const {
    for (const double number : numbers) message.add_floats(static_cast<float>(number));
    return AttributeKind::FLOATS;
  }
  AttributeKind::AttributeType operator()(const std::vector<std::string>& words) const {
    for (const std::string& word : words) message.add_strings(word);
    return AttributeKind::STRINGS;
  }
  template <class Other>
  AttributeKind::AttributeType operator()(const Other&) const {
    unsupported("ONNX has no type for the attribute {}", quote(message.name()));
  }

  proto::AttributeProto& message;
  ExportedModel& exported;
};

}  // namespace

void encode_type(const Type& type, proto::TypeProto& message) {
  if (type.is_list()) {
    proto::TypeProto& content =
        message.has_optional_type() ? *message.mutable_optional_type()->mutable_elem_type() : message;
    const bool is_optional_tensor = message.has_optional_type() && !content.has_sequence_type();
    encode_type({type.dtype, type.shape},
                is_optional_tensor ? content : *content.mutable_sequence_type()->mutable_elem_type());
    return;
  }
  proto::TypeProto::Tensor& tensor = *message.mutable_tensor_type();
  tensor.set_elem_type(code_of(type.dtype));
  tensor.clear_shape();
  if (!type.shape) return;
  proto::TensorShapeProto& shape = *tensor.mutable_shape();
  for (const Dim& size : *type.shape) {
    proto::TensorShapeProto::Dimension& dim = *shape.add_dim();
    if (size.is_static()) dim.set_dim_value(size.size());
    if (const std::optional<std::string> name = size.name()) dim.set_dim_param(*name);
  }
}

void encode_attribute(const std::string& name, const Attribute& value, proto::AttributeProto& message,
                      ExportedModel& exported) {
  message.Clear();
  message.set_name(name);
  message.set_type(std::visit(AttributeEncoder{message, exported}, value));
}

void encode_sparse(const Array& value, proto::SparseTensorProto& message, ExportedModel& exported) {
  const size_t width = size_of(value.dtype());
  Shape offsets;
  std::string bytes;
  for (int64_t i = 0; i < value.size(); ++i) {
    const std::string_view element(static_cast<const char*>(value.data()) + i * width, width);
    if (element.find_first_not_of('\0') == std::string_view::npos) continue;
    offsets.push_back(i);
    bytes += element;
  }
  exported.fill(*message.mutable_values(), Array::view(bytes.data(), value.dtype(), {std::ssize(offsets)}).clone());
  exported.fill(*message.mutable_indices(), Array(offsets));
}

}  // namespace regraft::onnx
