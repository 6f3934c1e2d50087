#pragma once

#include <cstdint>
#include <string_view>

namespace regraft::tf {

/// CRC-32C, rotated and offset as TensorFlow stores it in checkpoints and event files.
uint32_t masked_checksum(std::string_view bytes);

/// Whether the bytes have this checksum. A fuzzer could never make it fit, so in its build they always do.
bool has_checksum(std::string_view bytes, uint32_t masked);

}  // namespace regraft::tf
