// The definition of a convolution, for any dtype and rank.
#include <algorithm>

#include "array/dispatch.h"
#include "array/index_math.h"
#include "backends/cpu/conv/method.h"
#include "backends/cpu/conv/taps.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/reduction/combine.h"

namespace regraft::cpu {
namespace {

template <class T>
class PlainConvolution {
 public:
  explicit PlainConvolution(const ConvolutionProblem& problem) : problem_(problem), taps_(problem) {}

  void operator()(const Buffers& buffers) const {
    const T* first = buffers.in<T>(0);
    const T* second = buffers.in<T>(1);
    T* out = buffers.out<T>();
    switch (problem_.direction) {
      case Direction::forward:
        std::fill_n(out, element_count(problem_.y), T{});
        return for_each_tap([&](Tap at) { accumulate(out[at.y], first[at.x], second[at.weight]); });
      case Direction::input_grad:
        std::fill_n(out, element_count(problem_.x), T{});
        return for_each_tap([&](Tap at) { accumulate(out[at.x], first[at.y], second[at.weight]); });
      case Direction::weights_grad:
        std::fill_n(out, element_count(problem_.weights), T{});
        return for_each_tap([&](Tap at) { accumulate(out[at.weight], first[at.x], second[at.y]); });
    }
  }

 private:
  static void accumulate(T& sum, T a, T b) { sum = Add::apply(sum, Multiply::apply(a, b)); }

  template <class Body>
  void for_each_tap(const Body& body) const {
    const int64_t inputs = problem_.weights[1];
    const int64_t outputs = problem_.y[1];
    // Threads split the channels that they write to.
    const bool by_input = problem_.direction == Direction::input_grad;
    const int64_t others = by_input ? outputs : inputs;
    const int64_t cost = kScalarCost * problem_.x[0] * others * std::ssize(taps_.rows) * std::ssize(taps_.columns);
    const int64_t channels = by_input ? inputs : outputs;
    const int64_t round = round_up(items_per_round(cost), thread_count());
    for (int64_t first = 0; first < channels; first += round) {
      if (first > 0) allow_interrupt();
      parallel_for(std::min(round, channels - first), cost, [&](Range range) {
        for (int64_t own = first + range.begin; own < first + range.end; ++own) {
          for (int64_t rest = 0; rest < problem_.x[0] * others; ++rest) {
            const int64_t other = rest % others;
            const Tap start = start_of(rest / others, by_input ? own : other, by_input ? other : own);
            for (const Tap& row : taps_.rows) {
              for (const Tap& column : taps_.columns) body(start + row + column);
            }
          }
        }
      });
    }
  }

  /// `from` counts the input channels of the group that `to` is in.
  Tap start_of(int64_t image, int64_t from, int64_t to) const {
    const int64_t inputs = problem_.weights[1];
    const int64_t group = to / (problem_.y[1] / problem_.groups);
    return {(image * problem_.x[1] + group * inputs + from) * taps_.image.x, (to * inputs + from) * taps_.image.weight,
            (image * problem_.y[1] + to) * taps_.image.y};
  }

  ConvolutionProblem problem_;
  Taps taps_;
};

}  // namespace

Kernel make_plain_convolution(const ConvolutionProblem& problem, DType dtype) {
  return dispatch_arithmetic(dtype, [&]<class T>(T) { return Kernel{PlainConvolution<T>(problem)}; });
}

}  // namespace regraft::cpu
