#include "formats/tf/values.h"

#include <algorithm>
#include <cstring>

#include "regraft/message.h"

namespace regraft::tf {
namespace {

constexpr int kReferenceOffset = proto::DT_FLOAT_REF - proto::DT_FLOAT;
constexpr int64_t kLargestSpeltOutFill = 4 << 20;

template <class T, class List>
Array vector_of(const List& list) {
  Array values = Array::empty(dtype_of<T>(), {list.size()});
  std::ranges::transform(list, values.mutable_values<T>().begin(), [](auto value) { return static_cast<T>(value); });
  return values;
}

template <class T, class List, class Convert>
std::vector<T> map_list(const List& list, Convert convert) {
  std::vector<T> values;
  values.reserve(list.size());
  for (const auto& value : list) values.push_back(convert(value));
  return values;
}

Attribute list_attribute(const proto::AttrValue::ListValue& list) {
  if (!list.s().empty()) return std::vector<std::string>(list.s().begin(), list.s().end());
  if (!list.f().empty()) return std::vector<double>(list.f().begin(), list.f().end());
  if (!list.b().empty()) return std::vector<int64_t>(list.b().begin(), list.b().end());
  if (!list.shape().empty()) return map_list<PartialShape>(list.shape(), to_partial_shape);
  if (!list.type().empty()) {
    return map_list<DType>(list.type(), [](int dtype) { return to_dtype(static_cast<proto::DataType>(dtype)); });
  }
  if (!list.func().empty()) {
    return map_list<std::string>(list.func(), [](const proto::NameAttrList& function) { return function.name(); });
  }
  return std::vector<int64_t>(list.i().begin(), list.i().end());
}

Attribute tensor_attribute(const proto::TensorProto& tensor) {
  const DType dtype = to_dtype(tensor.dtype());
  if (dtype == DType::unknown) return dtype;
  if (dtype != DType::string) return is_large_fill(tensor) ? listed_values(tensor, dtype) : to_array(tensor);
  std::vector<std::string> strings(tensor.string_val().begin(), tensor.string_val().end());
  // A saver's slice specifications, which are mostly empty, are stored this way.
  constexpr int64_t kLongestRepeat = 1 << 16;
  const int64_t count = element_count(to_shape(tensor.tensor_shape()));
  if (count <= kLongestRepeat && (strings.empty() || strings.back().empty())) strings.resize(count);
  return strings;
}

}  // namespace

DType to_dtype(proto::DataType dtype) {
  switch (dtype > kReferenceOffset ? dtype - kReferenceOffset : dtype) {
    case proto::DT_BOOL: return DType::boolean;
    case proto::DT_INT8: return DType::int8;
    case proto::DT_INT16: return DType::int16;
    case proto::DT_INT32: return DType::int32;
    case proto::DT_INT64: return DType::int64;
    case proto::DT_UINT8: return DType::uint8;
    case proto::DT_UINT16: return DType::uint16;
    case proto::DT_UINT32: return DType::uint32;
    case proto::DT_UINT64: return DType::uint64;
    case proto::DT_HALF: return DType::float16;
    case proto::DT_BFLOAT16: return DType::bfloat16;
    case proto::DT_FLOAT: return DType::float32;
    case proto::DT_DOUBLE: return DType::float64;
    case proto::DT_COMPLEX64: return DType::complex64;
    case proto::DT_COMPLEX128: return DType::complex128;
    case proto::DT_STRING: return DType::string;
    default: return DType::unknown;
  }
}

PartialShape to_partial_shape(const proto::TensorShapeProto& shape) {
  if (shape.unknown_rank()) return std::nullopt;
  return map_list<Dim>(shape.dim(), [](const auto& dim) { return dim.size() < 0 ? Dim::unknown() : Dim(dim.size()); });
}

Shape to_shape(const proto::TensorShapeProto& shape) {
  Shape sizes = map_list<int64_t>(shape.dim(), [](const auto& dim) { return dim.size(); });
  if (shape.unknown_rank() || std::ranges::any_of(sizes, [](int64_t size) { return size < 0; })) {
    fail("a stored tensor has an unknown size");
  }
  return sizes;
}

void normalize_booleans(Array& array) {
  if (array.dtype() != DType::boolean) return;
  for (uint8_t& byte : std::span(static_cast<uint8_t*>(array.mutable_data()), array.bytes())) byte = byte != 0 ? 1 : 0;
}

Array listed_values(const proto::TensorProto& tensor, DType dtype) {
  switch (dtype) {
    case DType::boolean: return vector_of<bool>(tensor.bool_val());
    case DType::int64: return vector_of<int64_t>(tensor.int64_val());
    case DType::uint32: return vector_of<uint32_t>(tensor.uint32_val());
    case DType::uint64: return vector_of<uint64_t>(tensor.uint64_val());
    case DType::float32: return vector_of<float>(tensor.float_val());
    case DType::float64: return vector_of<double>(tensor.double_val());
    case DType::complex64:
      return vector_of<float>(tensor.scomplex_val()).reshaped({tensor.scomplex_val_size() / 2, 2}).view_as_complex();
    case DType::complex128:
      return vector_of<double>(tensor.dcomplex_val()).reshaped({tensor.dcomplex_val_size() / 2, 2}).view_as_complex();
    case DType::float16:
    case DType::bfloat16: {
      const Array bits = vector_of<uint16_t>(tensor.half_val());
      return Array::view(bits.data(), dtype, bits.shape()).clone();
    }
    default: return vector_of<int32_t>(tensor.int_val()).cast(dtype);
  }
}

Array to_array(const proto::TensorProto& tensor) {
  const DType dtype = to_dtype(tensor.dtype());
  const Shape shape = to_shape(tensor.tensor_shape());
  const int64_t count = element_count(shape);
  const size_t width = size_of(dtype);
  if (const std::string& content = tensor.tensor_content(); !content.empty()) {
    if (content.size() % width != 0 || std::cmp_not_equal(content.size() / width, count)) {
      fail("a {}{} tensor is stored in {} bytes", dtype, shape, content.size());
    }
    Array array = Array::view(content.data(), dtype, shape).clone();
    normalize_booleans(array);
    return array;
  }

  const Array listed = listed_values(tensor, dtype);
  if (listed.size() > count) fail("a {}{} tensor is stored with {} values", dtype, shape, listed.size());
  if (listed.size() == count) return listed.reshaped(shape);
  Array array = Array::zeros(dtype, shape);
  if (listed.size() == 0) return array;
  auto* bytes = static_cast<char*>(array.mutable_data());
  std::memcpy(bytes, listed.data(), listed.bytes());
  for (size_t at = listed.bytes(); at < array.bytes(); at += width) std::memcpy(bytes + at, bytes + at - width, width);
  return array;
}

Array to_levels(const proto::TensorProto& tensor) {
  constexpr std::pair<proto::DataType, proto::DataType> kLevels[] = {{proto::DT_QINT8, proto::DT_INT8},
                                                                     {proto::DT_QUINT8, proto::DT_UINT8},
                                                                     {proto::DT_QINT16, proto::DT_INT16},
                                                                     {proto::DT_QUINT16, proto::DT_UINT16},
                                                                     {proto::DT_QINT32, proto::DT_INT32}};
  for (const auto& [quantized, plain] : kLevels) {
    if (tensor.dtype() != quantized) continue;
    proto::TensorProto integers = tensor;
    integers.set_dtype(plain);
    if (is_large_fill(integers)) unsupported("a large quantised tensor must list all of its values");
    return to_array(integers);
  }
  return {};
}

bool is_large_fill(const proto::TensorProto& tensor) {
  const DType dtype = to_dtype(tensor.dtype());
  if (!is_storable(dtype) || !tensor.tensor_content().empty()) return false;
  const int64_t count = element_count(to_shape(tensor.tensor_shape()));
  return count > kLargestSpeltOutFill && count - listed_values(tensor, dtype).size() > kLargestSpeltOutFill;
}

Attribute to_attribute(const proto::AttrValue& value) {
  switch (value.value_case()) {
    case proto::AttrValue::kS: return value.s();
    case proto::AttrValue::kI: return int64_t{value.i()};
    case proto::AttrValue::kF: return double{value.f()};
    case proto::AttrValue::kB: return value.b();
    case proto::AttrValue::kType: return to_dtype(value.type());
    case proto::AttrValue::kShape: return to_partial_shape(value.shape());
    case proto::AttrValue::kTensor: return tensor_attribute(value.tensor());
    case proto::AttrValue::kFunc: return value.func().name();
    case proto::AttrValue::kPlaceholder: return "$" + value.placeholder();
    default: return list_attribute(value.list());
  }
}

}  // namespace regraft::tf
