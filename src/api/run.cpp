// Compiling and running a graph, and its cache of compiled functions.
#include <algorithm>
#include <utility>

#include "api/engine.h"
#include "api/function.h"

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
};

FunctionCache& cache_of(const ir::Graph& graph) { return *static_cast<FunctionCache*>(graph.cache.get()); }

}  // namespace

Graph::Graph() : graph_(std::make_shared<ir::Graph>(&evaluator())) {
  graph_->cache = std::make_shared<FunctionCache>();
}

Function Graph::compile(const std::vector<Fetch>& fetches, const Tensors& inputs, const RunOptions& options) const {
  const std::lock_guard lock(cache_of(*graph_).mutex);
  return Function(std::make_shared<Function::Impl>(*graph_, fetches, inputs, options));
}

Function Graph::cached(const std::vector<Fetch>& fetches, const Tensors& inputs, const RunOptions& options) const {
  auto& [mutex, version, entries] = cache_of(*graph_);
  const std::lock_guard lock(mutex);
  if (std::exchange(version, graph_->version()) != graph_->version()) entries.clear();
  const auto found = std::ranges::find_if(entries, [&](const FunctionCache::Entry& entry) {
    return entry.fetches == fetches && entry.inputs == inputs && entry.options == options;
  });
  if (found != entries.end()) {
    entries.splice(entries.begin(), entries, found);
  } else {
    entries.push_front(
        {fetches, inputs, options, Function(std::make_shared<Function::Impl>(*graph_, fetches, inputs, options))});
    if (entries.size() > kKeptFunctions) entries.pop_back();
  }
  return entries.front().function;
}

std::vector<Array> Graph::run(const std::vector<Fetch>& fetches, const Feeds& feeds, const RunOptions& options) const {
  Tensors inputs;
  std::vector<Array> arguments;
  for (const auto& [input, argument] : feeds) {
    inputs.push_back(input);
    arguments.push_back(argument);
  }
  return cached(fetches, inputs, options)(arguments);
}

Array Graph::run(Tensor fetch, const Feeds& feeds, const RunOptions& options) const {
  return run(std::vector<Fetch>{fetch}, feeds, options)[0];
}

}  // namespace regraft
