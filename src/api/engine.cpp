#include "api/engine.h"

#include <pthread.h>

#include <atomic>
#include <charconv>
#include <cstdlib>

#include "backends/cpu/backend.h"
#include "backends/cpu/parallel.h"
#include "ops/complex.h"
#include "passes/lower.h"
#include "regraft/graph.h"
#include "regraft/message.h"
#include "runtime/dynamic_call.h"

namespace regraft {
namespace {

class CpuEvaluator final : public Evaluator {
 public:
  std::vector<Array> evaluate(const OpDef& op, const Params& params, std::span<const Facts* const> inputs,
                              const Types& outputs) const override {
    const KernelRequest request{op, params, inputs, outputs};
    if (!cpu::backend().has_kernel(request)) return {};
    std::vector<Array> arguments;
    std::vector<Array> results;
    for (const Facts* input : inputs) arguments.push_back(input->known);
    for (const Type& type : outputs) results.push_back(Array::empty(type.dtype, type.static_shape()));
    const cpu::ThreadScope alone(1);
    call_kernel(kernel_for(cpu::backend(), request), arguments, results);
    return results;
  }

  Tensor expand_complex(const OpDef& op, const Tensors& inputs, const Params& params) const override {
    return ops::expand_complex(op, inputs, params);
  }

  void infer_facts(ir::Graph& graph) const override { regraft::infer_facts(graph); }
};

constexpr int kMostThreads = 4096;

int default_threads() {
  const char* setting = std::getenv("REGRAFT_THREADS");
  const std::string_view digits = setting ? setting : "";
  if (digits.empty()) return cpu::usable_cores();
  int count = 0;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), count).ptr;
  if (end != digits.data() + digits.size() || count < 1 || count > kMostThreads) {
    fail("REGRAFT_THREADS must be a number from 1 to {}, but is {}", kMostThreads, quote(digits));
  }
  return count;
}

/// 0 until it is set or first needed.
std::atomic<int> threads = 0;
std::atomic<uint64_t> next_key = 0;
std::atomic<uint64_t> forks = 0;

// A child would otherwise repeat the numbers of its parent and its siblings. Its own follow from the seed all the same.
void reseed_child() { next_key = (next_key * 0xbf58476d1ce4e5b9 + forks.exchange(0)) * 0x94d049bb133111eb; }
[[maybe_unused]] const int kReseedsChildren = pthread_atfork([] { ++forks; }, nullptr, reseed_child);

}  // namespace

const Evaluator& evaluator() {
  static const CpuEvaluator cpu;
  return cpu;
}

void set_threads(int count) {
  if (count < 1 || count > kMostThreads)
    fail("the number of threads must be from 1 to {}, got {}", kMostThreads, count);
  threads = count;
}

int get_threads() {
  if (threads == 0) threads = default_threads();
  return cpu::granted_threads(threads);
}

void set_seed(uint64_t seed) {
  // The odd multiplier puts the runs of neighbouring seeds far apart.
  next_key = seed * 0x9e3779b97f4a7c15;
  forks = 0;
}

int64_t draw_run_key() { return static_cast<int64_t>(next_key++); }

std::string version() { return REGRAFT_VERSION; }

}  // namespace regraft
