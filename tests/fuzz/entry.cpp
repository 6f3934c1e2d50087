// libFuzzer's way in. run.py runs it.
#include <cstdint>
#include <cstdlib>

#include "targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {  // NOLINT(readability-identifier-naming)
  const char* target = std::getenv("REGRAFT_FUZZ_TARGET");
  regraft::fuzz::try_input(target ? target : "", {reinterpret_cast<const char*>(data), size});
  return 0;
}
