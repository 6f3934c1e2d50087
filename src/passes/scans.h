#pragma once

#include <optional>

#include "ir/copy.h"

namespace regraft {

/// A While that counts from 0 to a limit which is known before it starts, seen as a walk along sequences.
/// What it builds goes beside the loop.
class Scan {
 public:
  static std::optional<Scan> of(const ir::Node& loop);

  /// Variables are numbered as the loop's inputs are, from 1.
  size_t end() const { return loop_->output_count(); }
  Tensor initial(size_t variable) const { return loop_->input(variable); }
  Tensor current(size_t variable) const { return loop_->region().parameters()[variable]; }
  Tensor last(size_t variable) const { return loop_->output(variable); }
  Tensor next(size_t variable) const { return loop_->region().results()[variable]; }

  /// Whether a value of the body is the number of the iteration.
  bool is_time(Tensor x) const;
  /// The number of iterations, unless the loop ends early.
  const Dim& length() const { return length_; }
  /// Null, or a scalar: the loop also ends after that many iterations, as `dynamic_rnn` does at its longest sequence.
  Tensor early_end() const { return early_end_; }
  /// A value of the body as one of the enclosing region, if it is the same in each iteration. Else null.
  Tensor invariant(Tensor x, int depth = 8) const;
  /// The values that `x` has in the iterations, stacked, if it reads them off a sequence. Else null.
  Tensor sequence(Tensor x) const;

 private:
  explicit Scan(const ir::Node& loop) : loop_(&loop) {}

  const ir::Node* loop_;
  Dim length_ = 0;
  Tensor early_end_;
  mutable ir::TensorMap invariants_;
};

}  // namespace regraft
