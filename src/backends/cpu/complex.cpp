// Joining and splitting complex numbers, and the Fourier transform.
#include "ops/complex.h"

#include <algorithm>
#include <bit>
#include <kissfft/kissfft.hh>
#include <memory>
#include <numbers>

#include "array/dispatch.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/parallel.h"
#include "ops/fft.h"

namespace regraft::cpu {
namespace {

/// Sizes that were symbols when the node was built have not been compared yet.
Shape shape_of_parts(const KernelRequest& request) {
  if (request.inputs.size() > 1 && request.shape(0) != request.shape(1))
    fail("the real and imaginary parts have the shapes {} and {}", request.shape(0), request.shape(1));
  return request.shape();
}

Kernel make_complex(const KernelRequest& request) {
  return dispatch_float(request.dtype(), [count = element_count(shape_of_parts(request))]<class T>(T) -> Kernel {
    return {[count](const Buffers& buffers) {
      parallel_for(count, 2, [re = buffers.in<T>(0), im = buffers.in<T>(1), z = buffers.out<T>()](Range range) {
        for (int64_t i = range.begin; i < range.end; ++i) {
          z[2 * i] = re[i];
          z[2 * i + 1] = im[i];
        }
      });
    }};
  });
}

template <int Part>
Kernel make_part(const KernelRequest& request) {
  return dispatch_float(request.outputs[0].dtype, [count = element_count(request.shape())]<class T>(T) -> Kernel {
    return {[count](const Buffers& buffers) {
      parallel_for(count, 2, [z = buffers.in<T>(), part = buffers.out<T>()](Range range) {
        for (int64_t i = range.begin; i < range.end; ++i) part[i] = z[2 * i + Part];
      });
    }};
  });
}

// Float32 is transformed in doubles too. KISS FFT is no slower on them, and would round its twiddle factors badly.
using Point = std::complex<double>;

/// Whether KISS FFT has butterflies for all the prime factors. For others it is quadratic, and not safe in threads.
bool is_smooth(int64_t length) {
  int64_t rest = length;
  for (const int factor : {2, 3, 5}) {
    while (rest % factor == 0) rest /= factor;
  }
  return rest == 1 && length > 1;
}

/// The transform of one row. Bluestein's method turns any length into a convolution of a smooth one.
class FourierPlan {
 public:
  FourierPlan(int64_t length, bool is_real)
      : length_(length),
        is_halved_(is_real && length % 2 == 0 && is_smooth(length / 2)),
        size_(is_smooth(length) ? length : smooth_from(2 * length - 1)),
        library_(is_halved_ ? length / 2 : size_, false) {
    if (size_ == length) return;
    std::vector<Point> taps(size_);
    for (int64_t k = 0, square = 0; k < length; square = (square + 2 * k++ + 1) % (2 * length)) {
      chirp_.push_back(std::polar(1.0, -std::numbers::pi * static_cast<double>(square) / static_cast<double>(length)));
      taps[k] = taps[(size_ - k) % size_] = std::conj(chirp_[k]) / static_cast<double>(size_);
    }
    filter_.resize(size_);
    library_.transform(taps.data(), filter_.data());
  }

  /// How many points of working memory a row needs.
  int64_t room() const { return 2 * size_; }

  /// Returns the spectrum, in the second half of `room`, where `re` may lie too. `im` is null for a real signal.
  template <class T>
  const Point* operator()(const T* re, const T* im, Point* room) const {
    Point* const spectrum = room + size_;
    if (is_halved_) {
      double* const samples = &reinterpret_cast<double(&)[2]>(*room)[0];
      std::copy_n(re, length_, samples);
      library_.transform_real(samples, spectrum);
      // The last frequency comes packed beside the first.
      spectrum[length_ / 2] = spectrum[0].imag();
      spectrum[0].imag(0);
      return spectrum;
    }
    for (int64_t k = 0; k < length_; ++k) room[k] = {re[k], im ? im[k] : 0};
    for (size_t k = 0; k < chirp_.size(); ++k) room[k] *= chirp_[k];
    std::fill(room + length_, spectrum, 0);
    library_.transform(room, spectrum);
    if (!chirp_.empty()) {
      // Between two conjugations, the transform is its own inverse.
      for (int64_t k = 0; k < size_; ++k) room[k] = std::conj(spectrum[k] * filter_[k]);
      library_.transform(room, spectrum);
      for (int64_t k = 0; k < length_; ++k) spectrum[k] = std::conj(spectrum[k]) * chirp_[k];
    }
    // Rounding must not put these on either side of the cut of `angle`.
    if (!im) spectrum[0].imag(0);
    if (!im && length_ % 2 == 0) spectrum[length_ / 2].imag(0);
    return spectrum;
  }

 private:
  static int64_t smooth_from(int64_t size) {
    while (!is_smooth(size)) ++size;
    return size;
  }

  int64_t length_;
  /// Whether pairs of real samples are transformed as half as many complex ones.
  bool is_halved_;
  int64_t size_;
  kissfft<double> library_;
  std::vector<Point> chirp_;
  std::vector<Point> filter_;
};

/// Calls `transform(plan, room, buffers, row)` for each row of a signal of this shape.
template <class Transform>
Kernel row_by_row(const Shape& signal, bool is_real, Transform transform) {
  const int64_t rows = element_count(signal) / signal.back();
  const auto plan = std::make_shared<const FourierPlan>(signal.back(), is_real);
  const int64_t cost = kScalarCost * plan->room() * std::bit_width(static_cast<uint64_t>(signal.back()));
  const auto run = [=](const Buffers& buffers) {
    parallel_for(rows, cost, [&](Range range) {
      Point* const room = static_cast<Point*>(buffers.scratch) + range.thread * plan->room();
      for (int64_t row = range.begin; row < range.end; ++row) transform(*plan, room, buffers, row);
    });
  };
  return {run, threads_for(rows, cost) * plan->room() * sizeof(Point)};
}

Kernel make_fft(const KernelRequest& request) {
  const bool is_real = request.inputs.size() == 1;
  const int64_t length = shape_of_parts(request).back();
  const int64_t bins = request.output_shape().back();
  return dispatch_float(request.dtype(), [&]<class T>(T) {
    return row_by_row(request.shape(), is_real, [=](const auto& plan, Point* room, const Buffers& io, int64_t row) {
      const Point* spectrum = plan(io.in<T>(0) + row * length, is_real ? nullptr : io.in<T>(1) + row * length, room);
      for (int64_t k = 0; k < bins; ++k) {
        io.out<T>(0)[row * bins + k] = static_cast<T>(spectrum[k].real());
        io.out<T>(1)[row * bins + k] = static_cast<T>(spectrum[k].imag());
      }
    });
  });
}

/// As a Hartley transform: the forward one of a real signal whose even and odd halves are the two parts.
Kernel make_rfft_transpose(const KernelRequest& request) {
  const int64_t bins = shape_of_parts(request).back();
  const int64_t length = request.output_shape().back();
  return dispatch_float(request.dtype(), [&]<class T>(T) {
    return row_by_row(request.output_shape(), true, [=](const auto& plan, Point* room, const Buffers& io, int64_t row) {
      const T* re = io.in<T>(0) + row * bins;
      const T* im = io.in<T>(1) + row * bins;
      // In doubles, or a large imaginary part would round the real one.
      double* const halves = reinterpret_cast<double*>(room + plan.room() / 2);
      std::copy_n(re, bins, halves);
      for (int64_t k = 1; 2 * k < length; ++k) {
        halves[k] = (double{re[k]} + im[k]) / 2;
        halves[length - k] = (double{re[k]} - im[k]) / 2;
      }
      const Point* spectrum = plan(halves, static_cast<const double*>(nullptr), room);
      T* x = io.out<T>() + row * length;
      for (int64_t k = 0; k < bins; ++k) x[k] = static_cast<T>(spectrum[k].real() + spectrum[k].imag());
      for (int64_t k = 1; 2 * k < length; ++k) x[length - k] = static_cast<T>(spectrum[k].real() - spectrum[k].imag());
    });
  });
}

constexpr KernelEntry kComplexKernels[] = {
    {.op = &ops::complex_op, .make = make_complex},
    {.op = &ops::real_op, .make = make_part<0>},
    {.op = &ops::imag_op, .make = make_part<1>},
    {.op = &ops::fft_op, .make = make_fft},
    {.op = &ops::rfft_transpose_op, .make = make_rfft_transpose},
};

}  // namespace

KernelTable complex_kernels() { return kComplexKernels; }

}  // namespace regraft::cpu
