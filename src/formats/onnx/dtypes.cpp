#include "formats/onnx/dtypes.h"

#include <algorithm>

namespace regraft::onnx {
namespace {

struct Code {
  std::string_view name;
  DType dtype;
};

// The position is the code.
constexpr Code kCodes[] = {
    {"UNDEFINED", DType::unknown},
    {"FLOAT", DType::float32},
    {"UINT8", DType::uint8},
    {"INT8", DType::int8},
    {"UINT16", DType::uint16},
    {"INT16", DType::int16},
    {"INT32", DType::int32},
    {"INT64", DType::int64},
    {"STRING", DType::string},
    {"BOOL", DType::boolean},
    {"FLOAT16", DType::float16},
    {"DOUBLE", DType::float64},
    {"UINT32", DType::uint32},
    {"UINT64", DType::uint64},
    {"COMPLEX64", DType::complex64},
    {"COMPLEX128", DType::complex128},
    {"BFLOAT16", DType::bfloat16},
    {"FLOAT8E4M3FN", DType::float8_e4m3fn},
    {"FLOAT8E4M3FNUZ", DType::float8_e4m3fnuz},
    {"FLOAT8E5M2", DType::float8_e5m2},
    {"FLOAT8E5M2FNUZ", DType::float8_e5m2fnuz},
    {"UINT4", DType::uint4},
    {"INT4", DType::int4},
    {"FLOAT4E2M1", DType::float4_e2m1fn},
    {"FLOAT8E8M0", DType::float8_e8m0fnu},
    {"UINT2", DType::uint2},
    {"INT2", DType::int2},
    {"FLOAT6E2M3", DType::float6_e2m3fn},
    {"FLOAT6E3M2", DType::float6_e3m2fn},
};

bool is_known(int64_t code) { return code >= 0 && code < std::ssize(kCodes); }

int32_t position_of(const Code* found) { return found == std::end(kCodes) ? 0 : static_cast<int32_t>(found - kCodes); }

}  // namespace

DType dtype_of_code(int64_t code) { return is_known(code) ? kCodes[code].dtype : DType::unknown; }
int32_t code_of(DType dtype) { return position_of(std::ranges::find(kCodes, dtype, &Code::dtype)); }

std::string name_of_code(int64_t code) {
  return is_known(code) ? std::string(kCodes[code].name) : std::to_string(code);
}
int32_t code_named(std::string_view name) { return position_of(std::ranges::find(kCodes, name, &Code::name)); }

}  // namespace regraft::onnx
