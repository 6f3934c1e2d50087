#include <cmath>
#include <numbers>

#include "ir/lookup.h"
#include "ops/builder.h"
#include "regraft/train.h"

namespace regraft::optim {
namespace {

using namespace ops;

void check_count(const char* name, int64_t count) {
  if (count < 1) fail("{} must be at least 1, got {}", name, count);
}

void check_factor(const char* name, double factor) {
  if (!std::isfinite(factor) || factor < 0) fail("{} must be a number of at least 0, got {}", name, factor);
}

Rate scaled(const Rate& rate, const Rate::Schedule& factor) {
  return Rate([=](Tensor updates) { return rate(updates) * factor(updates); });
}

/// `remaining` falls from 1 to 0 as its argument goes from 0 to 1.
Rate decay(const Rate& rate, int64_t steps, double final_factor, Tensor (*remaining)(Tensor)) {
  check_count("steps", steps);
  check_factor("final_factor", final_factor);
  return scaled(
      rate, [=](Tensor updates) { return final_factor + (1 - final_factor) * remaining(minimum(updates / steps, 1)); });
}

}  // namespace

Rate::Rate(double constant)
    : schedule_([constant](Tensor updates) { return to_tensor(graph_of(updates), constant, DType::float64); }) {
  check_factor("the learning rate", constant);
}

// Holding the graph keeps the tensor valid.
Rate::Rate(Tensor scalar) : schedule_([scalar, owner = scalar.graph()](Tensor) { return scalar; }) {}

Tensor Rate::operator()(Tensor updates) const {
  ir::Graph& graph = graph_of(updates);
  const Tensor rate = schedule_(to_tensor(graph, updates, DType::float64));
  ir::check_member(graph, rate);
  if (rate.has_rank() && !compatible(rate->type().element_count(), 1))
    fail("the learning rate must be one number, but is {}", rate);
  return to_tensor(graph, rate.has_rank() && rate.rank() == 0 ? rate : reshape(rate, Shape{}), DType::float64);
}

Rate step_decay(const Rate& rate, int64_t every, double factor) {
  check_count("every", every);
  check_factor("factor", factor);
  return scaled(rate, [=](Tensor updates) { return power(factor, floor(updates / every)); });
}

Rate exponential_decay(const Rate& rate, double factor) { return step_decay(rate, 1, factor); }

Rate linear_decay(const Rate& rate, int64_t steps, double final_factor) {
  return decay(rate, steps, final_factor, [](Tensor done) { return 1 - done; });
}

Rate cosine_decay(const Rate& rate, int64_t steps, double final_factor) {
  return decay(rate, steps, final_factor, [](Tensor done) { return (1 + cos(std::numbers::pi * done)) / 2; });
}

Rate warm_up(const Rate& rate, int64_t steps) {
  check_count("steps", steps);
  return Rate([=](Tensor updates) { return rate(maximum(updates - steps, 0)) * minimum((updates + 1) / steps, 1); });
}

}  // namespace regraft::optim
