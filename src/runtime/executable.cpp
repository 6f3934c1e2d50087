#include "runtime/executable.h"

#include <algorithm>

#include "core/state.h"
#include "runtime/frame.h"

namespace regraft {

Executable::Executable(std::shared_ptr<ir::Graph> lowered, const Backend& backend)
    : graph_(std::move(lowered)), backend_(backend) {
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
  program_ = compile_region(*graph_, 0, backend, read_cells_);
}

Executable::~Executable() = default;

size_t Executable::arena_bytes() const { return program_->arena_bytes; }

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

std::vector<Array> Executable::run(const std::vector<Array>& arguments, const KeySource& draw_key) {
  std::unique_lock lock(mutex_);
  const Run run{backend_, read_variables(), draw_key};
  std::unique_ptr<Frame> frame;
  if (!idle_frames_.empty()) {
    frame = std::move(idle_frames_.back());
    idle_frames_.pop_back();
  }
  lock.unlock();

  if (!frame) frame = std::make_unique<Frame>(*program_);
  for (size_t i = 0; i < arguments.size(); ++i) frame->parameter(i).array = arguments[i];
  frame->execute(run);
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
