#include "backends/cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <set>
#include <vector>

#include "backends/cpu/team_account.h"
#include "base/interrupt.h"

namespace regraft::cpu {
namespace {

// A forked child has none of the pool's threads, and would wait for them for ever. GNU's runtime ends them on
// any pause. LLVM's sees to forks itself, and aborts in the child after a hard pause.
void pause_before_forks() {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}

/// Whoever sets it has chosen how threads wait.
bool has_wait_policy() {
  static const bool is_set = std::getenv("OMP_WAIT_POLICY") != nullptr;
  return is_set;
}

}  // namespace

int usable_cores() {
  // With places, OpenMP has bound this thread to the first, so its affinity no longer tells.
  std::set<int> cores;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> own(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, own.data());
    cores.insert(own.begin(), own.end());
  }
  return cores.empty() ? omp_get_num_procs() : static_cast<int>(cores.size());
}

int granted_threads(int wanted) {
  // oneDNN never nests a team, even where OpenMP would.
  return omp_in_parallel() || omp_get_max_active_levels() == 0 ? 1 : std::min(wanted, omp_get_thread_limit());
}

ThreadScope::ThreadScope(int threads) : saved_threads_(omp_get_max_threads()), was_dynamic_(omp_get_dynamic() != 0) {
  pause_before_forks();
  if (const int granted = granted_threads(threads); granted != saved_threads_) omp_set_num_threads(granted);
  if (was_dynamic_) omp_set_dynamic(0);
}

ThreadScope::~ThreadScope() {
  if (omp_get_max_threads() != saved_threads_) omp_set_num_threads(saved_threads_);
  if (was_dynamic_) omp_set_dynamic(1);
}

int thread_count() { return omp_get_max_threads(); }

int threads_for(int64_t count, int64_t cost) {
  const int64_t affordable = std::min(count, count * cost / kGrainSize);
  if (affordable < 2) return 1;
  // The whole team wakes, however few of it get work, and that takes the longer the larger it is.
  constexpr int kThreadsWokenPerGrain = 16;
  const int team = thread_count();
  if (cost < kGrainSize && affordable < 2 + team / kThreadsWokenPerGrain) return 1;
  return static_cast<int>(std::min<int64_t>(affordable, team));
}

int64_t items_per_round(int64_t cost) {
  constexpr int64_t kRoundCost = 500'000'000;
  return std::max<int64_t>(kRoundCost * thread_count() / std::max<int64_t>(cost, 1), 1);
}

void allow_interrupt() {
  if (omp_get_level() == 0) check_interrupt();
}

void detail::run_ranges(int threads, int64_t count, const void* body, void (*call)(const void*, Range)) {
  using Clock = TeamAccount::Clock;
  thread_local TeamAccount account;
  const Clock::time_point start = Clock::now();
  const auto share = [&](int thread, int workers) {
    call(body, {count * thread / workers, count * (thread + 1) / workers, thread});
  };
  if (!account.pays(start) && !has_wait_policy()) {
    // In the same parts, which give the same sums.
    for (int thread = 0; thread < threads; ++thread) share(thread, threads);
    return;
  }
  std::atomic<Clock::rep> worked = 0;
  // The whole team always starts, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel
  {
    const int workers = std::min(threads, omp_get_num_threads());
    if (const int thread = omp_get_thread_num(); thread < workers) {
      const Clock::time_point own = Clock::now();
      share(thread, workers);
      worked.fetch_add((Clock::now() - own).count(), std::memory_order_relaxed);
    }
  }
  account.record(Clock::duration(worked), start, Clock::now());
}

}  // namespace regraft::cpu
