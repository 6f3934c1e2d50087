#pragma once

#include <cstdint>
#include <string_view>

namespace regraft::tf {

/// CRC-32C, rotated and offset as TensorFlow stores it in checkpoints and event files.
uint32_t masked_checksum(std::string_view bytes);

}  // namespace regraft::tf
