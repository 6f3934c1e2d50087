#include "formats/tf/wire.h"

#include <array>
#include <bit>
#include <cstring>

namespace regraft::tf {
namespace {

/// Row k holds the remainder of each byte followed by k zero bytes, so that eight bytes are taken at a time.
constexpr auto kRemainders = [] {
  constexpr uint32_t kPolynomial = 0x82f63b78;
  std::array<std::array<uint32_t, 256>, 8> rows{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& row : rows) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * kPolynomial);
      row[byte] = crc;
    }
  }
  return rows;
}();

}  // namespace

uint32_t masked_checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (uint64_t word = 0; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    word ^= crc;
    crc = 0;
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) crc ^= kRemainders[7 - k][word >> (8 * k) & 0xff];
  }
  for (const char byte : bytes) crc = (crc >> 8) ^ kRemainders[0][(crc ^ static_cast<uint8_t>(byte)) & 0xff];
  return std::rotr(~crc, 15) + 0xa282ead8;
}

bool has_checksum([[maybe_unused]] std::string_view bytes, [[maybe_unused]] uint32_t masked) {
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
  return true;
#else
  return masked_checksum(bytes) == masked;
#endif
}

}  // namespace regraft::tf
