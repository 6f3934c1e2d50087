#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Numbers as TensorFlow's files hold them.
namespace regraft::tf {

inline std::string varint_bytes(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

template <class T>
std::string fixed_bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// These take a value off the front of a run of bytes, and give nothing if the bytes end too soon.

inline std::optional<uint64_t> take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= static_cast<uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

inline std::optional<std::string_view> take_bytes(std::string_view& bytes, uint64_t count) {
  if (count > bytes.size()) return std::nullopt;
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

}  // namespace regraft::tf
