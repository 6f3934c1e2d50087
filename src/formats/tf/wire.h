#pragma once

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <string>
#include <string_view>

// Numbers as TensorFlow's files hold them.
namespace regraft::tf {

using google::protobuf::io::CodedInputStream;

inline CodedInputStream stream_over(std::string_view bytes) {
  return CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()),
                          static_cast<int>(std::min<size_t>(bytes.size(), INT32_MAX)));
}

inline std::string varint_bytes(uint64_t value) {
  uint8_t buffer[10];
  return {buffer, google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(value, buffer)};
}

template <class T>
std::string fixed_bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// CRC-32C, rotated and offset as TensorFlow stores it in checkpoints and event files.
uint32_t masked_checksum(std::string_view bytes);

/// Whether the bytes have this checksum. A fuzzer could never make it fit, so in its build they always do.
bool has_checksum(std::string_view bytes, uint32_t masked);

}  // namespace regraft::tf
