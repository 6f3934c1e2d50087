#include "runtime/executable.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "array/memory_quota.h"
#include "array/pool.h"
#include "ir/order.h"
#include "ops/state.h"
#include "ops/suspend.h"
#include "passes/specialize.h"
#include "regraft/limits.h"
#include "runtime/block.h"
#include "runtime/budget.h"
#include "runtime/frame.h"
#include "runtime/offload.h"
#include "runtime/updates.h"

namespace regraft {
namespace {

/// What a dry run may take. It exceeds the budget only where it then refuses that, to tell what would do.
int64_t dry_run_allowance(int64_t budget) { return std::max(budget, get_limits().memory / 4); }

template <class Test>
int64_t count_steps(Program& program, Test test) {
  int64_t count = 0;
  for (const Program* region : programs_in(program)) count += std::ranges::count_if(region->steps, test);
  return count;
}

bool is_unplanned(const Step& step) {
  return step.kind == Step::Kind::dynamic || step.kind == Step::Kind::list || (step.block && step.block->is_dynamic());
}

/// Nothing if `work` runs out of memory.
template <class Work>
auto unless_out_of_memory(Work work) -> std::optional<decltype(work())> {
  try {
    return work();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::memory) throw;
    return std::nullopt;
  }
}

/// Null if there is none.
ir::Node* suspension_of(const ir::Graph& graph) {
  ir::Nodes found = graph.exit().control_inputs();
  std::erase_if(found, [](const ir::Node* effect) { return !effect->is(ops::suspend_op); });
  if (found.size() > 1) unsupported("a run can be suspended only once");
  return found.empty() ? nullptr : found[0];
}

}  // namespace

/// One way to run the graph, with what it keeps between runs.
struct Executable::Schedule : Compiled {
  MemoryPlan plan;
  /// The peak with nothing computed twice, if all of that is known.
  int64_t free_peak = INT64_MAX;
  int64_t persistent_bytes = 0;
  int64_t tape_budget = 0;
  /// Under a budget, how large the arenas that earlier runs have left may be.
  int64_t arena_budget = 0;

  /// Guarded by the executable's mutex.
  std::vector<std::unique_ptr<Frame>> idle_frames;
};

struct Executable::Execution {
  std::shared_ptr<Schedule> schedule;
  std::unique_ptr<Frame> frame;
  std::shared_ptr<VariableSnapshot> snapshot;
  std::optional<int64_t> key;
};

Executable::Executable(std::shared_ptr<ir::Graph> lowered, const Backend& backend, std::optional<int64_t> budget,
                       const Pipeline& last)
    : graph_(std::move(lowered)), backend_(backend), budget_(budget) {
  suspends_ = suspension_of(*graph_) != nullptr;
  if (suspends_ && (budget || backend.as_device()))
    unsupported("a run cannot be suspended under a budget or on a device");
  run_passes(*graph_, backend.passes(budget));
  // Most nodes are dead by now, and would stay for as long as the program does.
  graph_ = compact_copy(*graph_);
  run_passes(*graph_, last);
  ir::Node& exit = graph_->exit();
  ir::Node* const suspension = suspension_of(*graph_);
  const ir::Nodes effects = exit.control_inputs();
  exit.clear_control_inputs();
  std::unordered_set<const ir::Node*> resumed;
  if (suspension) {
    resumed.insert(suspension);
    for (const ir::Node* node : ir::ancestors(effects)) {
      if (std::ranges::any_of(node->inputs(), [&](Tensor input) { return resumed.contains(&input->producer()); }))
        resumed.insert(node);
    }
  }
  std::unordered_map<const Cell*, const ir::Node*> assigner;
  for (ir::Node* effect : effects) {
    if (effect->is(ops::assign_op)) {
      if (const auto [first, is_only] = assigner.emplace(effect->cell.get(), effect); !is_only) {
        fail("two steps of one run change the same variable, in {} and in {}; run them one after the other",
             first->second->describe(), effect->describe());
      }
      assigned_cells_.push_back(effect->cell);
      if (resumed.contains(&effect->input(0)->producer()))
        unsupported("{}: a variable cannot be assigned after a run has been suspended", effect->describe());
      (suspension ? *suspension : exit).add_input(effect->input(0));
    } else {
      exit.add_control_input(*effect);
    }
  }
  schedule_ = make_schedule(std::nullopt);
  is_checked_at_run_time_ = budget && !schedule_->plan.is_complete;
}

Executable::~Executable() = default;

std::shared_ptr<Executable::Schedule> Executable::make_schedule(std::optional<BudgetSplit> split) const {
  auto schedule = std::make_shared<Schedule>();
  std::unique_ptr<Program>& program = schedule->program;
  MemoryPlan& plan = schedule->plan;
  const auto adopt = [&](Compiled compiled) {
    static_cast<Compiled&>(*schedule) = std::move(compiled);
    plan = {footprint_of(*program).total(), schedule->extra_work, count_steps(*program, is_unplanned) == 0};
  };
  const DeviceBackend* const device = backend_.as_device();
  const bool finds_tapes = budget_.has_value();
  adopt(device ? offload(*graph_, assigned_cells_, *device, finds_tapes)
               : compile_freely(*graph_, backend_, finds_tapes));
  if (!budget_) return schedule;
  if (plan.is_complete) schedule->free_peak = plan.peak;

  // Until a run has shown better, half is left for the sizes that are not known yet.
  const int64_t target = split ? split->straight_line : *budget_ / (plan.is_complete ? 1 : 2);
  if (const int64_t unconstrained = plan.peak; unconstrained > target) {
    adopt(device ? offload_within(*graph_, assigned_cells_, *device, target, unconstrained)
                 : compile_within(*graph_, backend_, target, estimated_seconds(*program)));
    if (plan.is_complete && plan.peak > *budget_) refuse_budget(*budget_, std::min(plan.peak, unconstrained), true);
  }
  schedule->persistent_bytes = footprint_of(*program).persistent;
  schedule->arena_budget = plan.is_complete ? *budget_ - plan.peak : 0;
  for (const Program* region : programs_in(*program))
    schedule->arena_budget += static_cast<int64_t>(region->arena_bytes);
  const int64_t taped_loops = count_steps(*program, [](const Step& step) { return !step.tapes.empty(); });
  schedule->tape_budget = (split ? split->tapes : (*budget_ - plan.peak) / 8 * 7) / std::max<int64_t>(taped_loops, 1);
  return schedule;
}

void Executable::reschedule(BudgetSplit split) {
  const std::lock_guard lock(mutex_);
  schedule_ = make_schedule(split);
}

std::optional<Executable::BudgetSplit> Executable::dry_run(const std::vector<Datum>& arguments,
                                                           const KeySource& draw_key) {
  const std::shared_ptr<Schedule> leanest = make_schedule(BudgetSplit{0, 0});
  const Run run{.backend = backend_,
                .snapshot = read_variables(leanest->read_cells),
                .draw_key = draw_key,
                .has_budget = true,
                .is_dry_run = true};

  const int64_t written = prepare_dry_run(*leanest->program);
  const std::optional<int64_t> peak = unless_out_of_memory([&] {
    Frame frame(*leanest->program);
    for (size_t i = 0; i < arguments.size(); ++i) frame.parameter(i) = arguments[i];
    MemoryQuota quota(dry_run_allowance(*budget_), written);
    frame.execute(run);
    return quota.peak();
  });
  if (!peak) return std::nullopt;
  const int64_t needed = std::max(leanest->plan.peak, leanest->persistent_bytes + *peak);
  if (needed > *budget_) refuse_budget(*budget_, std::min(needed, leanest->free_peak), true);
  const int64_t half_of_the_rest = (*budget_ - needed) / 2;
  return BudgetSplit{leanest->plan.peak + half_of_the_rest, half_of_the_rest};
}

MemoryPlan Executable::plan(const std::vector<Datum>& arguments) {
  const MemoryPlan plan = [&] {
    const std::lock_guard lock(mutex_);
    return schedule_->plan;
  }();
  if (!budget_ || plan.peak <= *budget_) return plan;
  dry_run(arguments, [] { return 0; });
  refuse_budget(*budget_, plan.peak, false);
}

std::vector<Datum> Executable::run(const std::vector<Datum>& arguments, const KeySource& draw_key, Timings* timings) {
  if (suspends_) fail("the run has a `suspend` op, so it must be compiled and begun with `start`");
  if (!is_checked_at_run_time_) return run_as_scheduled(arguments, draw_key, timings);
  // A run that fails changes nothing, so it can be tried again with less memory and more work.
  std::optional<int64_t> key;
  const KeySource same_key = [&] { return key ? *key : key.emplace(draw_key()); };
  const auto attempt = [&] {
    if (timings) timings->clear();
    return run_as_scheduled(arguments, same_key, timings);
  };
  if (auto results = unless_out_of_memory(attempt)) return std::move(*results);
  if (const std::optional<BudgetSplit> split = dry_run(arguments, same_key)) {
    reschedule(*split);
    if (auto results = unless_out_of_memory(attempt)) return std::move(*results);
  }
  reschedule({0, 0});
  return attempt();
}

Executable::Execution Executable::begin(const std::vector<Datum>& arguments, const KeySource& draw_key,
                                        Timings* timings) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Schedule> schedule = schedule_;
  if (budget_ && schedule->plan.peak > *budget_) refuse_budget(*budget_, schedule->plan.peak, false);
  std::unique_ptr<Frame> frame;
  if (!schedule->idle_frames.empty()) {
    frame = std::move(schedule->idle_frames.back());
    schedule->idle_frames.pop_back();
  }
  lock.unlock();

  if (budget_) Pool::trim(schedule->arena_budget);
  if (const DeviceBackend* device = backend_.as_device()) move_variables(schedule->read_cells, *device);
  const Run run{backend_, read_variables(schedule->read_cells), draw_key, budget_.has_value(), schedule->tape_budget,
                timings};
  if (!frame) frame = std::make_unique<Frame>(*schedule->program);
  for (size_t i = 0; i < arguments.size(); ++i) frame->parameter(i) = arguments[i];
  std::optional<MemoryQuota> quota;
  if (is_checked_at_run_time_) quota.emplace(*budget_, schedule->persistent_bytes);
  frame->execute(run);
  return {schedule, std::move(frame), run.snapshot, run.key};
}

std::vector<Datum> Executable::finish(Execution& execution) {
  Schedule& schedule = *execution.schedule;
  std::vector<Datum> results;
  for (size_t i = 0; i < schedule.program->results.size(); ++i) results.push_back(execution.frame->take_result(i));
  execution.frame->end_run();
  for (Datum& result : results) {
    if (result.array.is_on_device() && backend_.as_device()) continue;
    if (!result.list && !result.array.is_sole_owner()) result.array = result.array.clone();
  }
  const std::lock_guard lock(mutex_);
  schedule.idle_frames.push_back(std::move(execution.frame));
  return results;
}

std::vector<Datum> Executable::run_as_scheduled(const std::vector<Datum>& arguments, const KeySource& draw_key,
                                                Timings* timings) {
  const UpdateLock update(assigned_cells_);
  Execution execution = begin(arguments, draw_key, timings);
  std::vector<Datum> results = finish(execution);
  update.commit(std::span(results).last(assigned_cells_.size()), backend_);
  results.resize(results.size() - assigned_cells_.size());
  return results;
}

std::vector<Datum> Executable::start(const std::vector<Datum>& arguments, const KeySource& draw_key,
                                     Continuation& rest) {
  if (!suspends_) fail("the run has no `suspend` op, so call the function itself");
  const UpdateLock update(assigned_cells_);
  const auto suspended = std::make_shared<Execution>(begin(arguments, draw_key, nullptr));
  std::vector<Datum> values = suspended->frame->suspended_values();
  update.commit(std::span(values).last(assigned_cells_.size()), backend_);
  values.resize(values.size() - assigned_cells_.size());
  rest = [this, suspended](std::vector<Array> replies, const KeySource& draw_late_key) {
    Execution execution = std::move(*suspended);
    if (!execution.frame) fail("the run has been resumed before");
    execution.frame->reply(std::move(replies));
    execution.frame->execute(
        {.backend = backend_, .snapshot = execution.snapshot, .draw_key = draw_late_key, .key = execution.key});
    return finish(execution);
  };
  return values;
}

}  // namespace regraft
