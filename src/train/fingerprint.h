#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "regraft/train.h"

// Checksums that tell one training job from another.
namespace regraft::train {

class Checksum {
 public:
  void add_bytes(std::string_view bytes);
  /// These add the sizes too.
  void add(std::string_view text);
  void add(const Array& array);

  /// zlib's CRC-32.
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

struct Fingerprints {
  /// The ops and constants that lead to the loss.
  std::optional<uint64_t> model = {};
  /// The variables that came from files, if none has changed since.
  std::optional<uint64_t> weights = {};
  std::optional<uint64_t> data = {};
};

Fingerprints fingerprints_of(Tensor loss, const Dataset& data);

}  // namespace regraft::train
