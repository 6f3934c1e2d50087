#include "cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>

namespace regraft::cpu {
namespace {

// A forked child has none of the pool's threads, and would wait for them for ever. GNU's runtime ends them on
// any pause. LLVM's sees to forks itself, and aborts in the child after a hard pause.
void pause_before_forks() {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}

}  // namespace

ThreadScope::ThreadScope(int threads) : saved_(omp_get_max_threads()) {
  pause_before_forks();
  if (threads != saved_) omp_set_num_threads(threads);
}

ThreadScope::~ThreadScope() {
  if (omp_get_max_threads() != saved_) omp_set_num_threads(saved_);
}

int thread_count() { return omp_get_max_threads(); }

int threads_for(int64_t count, int64_t cost) {
  const int64_t affordable = std::min(count, count * cost / kWorthAThread);
  return affordable < 2 ? 1 : static_cast<int>(std::min<int64_t>(affordable, thread_count()));
}

void detail::run_shares(int threads, int64_t count, const void* body, void (*call)(const void*, Share)) {
  // The whole team always starts, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel
  {
    const int workers = std::min(threads, omp_get_num_threads());
    const int thread = omp_get_thread_num();
    if (thread < workers) call(body, {count * thread / workers, count * (thread + 1) / workers, thread});
  }
}

}  // namespace regraft::cpu
