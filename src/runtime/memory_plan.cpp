#include <algorithm>
#include <numeric>

#include "ops/list.h"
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

  void plan(Packing packing) {
    find_lifetimes();
    for (int time = 0; time < end_of_time(); ++time) choose_donors(program_.steps[time], time);
    settle_homes();
    assign_offsets(packing);
    measure_heap();
    for (int time = 0; time < end_of_time(); ++time) note_last_uses(program_.steps[time], time);
  }

 private:
  int end_of_time() const { return static_cast<int>(program_.steps.size()); }
  Slot& slot(int index) const { return program_.slots[index]; }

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

    const auto shares_the_buffer = [&](int other) { return buffer_of(other) == buffer; };
    // A dynamic step gets its inputs as arrays, and one that lies in the arena is not its to keep.
    const bool is_ours =
        slot(buffer).home == Home::heap || (slot(buffer).home == Home::arena && step.kind == Step::Kind::kernel);
    return is_ours && buffer_end_[buffer] == time && std::ranges::count_if(step.inputs, shares_the_buffer) == 1 &&
           std::ranges::count(step.donors, static_cast<int>(input)) == 0 &&
           can_overwrite(step, input, output, backend_);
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
      // Iterations that are made again later need what the loop captured.
      const int lent = step.tapes.empty() ? step.node->captures : 0;
      if (step.kind == Step::Kind::loop) std::for_each(step.inputs.begin() + 1, step.inputs.end() - lent, escapes);
      if (step.node->is(ops::list_set_op)) escapes(step.inputs[2]);
    }
    for (const Step& step : program_.steps) {
      for (const int output : step.outputs) {
        if (slot(output).home == Home::arena && slot(buffer_of(output)).home != Home::arena)
          slot(output).home = Home::heap;
      }
    }
  }

  void assign_offsets(Packing packing) {
    std::vector<Block> blocks;
    for (int time = 0; time < end_of_time(); ++time) {
      Step& step = program_.steps[time];
      for (const int output : step.outputs) {
        Slot& own = slot(output);
        if (own.home == Home::arena && buffer_of(output) == output)
          blocks.push_back({own.bytes, time, buffer_end_[output], &own.offset});
      }
      if (step.kernel && step.kernel->scratch_bytes > 0)
        blocks.push_back({step.kernel->scratch_bytes, time, time, &step.scratch_offset});
    }
    program_.arena_bytes = pack(blocks, packing);
    for (int index = 0; index < std::ssize(program_.slots); ++index) slot(index).offset = slot(buffer_of(index)).offset;
  }

  void measure_heap() {
    std::vector<bool> is_fetched(program_.slots.size());
    for (const int result : program_.results) is_fetched[buffer_of(result)] = program_.is_outermost;
    for (int index = 0; index < std::ssize(is_fetched); ++index) slot(index).is_fetched = is_fetched[buffer_of(index)];

    std::vector<int64_t> change(end_of_time() + 2);
    const auto note = [&](int index, int time) {
      if (slot(index).home != Home::heap || buffer_of(index) != index) return;
      change[time] += slot(index).counted_bytes();
      change[std::max(buffer_end_[index], time) + 1] -= slot(index).counted_bytes();
    };
    for (const int parameter : program_.parameters) note(parameter, 0);
    for (int time = 0; time < end_of_time(); ++time) {
      for (const int output : program_.steps[time].outputs) note(output, time);
    }
    std::partial_sum(change.begin(), change.end(), change.begin());
    program_.heap_bytes = std::ranges::max(change);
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

void plan_memory(Program& program, const Backend& backend, Packing packing) { Planner(program, backend).plan(packing); }

bool can_overwrite(const Step& step, size_t input, size_t output, const Backend& backend) {
  const Type& from = step.node->input(input)->type();
  const Type& to = step.node->output(output)->type();
  return from.dtype == to.dtype && from.shape == to.shape && backend.may_overwrite(*step.node, input, output);
}

}  // namespace regraft
