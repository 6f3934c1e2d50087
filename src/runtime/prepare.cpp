#include <algorithm>
#include <utility>

#include "base/interrupt.h"
#include "runtime/dynamic_call.h"
#include "runtime/program.h"

namespace regraft {
namespace {

/// Empties the values that depend on a variable whose version has changed.
void drop_stale_values(const Program& program, const VariableSnapshot& snapshot, Prepared& prepared) {
  std::vector<bool> stale(program.slots.size());
  for (const auto& [slot, index] : program.variables)
    stale[slot] = prepared.versions[index] != snapshot.versions[index];
  for (const Step& step : program.preparation) {
    if (std::ranges::none_of(step.inputs, [&](int slot) { return stale[slot]; })) continue;
    for (const int slot : step.outputs) {
      stale[slot] = true;
      prepared.values[slot] = {};
    }
  }
}

void run_step(const Program& program, const Step& step, std::vector<Array>& values) {
  if (step.kind == Step::Kind::view) {
    values[step.outputs[0]] = values[step.inputs[0]].reshaped(program.slots[step.outputs[0]].shape);
    return;
  }
  std::vector<Array> inputs;
  std::vector<Array> outputs;
  for (const int slot : step.inputs) inputs.push_back(values[slot]);
  for (const int slot : step.outputs)
    outputs.push_back(Array::empty(program.slots[slot].dtype, program.slots[slot].shape));
  try {
    call_kernel(*step.kernel, inputs, outputs);
  } catch (const Error& error) {
    throw error.within(step.node->describe());
  }
  for (size_t i = 0; i < outputs.size(); ++i) values[step.outputs[i]] = outputs[i];
}

/// Computes the values that the run reads and that are missing, and keeps no others.
void fill_in(const Program& program, std::vector<Array>& values) {
  std::vector<int> readers(values.size());
  for (const int slot : program.prepared_inputs) ++readers[slot];
  std::vector<const Step*> needed;
  for (auto step = program.preparation.rbegin(); step != program.preparation.rend(); ++step) {
    if (std::ranges::none_of(step->outputs, [&](int slot) { return readers[slot] > 0 && !values[slot]; })) continue;
    needed.push_back(&*step);
    for (const int slot : step->inputs) ++readers[slot];
  }
  for (auto step = needed.rbegin(); step != needed.rend(); ++step) {
    check_interrupt();
    run_step(program, **step, values);
    for (const int slot : (*step)->inputs) {
      if (--readers[slot] == 0) values[slot] = {};
    }
  }
  for (size_t slot = 0; slot < values.size(); ++slot) {
    if (readers[slot] == 0) values[slot] = {};
  }
}

}  // namespace

std::shared_ptr<const Prepared> Program::prepare(const VariableSnapshot& snapshot) const {
  const std::lock_guard lock(mutex_);
  if (prepared_ && prepared_->versions == snapshot.versions) return prepared_;
  Prepared next{std::vector<Array>(slots.size()), {}};
  if (prepared_) {
    next = *std::exchange(prepared_, nullptr);
    drop_stale_values(*this, snapshot, next);
  }
  next.versions = snapshot.versions;
  for (const auto& [slot, value] : constants) next.values[slot] = value;
  for (const auto& [slot, index] : variables) next.values[slot] = snapshot.values[index];
  fill_in(*this, next.values);
  return prepared_ = std::make_shared<const Prepared>(std::move(next));
}

size_t Program::prepared_bytes() const {
  std::vector<bool> is_held(slots.size());
  for (const int slot : prepared_inputs) is_held[slot] = true;
  size_t bytes = 0;
  for (auto step = preparation.rbegin(); step != preparation.rend(); ++step) {
    for (const int output : step->outputs) {
      if (is_held[output] && step->kind == Step::Kind::view) is_held[step->inputs[0]] = true;
      if (is_held[output] && step->kind == Step::Kind::kernel) bytes += slots[output].bytes;
    }
  }
  return bytes;
}

}  // namespace regraft
