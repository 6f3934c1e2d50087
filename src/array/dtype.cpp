#include "regraft/dtype.h"

#include <iterator>

#include "regraft/message.h"

namespace regraft {
namespace {

struct Description {
  std::string_view name;
  size_t bytes;
};

// In the order of the enum.
constexpr Description kDTypes[] = {
    {"unknown", 0},        {"bool", 1},
    {"int8", 1},           {"int16", 2},
    {"int32", 4},          {"int64", 8},
    {"uint8", 1},          {"uint16", 2},
    {"uint32", 4},         {"uint64", 8},
    {"float16", 2},        {"bfloat16", 2},
    {"float32", 4},        {"float64", 8},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float6_e2m3fn", 1},
    {"float6_e3m2fn", 1},  {"float4_e2m1fn", 1},
    {"int4", 1},           {"uint4", 1},
    {"int2", 1},           {"uint2", 1},
    {"complex64", 8},      {"complex128", 16},
    {"string", 0},
};
static_assert(std::size(kDTypes) == static_cast<size_t>(DType::string) + 1);

}  // namespace

std::string to_string(DType dtype) { return std::string(kDTypes[static_cast<size_t>(dtype)].name); }

size_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bytes; }

DType parse_dtype(std::string_view name) {
  for (size_t i = 0; i < std::size(kDTypes); ++i) {
    if (kDTypes[i].name == name && kDTypes[i].bytes > 0) return static_cast<DType>(i);
  }
  fail(Error::Kind::dtype,
       "the dtype {} is not supported: expected bool, or a sized integer, float or complex type, such as 'float32'",
       quote(name));
}

}  // namespace regraft
