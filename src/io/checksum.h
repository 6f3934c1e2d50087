#pragma once

#include <zlib.h>

#include <string>
#include <string_view>

#include "regraft/array.h"

namespace regraft::data {

inline std::string_view bytes_of(const Array& array) { return {static_cast<const char*>(array.data()), array.bytes()}; }

/// zlib's CRC-32.
class Checksum {
 public:
  void add_bytes(std::string_view bytes) {
    if (!bytes.empty()) value_ = crc32_z(value_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  }

  /// These add the sizes too.
  void add(std::string_view text) {
    add_bytes(std::to_string(text.size()) + ":");
    add_bytes(text);
  }
  void add(const Array& array) {
    add(to_string(array));
    add_bytes(bytes_of(array));
  }

  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

}  // namespace regraft::data
