#include "runtime/tapes.h"

#include <algorithm>
#include <bit>
#include <map>

#include "ops/control_flow.h"
#include "ops/list.h"
#include "passes/patterns.h"

namespace regraft {
namespace {

using namespace ops;

const ir::Node* only_user(Tensor tensor, const OpDef& op) {
  return tensor->users().size() == 1 && tensor->users()[0]->is(op) ? tensor->users()[0] : nullptr;
}

bool is_only_read_by_position(Tensor list) {
  return std::ranges::all_of(list->users(), [&](const ir::Node* user) {
    if (user->regions.empty()) return user->is(list_get_op) || user->is(list_size_op);
    for (int back = 1; back <= std::ssize(user->inputs()); ++back) {
      const auto is_fine = [&](const ir::Region& region) {
        return is_only_read_by_position(region.graph->parameters().end()[-back]);
      };
      if (user->inputs().end()[-back] == list &&
          (back > user->captures || !std::ranges::all_of(user->regions, is_fine)))
        return false;
    }
    return true;
  });
}

bool is_tape(const ir::Node& loop, size_t position) {
  const ir::Node* created = loop.input(position)->produced_by(list_new_op);
  const ir::Node* grown = only_user(loop.region().parameters()[position], list_grow_op);
  const ir::Node* written = grown ? only_user(grown->output(), list_set_op) : nullptr;
  return created && written && number_in(created->input(0)) == 0 && number_in(grown->input(1)) == 1 &&
         number_in(written->input(1)) == -1 && written->output() == loop.region().results()[position] &&
         written->output()->users().size() == 1 && is_only_read_by_position(loop.output(position));
}

class LoopCheckpointer {
 public:
  explicit LoopCheckpointer(TapedLoop loop) : loop_(std::move(loop)) {}

  /// The length is not known in advance. So checkpoints start when the tapes outgrow the budget, and thin out whenever
  /// they fill half of it.
  int64_t run_forwards(std::vector<Datum>& values) {
    int64_t iteration = 0;
    empty_tapes(values);
    for (int64_t spacing = 1; *values[0].array.values<bool>().data(); ++iteration) {
      if (!fits(iteration + 1 - window_start_)) {
        empty_tapes(values);
        window_start_ = iteration;
      }
      if (iteration == 0 || (window_start_ > 0 && iteration % spacing == 0)) save(iteration, values);
      while (checkpoint_bytes_ > loop_.budget / 2 && checkpoints_.size() > 1) {
        spacing *= 2;
        for (auto entry = checkpoints_.begin(); entry != checkpoints_.end();)
          entry = entry->first % spacing == 0 ? std::next(entry) : forget(entry);
      }
      advance(iteration, values);
      // With fewer checkpoints than halving needs, the backward pass would take quadratic time.
      const int64_t least = (std::bit_width(static_cast<uint64_t>(iteration)) + 1) * state_bytes_ * 2 + entry_bytes_;
      loop_.budget = std::max(loop_.budget, least);
    }
    take_window(values);
    return iteration;
  }

  Array entry(size_t tape, int64_t iteration) {
    if (iteration < window_start_ || iteration >= window_start_ + std::ssize(*window_[tape])) record_up_to(iteration);
    return (*window_[tape])[iteration - window_start_];
  }

 private:
  using Checkpoints = std::map<int64_t, std::pair<std::vector<Datum>, int64_t>>;

  bool fits(int64_t entries) const { return checkpoint_bytes_ + entries * entry_bytes_ <= loop_.budget; }

  void empty_tapes(std::vector<Datum>& values) const {
    for (const int tape : loop_.tapes) values[tape].list = std::make_shared<List>();
  }

  void take_window(std::vector<Datum>& values) {
    for (const int tape : loop_.tapes) window_.push_back(std::move(values[tape].list));
  }

  void advance(int64_t iteration, std::vector<Datum>& values) {
    loop_.run_iteration(iteration, values);
    int64_t bytes = 0;
    for (const int tape : loop_.tapes) bytes += static_cast<int64_t>(values[tape].list->back().bytes());
    entry_bytes_ = std::max(entry_bytes_, bytes);
  }

  void save(int64_t iteration, const std::vector<Datum>& values) {
    auto& [state, bytes] = checkpoints_[iteration] = {values, 0};
    for (const int tape : loop_.tapes) state[tape] = {};
    for (const Datum& value : state)
      bytes += static_cast<int64_t>(value.list ? value.list->size() * sizeof(Array) : value.array.bytes());
    checkpoint_bytes_ += bytes;
    state_bytes_ = std::max(state_bytes_, bytes);
  }

  Checkpoints::iterator forget(Checkpoints::iterator checkpoint) {
    checkpoint_bytes_ -= checkpoint->second.second;
    return checkpoints_.erase(checkpoint);
  }

  /// Makes the window end at `last`. Tapes are read backwards, so later checkpoints are of no more use.
  void record_up_to(int64_t last) {
    window_.clear();
    for (auto later = checkpoints_.upper_bound(last); later != checkpoints_.end();) later = forget(later);
    int64_t iteration = checkpoints_.rbegin()->first;
    std::vector<Datum> values = checkpoints_.rbegin()->second.first;
    while (iteration < last && !fits(last + 1 - iteration)) {
      const bool can_save = checkpoint_bytes_ + state_bytes_ + entry_bytes_ <= loop_.budget;
      for (const int64_t stop = can_save ? (iteration + last + 1) / 2 : iteration + 1; iteration < stop; ++iteration) {
        empty_tapes(values);
        advance(iteration, values);
      }
      if (can_save) save(iteration, values);
    }
    empty_tapes(values);
    for (window_start_ = iteration; iteration <= last; ++iteration) advance(iteration, values);
    take_window(values);
  }

  TapedLoop loop_;
  /// The variables at the start of an iteration, and their size.
  Checkpoints checkpoints_;
  int64_t checkpoint_bytes_ = 0;
  /// For each tape, the entries of some consecutive iterations.
  std::vector<std::shared_ptr<List>> window_;
  int64_t window_start_ = 0;
  // The largest seen.
  int64_t state_bytes_ = 0;
  int64_t entry_bytes_ = 0;
};

}  // namespace

std::vector<int> find_tapes(const ir::Node& loop) {
  std::vector<int> tapes;
  for (size_t position = 1; position < loop.output_count(); ++position) {
    if (is_tape(loop, position)) tapes.push_back(static_cast<int>(position));
  }
  return tapes;
}

int64_t run_with_checkpoints(TapedLoop loop, std::vector<Datum>& values) {
  const std::vector<int> tapes = loop.tapes;
  const auto checkpointer = std::make_shared<LoopCheckpointer>(std::move(loop));
  const int64_t iterations = checkpointer->run_forwards(values);
  for (size_t tape = 0; tape < tapes.size(); ++tape) {
    values[tapes[tape]].list = std::make_shared<List>(iterations);
    values[tapes[tape]].list->rematerialize = [checkpointer, tape](int64_t iteration) {
      return checkpointer->entry(tape, iteration);
    };
  }
  return iterations;
}

}  // namespace regraft
