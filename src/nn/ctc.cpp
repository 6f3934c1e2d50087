#include "nn/ctc.h"

#include <limits>

#include "ops/all.h"
#include "ops/operands.h"
#include "ops/surrogate.h"

namespace regraft::ops {
namespace {

/// Stands for the log of zero, whose differences would be NaN.
constexpr double kImpossible = -1e30;

/// Unlike `logsumexp` of a stack, this fuses into one pass.
Tensor log_add(Tensor a, Tensor b, Tensor c) {
  const Tensor top = stop_gradient(maximum(maximum(a, b), c));
  // Terms this small change no sum, and their exponentials would be subnormal, which is slow.
  const auto share = [&](Tensor x) { return exp(maximum(x - top, -60)); };
  return top + log(share(a) + share(b) + share(c));
}

}  // namespace

Tensor ctc_loss(Tensor logits, const CtcTargets& targets) {
  const Tensor x = widened(with_rank(logits, 3, "the logits"));
  require(x, all((targets.steps >= 0) & (targets.steps <= dim_of(x, 0))), "a sequence is longer than the logits");

  // An alignment walks through states: a blank before each label, and one after the last.
  const Tensor blanks = full_like(targets.labels, targets.blank);
  const Tensor pairs = merge_axes(stack({blanks, targets.labels}, 2), 1, 3);
  const Tensor states = pad(pairs, {0, 0}, {0, 1}, PadMode::constant, targets.blank);
  const Tensor place = iota_along(states, 1);
  const Tensor is_label = equal(place % 2, 1);
  const auto back = [](Tensor row, const Operand& fill) { return shift_in(row, 1, false, fill); };
  const auto toll = [&](Tensor is_open) { return cast(~is_open, x.dtype()) * kImpossible; };
  const Tensor to_stay = toll(~is_label | targets.merges_repeats);
  const Tensor to_skip = toll(is_label & (not_equal(states, back(back(states, -1), -1)) | !targets.merges_repeats));

  const Tensor picks = broadcast_to(states, {dim_of(x, 0), shape_of(states)});
  const Tensor emissions = maximum(gather_elements(log_softmax(x), picks, 2), kImpossible);
  const Tensor is_running = expand_dims(iota(dim_of(x, 0)), {1}) < targets.steps;
  const auto advance = [&](const Tensors& state, const Tensors& step) -> Scanned {
    const Tensor before = back(state[0], kImpossible);
    const Tensor next = log_add(state[0] + to_stay, before, back(before, kImpossible) + to_skip) + step[0];
    return {{where(expand_dims(step[1], {1}), maximum(next, kImpossible), state[0])}, {}};
  };
  const Tensor start = broadcast_to(toll(equal(place, 0)), shape_of(states));
  const Tensor reached = scan(advance, {start}, {emissions, is_running}).state[0];

  const Tensor end = expand_dims(2 * targets.lengths, {1});
  const Tensor loss = -logsumexp(where(equal(place, end) | equal(place, end - 1), reached, kImpossible), {1});
  const Tensor is_hopeless = loss > -kImpossible / 2;
  const Tensor normalizers = sum(where(is_running, logsumexp(x, {2}), 0), {0});
  return as(differentiate_as(where(is_hopeless, std::numeric_limits<double>::infinity(), loss),
                             where(is_hopeless, normalizers, loss)),
            logits.dtype());
}

}  // namespace regraft::ops
