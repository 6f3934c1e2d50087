// Arrays and dtypes. They come in by the buffer protocol, so the build needs no NumPy headers and fits any NumPy.
#include <nanobind/ndarray.h>

#include <bit>
#include <memory>
#include <string_view>

#include "convert.h"
#include "dlpack.h"
#include "regraft/message.h"

namespace regraft::python {
namespace {

nb::object numpy(const char* name) { return nb::module_::import_("numpy").attr(name); }

/// The dtype for a format of the `struct` module, or unknown.
DType dtype_for(std::string_view format, size_t bytes) {
  constexpr char kNativeOrder = std::endian::native == std::endian::little ? '<' : '>';
  if (format.starts_with('=') || format.starts_with(kNativeOrder)) format.remove_prefix(1);
  if (format == "Zf" || format == "Zd") return format == "Zf" ? DType::complex64 : DType::complex128;
  if (format.size() != 1) return DType::unknown;
  const auto widened = [&](DType narrowest) {
    return static_cast<DType>(static_cast<int>(narrowest) + std::countr_zero(bytes));
  };
  if (std::string_view("bhilq").find(format) != std::string_view::npos) return widened(DType::int8);
  if (std::string_view("BHILQ").find(format) != std::string_view::npos) return widened(DType::uint8);
  switch (format[0]) {
    case '?': return DType::boolean;
    case 'e': return DType::float16;
    case 'f': return DType::float32;
    case 'd': return DType::float64;
    default: return DType::unknown;
  }
}

/// Null unless the library can read the array's memory as it is.
Array try_view(nb::handle array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return {};
  }
  // The memory belongs to the array, which the caller holds.
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  const DType dtype = dtype_for(buffer.format, buffer.itemsize);
  if (dtype == DType::unknown || std::bit_cast<uintptr_t>(buffer.buf) % size_of(real_dtype(dtype)) != 0) return {};
  return Array::view(buffer.buf, dtype, Shape(buffer.shape, buffer.shape + buffer.ndim));
}

std::string str_of(nb::handle object) { return from_python<std::string>(nb::str(object)); }

/// These are not NumPy's own, and have no buffer format. They come and go as float32, which holds them exactly.
bool travels_as_float32(DType dtype) { return dtype == DType::bfloat16 || is_storage(dtype); }

bool is_ndarray(nb::handle source) { return std::string_view(Py_TYPE(source.ptr())->tp_name) == "numpy.ndarray"; }

nb::object as_ndarray(nb::handle source) {
  if (is_ndarray(source)) return nb::borrow(source);
  if (is_tensor(source)) reject(source, "an array (Graph.run computes one from a tensor)");
  try {
    return numpy("asarray")(source);
  } catch (const nb::python_error& error) {
    // TensorFlow's symbolic tensors raise this one.
    if (error.matches(PyExc_NotImplementedError)) reject(source, "an array or a regraft Tensor");
    if (!error.matches(PyExc_ValueError) && !error.matches(PyExc_TypeError)) throw;
    fail("cannot make an array of {}: {}", describe(source), str_of(error.value()));
  }
}

std::string name_of(nb::handle numpy_dtype) { return from_python<std::string>(numpy_dtype.attr("name")); }

}  // namespace

BorrowedArray::BorrowedArray(nb::handle source) : owner(as_ndarray(source)), view(try_view(owner)) {
  if (view) return;
  std::string dtype = name_of(owner.attr("dtype"));
  if (!is_ndarray(source) && (dtype == "object" || dtype.starts_with("str") || dtype.starts_with("bytes"))) {
    reject(source, "numbers");
  }
  if (travels_as_float32(parse_dtype(dtype))) dtype = "float32";
  owner = numpy("array")(owner, dtype, nb::arg("order") = "C");
  view = try_view(owner);
}

template <>
Array from_python(nb::handle source) {
  return BorrowedArray(source).view.clone();
}

Array to_stored(nb::handle source) {
  const Array array = from_python<Array>(source);
  const nb::object dtype = nb::getattr(source, "dtype", nb::none());
  if (dtype.is_none() && is_complex(array.dtype())) return array.cast(DType::complex64);
  if (dtype.is_none()) return array.dtype() == DType::float64 ? array.cast(DType::float32) : array;
  const bool is_numpy_dtype = nb::isinstance(dtype, numpy("dtype"));
  return is_numpy_dtype ? array.cast(parse_dtype(name_of(dtype))) : array;
}

template <>
DType from_python(nb::handle source) {
  if (source.is_none()) reject(source, "a dtype");
  try {
    return parse_dtype(name_of(numpy("dtype")(source)));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
  }
  if (!nb::isinstance<nb::str>(source)) reject(source, "a dtype");
  return parse_dtype(from_python<std::string>(source));
}

nb::object to_python(DType dtype) {
  const nb::object name = to_python(to_string(dtype));
  return size_of(dtype) == 0 || travels_as_float32(dtype) ? name : numpy("dtype")(name);
}

nb::object to_python(Array array) {
  if (!array) return nb::none();
  if (travels_as_float32(array.dtype())) array = array.cast(DType::float32);
  if (!array.is_sole_owner()) array = array.clone();
  const std::vector<size_t> shape(array.shape().begin(), array.shape().end());
  const nb::dlpack::dtype dtype = to_dlpack(array.dtype());
  const bool is_long = is_integer(array.dtype()) && size_of(array.dtype()) == 8;
  const char* const code = is_unsigned(array.dtype()) ? "L" : "l";
  void* const data = array.mutable_data();
  const nb::capsule owner(new Array(std::move(array)), [](void* held) noexcept { delete static_cast<Array*>(held); });
  const nb::object result =
      nb::ndarray<nb::numpy>(data, shape.size(), shape.data(), owner, nullptr, dtype).cast(nb::rv_policy::reference);
  // It comes as `long long`, which TFLite's interpreter does not take for NumPy's int64.
  return is_long ? result.attr("view")(code) : result;
}

}  // namespace regraft::python
