#include "runtime/trip_limit.h"

#include <utility>

#include "array/fail.h"

namespace regraft {
namespace {

thread_local TripLimit* current = nullptr;

}  // namespace

TripLimit::TripLimit(int64_t trips) : allowed_(trips), outer_(std::exchange(current, this)) {}

TripLimit::~TripLimit() { current = outer_; }

void TripLimit::count_trip() {
  if (current && ++current->taken_ > current->allowed_) fail("a loop has not ended after {} trips", current->allowed_);
}

}  // namespace regraft
