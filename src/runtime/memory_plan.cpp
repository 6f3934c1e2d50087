#include <algorithm>
#include <numeric>

#include "core/list.h"
#include "runtime/arena.h"
#include "runtime/program.h"

namespace regraft {
namespace {

using Home = Slot::Home;

/// A buffer is one piece of memory: a slot, together with its views and with whatever later overwrites it in place.
class Planner {
 public:
  Planner(Program& program, const Backend& backend)
      : program_(program), backend_(backend), buffer_of_(program.slots.size()), last_use_(program.slots.size(), -1) {
    std::iota(buffer_of_.begin(), buffer_of_.end(), 0);
  }

  void plan() {
    find_lifetimes();
    for (int time = 0; time < end_of_time(); ++time) choose_donors(program_.steps[time], time);
    settle_homes();
    assign_offsets();
    for (int time = 0; time < end_of_time(); ++time) note_last_uses(program_.steps[time], time);
  }

 private:
  int end_of_time() const { return static_cast<int>(program_.steps.size()); }
  Slot& slot(int index) const { return program_.slots[index]; }
  size_t bytes_of(int index) const { return element_count(slot(index).shape) * size_of(slot(index).dtype); }

  int buffer_of(int index) {
    while (buffer_of_[index] != index) index = buffer_of_[index] = buffer_of_[buffer_of_[index]];
    return index;
  }

  void find_lifetimes() {
    for (int time = 0; time < end_of_time(); ++time) {
      const Step& step = program_.steps[time];
      for (const int input : step.inputs) last_use_[input] = time;
      for (const int output : step.outputs) last_use_[output] = time;
      if (step.node->def->kind == OpKind::view) buffer_of_[step.outputs[0]] = buffer_of(step.inputs[0]);
    }
    for (const int result : program_.results) last_use_[result] = end_of_time();
    buffer_end_ = last_use_;
    for (int index = 0; index < std::ssize(last_use_); ++index) {
      buffer_end_[buffer_of(index)] = std::max(buffer_end_[buffer_of(index)], last_use_[index]);
    }
  }

  bool can_donate(const Step& step, int time, size_t input, size_t output) {
    const int buffer = buffer_of(step.inputs[input]);
    const Type& from = step.node->input(input)->type();
    const Type& to = step.node->output(output)->type();
    const auto shares_the_buffer = [&](int other) { return buffer_of(other) == buffer; };
    // A dynamic step gets its inputs as arrays, and one that lies in the arena is not its to keep.
    const bool is_ours =
        slot(buffer).home == Home::heap || (slot(buffer).home == Home::arena && step.kind == Step::Kind::kernel);
    return is_ours && buffer_end_[buffer] == time && from.dtype == to.dtype && from.shape == to.shape &&
           std::ranges::count_if(step.inputs, shares_the_buffer) == 1 &&
           std::ranges::count(step.donors, static_cast<int>(input)) == 0 &&
           backend_.may_overwrite(*step.node, input, output);
  }

  void choose_donors(Step& step, int time) {
    step.donors.assign(step.outputs.size(), -1);
    if (step.kind != Step::Kind::kernel && step.kind != Step::Kind::dynamic) return;
    for (size_t output = 0; output < step.outputs.size(); ++output) {
      for (size_t input = 0; input < step.inputs.size() && step.donors[output] < 0; ++input) {
        if (!can_donate(step, time, input, output)) continue;
        const int buffer = buffer_of(step.inputs[input]);
        step.donors[output] = static_cast<int>(input);
        buffer_end_[buffer] = buffer_end_[step.outputs[output]];
        buffer_of_[step.outputs[output]] = buffer;
      }
    }
  }

  /// A buffer that outlives the run, or that a loop or a list takes over, goes on the heap so that it need not be
  /// copied.
  void settle_homes() {
    const auto escapes = [&](int index) {
      if (Home& home = slot(buffer_of(index)).home; home == Home::arena) home = Home::heap;
    };
    std::ranges::for_each(program_.results, escapes);
    for (const Step& step : program_.steps) {
      if (step.kind == Step::Kind::loop)
        std::for_each(step.inputs.begin() + 1, step.inputs.end() - step.node->captures, escapes);
      if (step.node->is(ops::list_set_op)) escapes(step.inputs[2]);
    }
    for (const Step& step : program_.steps) {
      for (const int output : step.outputs) {
        if (slot(buffer_of(output)).home != Home::arena) slot(output).home = Home::heap;
      }
    }
  }

  void assign_offsets() {
    ArenaPlanner arena;
    std::vector<std::vector<int>> ending_at(end_of_time() + 1);
    for (int time = 0; time < end_of_time(); ++time) {
      Step& step = program_.steps[time];
      for (const int output : step.outputs) {
        if (slot(output).home != Home::arena) continue;
        const int buffer = buffer_of(output);
        if (buffer == output) ending_at[buffer_end_[buffer]].push_back(buffer);
        slot(output).offset = buffer == output ? arena.allocate(bytes_of(output)) : slot(buffer).offset;
      }
      step.scratch_offset = arena.allocate(step.kernel.scratch_bytes);
      arena.release(step.scratch_offset, step.kernel.scratch_bytes);
      for (const int buffer : ending_at[time]) arena.release(slot(buffer).offset, bytes_of(buffer));
    }
    program_.arena_bytes = arena.size();
  }

  void note_last_uses(Step& step, int time) {
    const auto ends_here = [&](int index) { return slot(index).home == Home::heap && last_use_[index] == time; };
    // A slot that is read twice must stay until the step is over.
    for (const int input : step.inputs)
      step.last_use.push_back(ends_here(input) && std::ranges::count(step.inputs, input) == 1);
    std::ranges::copy_if(step.inputs, std::back_inserter(step.released), ends_here);
    std::ranges::copy_if(step.outputs, std::back_inserter(step.released), ends_here);
  }

  Program& program_;
  const Backend& backend_;
  std::vector<int> buffer_of_;
  std::vector<int> last_use_;
  /// By buffer.
  std::vector<int> buffer_end_;
};

}  // namespace

void plan_memory(Program& program, const Backend& backend) { Planner(program, backend).plan(); }

}  // namespace regraft
