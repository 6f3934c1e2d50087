#pragma once

#include <span>

#include "backends/cpu/conv/winograd/geometry.h"
#include "backends/cpu/matmul/blocked.h"

// The plain sums that stand in where Winograd's algorithm would lose a zero, a tie or the place of a NaN. The weights
// are plain, and each class takes its scratch memory from `scratch_end` on.
namespace regraft::cpu::winograd {

/// Whether a filter is pruned, symmetric or on a coarse grid. It then gives equal sums for windows that differ.
bool has_patterned_filter(const Geometry& geometry, const float* weights);

/// Whether both operands of a gradient of the weights are on coarse grids.
bool are_coarse(const Geometry& geometry, const float* x, const float* grad);

/// Computes what the plans of the tiles leave over, as a matmul with a row for each window.
class DirectConvolution {
 public:
  DirectConvolution(const Geometry& geometry, size_t& scratch_end);

  /// `plans` and `next` are as a RepeatFinder gives them.
  void operator()(const Operands& operands, const TilePlan* plans, const int32_t* next, void* scratch) const;

 private:
  struct Job {
    int32_t image;
    int32_t pixel;
    /// -1 for a leader, which takes all channels to all its followers.
    int32_t first_channel;
  };

  std::span<const Job> list_jobs(const TilePlan* plans, Job* jobs) const;
  void pack(const float* weights, float* panels) const;
  BlockedMatmul matmul_of(int64_t rows) const;

  Geometry geometry_;
  int threads_;
  int64_t thread_floats_;
  Piece<Job> jobs_;
  Piece<float> panels_;
  Piece<float> work_;
};

/// The whole gradient of the weights, as a matmul that sums over the windows.
class DirectGradient {
 public:
  DirectGradient(const Geometry& geometry, size_t& scratch_end);

  void operator()(const float* x, const float* grad, float* result, void* scratch) const;

 private:
  Geometry geometry_;
  int64_t rows_;
  BlockedMatmul matmul_;
  Piece<float> windows_;
  Piece<float> grads_;
  Piece<float> sums_;
  Piece<std::byte> work_;
};

/// Settles those elements of a gradient of the weights that are no larger than Winograd's rounding.
class DoubtResolver {
 public:
  DoubtResolver(const Geometry& geometry, size_t& scratch_end);

  /// `doubts` has a mask of taps for each kernel. Returns false if a DirectGradient would be quicker.
  bool operator()(const float* x, const float* grad, const uint16_t* doubts, float* result, void* scratch) const;

 private:
  struct Doubt {
    int32_t input;
    int16_t tap;
    /// Chance makes one tap of a kernel small. Unless all its terms are zero, it can stay as it is.
    bool is_alone;
    float sum;
  };

  bool resolve(const float* x, const float* grad, int64_t output, std::span<Doubt> open, float* result) const;
  int64_t filter_cost() const { return geometry_.in.channels * kTaps * kSide; }

  Geometry geometry_;
  Piece<Doubt> lists_;
};

}  // namespace regraft::cpu::winograd
