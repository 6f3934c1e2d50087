#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"

namespace regraft::tf {

/// A message as an event file holds it: between its length and its checksum.
std::string event_record(const std::string& message);

/// A new event file in a folder, which TensorBoard can read while it grows.
class ScalarLog {
 public:
  /// TensorBoard forgets what earlier files say of `first_step` and later, as those steps are about to be made again.
  ScalarLog(const std::string& folder, int64_t first_step);

  void add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars);

 private:
  FileWriter file_;
};

}  // namespace regraft::tf
