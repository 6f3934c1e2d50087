// Compiling and running a graph, and its cache of compiled functions.
#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "api/engine.h"
#include "api/function.h"
#include "api/training.h"
#include "edit/drafts.h"
#include "regraft/named.h"

namespace regraft {
namespace {

constexpr size_t kKeptFunctions = 32;

struct FunctionCache {
  struct Entry {
    std::vector<Fetch> fetches;
    Tensors inputs;
    RunOptions options;
    Function function;
  };

  /// Also guards the graph's facts, which compiling may bring up to date.
  std::mutex mutex;
  uint64_t graph_version = 0;
  /// The most recently used comes first.
  std::list<Entry> entries;
  /// It goes with the last function.
  std::weak_ptr<Pool> pool;

  std::shared_ptr<Pool> share_pool() {
    std::shared_ptr<Pool> shared = pool.lock();
    if (!shared) pool = shared = Pool::make();
    return shared;
  }
};

/// All that a user's graph keeps beside its nodes.
struct GraphCache : DraftTable {
  FunctionCache functions;
};

FunctionCache& cache_of(const ir::Graph& graph) {
  return static_cast<GraphCache*>(static_cast<DraftTable*>(graph.cache.get()))->functions;
}

/// Every graph that users have made. Never destroyed, since threads may still be making them at exit.
class GraphRegistry {
 public:
  static GraphRegistry& get() {
    static auto* const only = new GraphRegistry;
    return *only;
  }

  void add(const std::shared_ptr<ir::Graph>& graph) {
    const std::lock_guard lock(mutex_);
    if (graphs_.size() >= next_sweep_) {
      std::erase_if(graphs_, [](const auto& each) { return each.expired(); });
      next_sweep_ = 2 * graphs_.size() + 16;
    }
    graphs_.push_back(graph);
  }

  std::vector<std::weak_ptr<ir::Graph>> graphs() {
    const std::lock_guard lock(mutex_);
    return graphs_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<ir::Graph>> graphs_;
  size_t next_sweep_ = 0;
};

}  // namespace

Graph::Graph() : graph_(std::make_shared<ir::Graph>(&evaluator())) {
  graph_->cache = std::shared_ptr<DraftTable>(std::make_shared<GraphCache>());
  GraphRegistry::get().add(graph_);
}

void invalidate_all_graphs() {
  for (const std::weak_ptr<ir::Graph>& each : GraphRegistry::get().graphs()) {
    if (const std::shared_ptr<ir::Graph> graph = each.lock()) {
      graph->note_edit();
      graph->invalidate_facts();
    }
  }
}

Function compile_amended(const Graph& graph, const std::vector<Fetch>& fetches, const Tensors& inputs,
                         const RunOptions& options, const std::function<void(ir::Graph& snapshot)>& amend) {
  const ir::Graph& source = *graph.operator->();
  FunctionCache& cache = cache_of(source);
  const std::lock_guard lock(cache.mutex);
  const auto function = std::make_shared<Function::Impl>(source, fetches, inputs, options, cache.share_pool());
  amend(function->snapshot());
  return Function(function);
}

Function Graph::compile(const std::vector<Fetch>& fetches, const Tensors& inputs, const RunOptions& options) const {
  return compile_amended(*this, fetches, inputs, options, [](ir::Graph&) {});
}

Function Graph::cached(const std::vector<Fetch>& fetches, const Tensors& inputs, const RunOptions& options) const {
  auto& [mutex, version, entries, pool] = cache_of(*graph_);
  const std::lock_guard lock(mutex);
  if (std::exchange(version, graph_->version()) != graph_->version()) entries.clear();
  const auto found = std::ranges::find_if(entries, [&](const FunctionCache::Entry& entry) {
    return entry.fetches == fetches && entry.inputs == inputs && entry.options == options;
  });
  if (found != entries.end()) {
    entries.splice(entries.begin(), entries, found);
  } else {
    const auto impl =
        std::make_shared<Function::Impl>(*graph_, fetches, inputs, options, cache_of(*graph_).share_pool());
    entries.push_front({fetches, inputs, options, Function(impl)});
    if (entries.size() > kKeptFunctions) entries.pop_back();
  }
  return entries.front().function;
}

std::vector<Array> Graph::run(const std::vector<Fetch>& fetches, const Feeds& feeds, const RunOptions& options) const {
  return cached(fetches, keys_of(feeds), options)(values_of(feeds));
}

Array Graph::run(Tensor fetch, const Feeds& feeds, const RunOptions& options) const {
  return run(std::vector<Fetch>{fetch}, feeds, options)[0];
}

}  // namespace regraft
