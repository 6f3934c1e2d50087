#include "runtime/executable.h"

#include <algorithm>

#include "array/allowance.h"
#include "core/state.h"
#include "runtime/budget.h"
#include "runtime/frame.h"

namespace regraft {

Executable::Executable(std::shared_ptr<ir::Graph> lowered, const Backend& backend, std::optional<int64_t> budget)
    : graph_(std::move(lowered)), backend_(backend), budget_(budget) {
  ir::Node& exit = graph_->exit();
  for (const Tensor result : exit.inputs()) {
    if (result->type().is_list())
      unsupported("{}: a list cannot be fetched; stack it first", result->producer().describe());
  }
  const ir::Nodes effects = exit.control_inputs();
  exit.clear_control_inputs();
  for (ir::Node* effect : effects) {
    if (effect->is(ops::assign_op)) {
      assigned_cells_.push_back(effect->cell);
      exit.add_input(effect->input(0));
    } else {
      exit.add_control_input(*effect);
    }
  }
  backend.optimize(*graph_);
  compile({.finds_tapes = budget.has_value()});
  plan_.is_complete = std::ranges::all_of(programs_in(*program_), [](const Program* region) {
    return std::ranges::none_of(region->steps, [](const Step& step) {
      return step.kind == Step::Kind::dynamic || step.kind == Step::Kind::list;
    });
  });
  for (Program* region : programs_in(*program_)) plan_memory(*region, backend, Packing::quick);
  if (budget) fit_into(*budget);
  plan_.peak = footprint_of(*program_).total();
}

void Executable::compile(const CompileOptions& options) {
  read_cells_.clear();
  program_ = compile_program(*graph_, backend_, options, read_cells_);
}

void Executable::fit_into(int64_t budget) {
  int64_t taped_loops = 0;
  for (const Program* region : programs_in(*program_)) {
    taped_loops += std::ranges::count_if(region->steps, [](const Step& step) { return !step.tapes.empty(); });
  }
  // The other half is for the sizes that are not known yet.
  const int64_t target = plan_.is_complete ? budget : budget / 2;
  if (const int64_t unconstrained = footprint_of(*program_).total(); unconstrained > target) {
    const double seconds = estimated_seconds(*program_);
    compile({.prepares = false, .finds_tapes = true});
    plan_within(*program_, target, backend_);
    const int64_t smallest = std::min(footprint_of(*program_).total(), unconstrained);
    if (footprint_of(*program_).total() > budget) refuse_budget(budget, smallest, plan_.is_complete);
    plan_.extra_work = estimated_seconds(*program_) / seconds - 1;
  }
  const Footprint footprint = footprint_of(*program_);
  lasting_bytes_ = footprint.lasting;
  tape_room_ = (budget - footprint.total()) / 8 * 7 / std::max<int64_t>(taped_loops, 1);
}

Executable::~Executable() = default;

std::shared_ptr<const Reading> Executable::read_variables() {
  const auto version_of = [](const std::shared_ptr<Cell>& cell) { return cell->version(); };
  if (reading_ && std::ranges::equal(read_cells_, reading_->versions, {}, version_of)) return reading_;
  Reading reading;
  for (const auto& cell : read_cells_) {
    reading.versions.push_back(cell->version());
    reading.values.push_back(cell->read());
  }
  return reading_ = std::make_shared<const Reading>(std::move(reading));
}

std::vector<Array> Executable::run(const std::vector<Array>& arguments, const KeySource& draw_key, Timings* timings) {
  std::unique_lock lock(mutex_);
  const Run run{backend_, read_variables(), draw_key, budget_.value_or(0), tape_room_, timings};
  std::unique_ptr<Frame> frame;
  if (!idle_frames_.empty()) {
    frame = std::move(idle_frames_.back());
    idle_frames_.pop_back();
  }
  lock.unlock();

  if (!frame) frame = std::make_unique<Frame>(*program_);
  for (size_t i = 0; i < arguments.size(); ++i) frame->parameter(i).array = arguments[i];
  {
    std::optional<Allowance> allowance;
    if (budget_ && !plan_.is_complete) allowance.emplace(*budget_, lasting_bytes_);
    frame->execute(run);
  }
  std::vector<Array> results;
  for (size_t i = 0; i < program_->results.size(); ++i) results.push_back(frame->take_result(i).array);
  frame->clear();
  for (Array& result : results) {
    if (!result.is_sole_owner()) result = result.clone();
  }

  const size_t fetched = results.size() - assigned_cells_.size();
  for (size_t i = 0; i < assigned_cells_.size(); ++i) {
    const Array stored = assigned_cells_[i]->read();
    if (stored.shape() != results[fetched + i].shape())
      fail("cannot assign {} to a variable of {}", results[fetched + i], stored);
  }
  lock.lock();
  for (size_t i = 0; i < assigned_cells_.size(); ++i) assigned_cells_[i]->write(results[fetched + i]);
  idle_frames_.push_back(std::move(frame));
  results.resize(fetched);
  return results;
}

}  // namespace regraft
