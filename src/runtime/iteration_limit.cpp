#include "runtime/iteration_limit.h"

#include <utility>

#include "regraft/message.h"

namespace regraft {
namespace {

thread_local IterationLimit* current = nullptr;

}  // namespace

IterationLimit::IterationLimit(int64_t iterations) : allowed_(iterations), outer_(std::exchange(current, this)) {}

IterationLimit::~IterationLimit() { current = outer_; }

void IterationLimit::count_iteration() {
  if (current && ++current->taken_ > current->allowed_)
    fail("a loop has not ended after {} iterations", current->allowed_);
}

}  // namespace regraft
