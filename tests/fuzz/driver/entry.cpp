// libFuzzer's ways in. run.py runs it.
#include <pthread.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "../targets.h"
#include "mutate.h"

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier)
extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);
void __sanitizer_set_death_callback(void (*callback)());

int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  // libhdf5 crashes on damaged files, which is why a child process reads them. That child's death is no finding.
  return pthread_atfork(nullptr, nullptr, [] { __sanitizer_set_death_callback(nullptr); });
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const char* target = std::getenv("REGRAFT_FUZZ_TARGET");
  regraft::fuzz::try_input(target ? target : "", {reinterpret_cast<const char*>(data), size});
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  std::string bytes(reinterpret_cast<const char*>(data), size);
  const bool is_mutated = seed % 4 != 0 && regraft::fuzz::mutate_message(bytes, seed);
  if (!is_mutated || bytes.size() > capacity) return LLVMFuzzerMutate(data, size, capacity);
  std::ranges::copy(bytes, data);
  return bytes.size();
}
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
