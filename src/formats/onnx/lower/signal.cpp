// Fourier transforms, windows and filter banks. All are worked out in float64.
#include <cmath>
#include <numbers>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

constexpr double kTau = 2 * std::numbers::pi;

Tensor wide(Tensor x) { return as(x, DType::float64); }
Tensor scalar_size(Tensor x) { return as(to_scalar(x), DType::int64); }

struct Complex {
  Tensor real;
  Tensor imaginary;

  template <class Function>
  Complex map(Function function) const {
    return {function(real), function(imaginary)};
  }
};

/// A file has the parts along a last axis, of size 1 for a real signal.
Complex from_parts(Tensor x) {
  const int64_t parts = constant_integers(dim_of(x, -1), "the size of the last axis")[0];
  if (parts != 1 && parts != 2) fail("the last axis must hold 1 or 2 parts, but the signal is {}", x);
  const Tensor real = wide(take(x, 0, -1));
  return {real, parts == 2 ? wide(take(x, 1, -1)) : zeros_like(real)};
}

Complex product(const Complex& a, const Complex& b, Tensor (*times)(const Operand&, const Operand&)) {
  return {times(a.real, b.real) - times(a.imaginary, b.imaginary),
          times(a.real, b.imaginary) + times(a.imaginary, b.real)};
}

/// exp(-2 pi i row column / order)
Complex roots_of_unity(Tensor rows, Tensor columns, Tensor order) {
  const Tensor angles = wide(fmod(expand_dims(iota(rows), {1}) * iota(columns), order)) * -kTau / order;
  return {cos(angles), sin(angles)};
}

/// The largest divisor that is at most the square root, or 1 if the size is unknown or not worth splitting.
int64_t factor_of(Tensor size) {
  constexpr int64_t kLargestDirect = 64;
  const int64_t known = size->known() ? size->known().to_integers()[0] : 0;
  int64_t factor = known > kLargestDirect ? std::lround(std::sqrt(known)) : 1;
  while (known % factor != 0) --factor;
  return factor;
}

/// Along the last axis: a matrix product for a short one, and Cooley and Tukey's two passes for a long one.
Complex fourier(const Complex& x) {
  const Tensor size = dim_of(x.real, -1);
  const int64_t factor = factor_of(size);
  if (factor == 1) return product(x, roots_of_unity(size, size, size), matmul);
  const Tensor rows = to_indices(graph_of(size), factor);
  const Tensor columns = truncate_divide(size, factor);
  const int rank = x.real.rank();
  const auto flipped = [](Tensor part) { return swapaxes(part, -1, -2); };
  const Complex grid = x.map([&](Tensor part) {
    return reshape(part, {dims_between(part, 0, rank - 1), rows, columns});
  });
  const Complex first = product(fourier(grid.map(flipped)), roots_of_unity(columns, rows, size), multiply);
  return fourier(first.map(flipped)).map([&](Tensor part) { return merge_axes(flipped(part), rank - 1, rank + 1); });
}

/// Crops the last axis, or pads it with zeros.
Complex with_length(const Complex& x, Tensor length) {
  return x.map([&](Tensor part) {
    return pad(part, Shape(part.rank()), {Array(Shape(part.rank() - 1)), length - dim_of(part, -1)});
  });
}

Tensor half_of(Tensor length) { return truncate_divide(length, 2) + 1; }

Tensor dft(const OnnxNode& n) {
  const Tensor input = n.input(0);
  const bool inverse = n.flag("inverse");
  const bool onesided = n.flag("onesided");
  const int64_t given = n.optional_input(2) ? constant_integers(to_scalar(n.input(2)), "the axis")[0]
                                            : n.attr("axis", n.opset() < 20 ? 1 : -2);
  const int axis = wrap_axis(given, input.rank());
  if (axis == input.rank() - 1) fail("the last axis holds the real and imaginary parts, and cannot be transformed");
  const Tensor size = dim_of(input, axis);
  const Tensor length = n.optional_input(1) ? scalar_size(n.input(1)) : inverse && onesided ? 2 * (size - 1) : size;

  Complex x = with_length(from_parts(input).map([&](Tensor part) { return moveaxis(part, axis, -1); }), length);
  std::vector<Operand> parts;
  if (!inverse) {
    x = onesided ? with_length(fourier(x), half_of(length)) : fourier(x);
    parts = {x.real, x.imaginary};
  } else {
    if (onesided) {
      // A frequency stands for its mirror image too, unless it is its own.
      const Tensor doubled = 2 * iota(length);
      x = x.map(
          [&](Tensor part) { return part * where(doubled > length, 0, where(equal(doubled % length, 0), 1, 2)); });
    }
    // Exchanging the parts before and after inverts the transform.
    x = fourier({x.imaginary, x.real});
    parts = {x.imaginary / length};
    if (!onesided) parts.emplace_back(x.real / length);
  }
  return as(moveaxis(stack(parts, -1), -2, axis), input.dtype());
}

Tensor stft(const OnnxNode& n) {
  // PyTorch leaves off the axis of the parts.
  const Tensor input = n.input(0).rank() == 2 ? expand_dims(n.input(0), {2}) : n.input(0);
  const Tensor window = n.optional_input(2);
  const Tensor step = scalar_size(n.input(1));
  const Tensor samples = dim_of(input, -2);
  const Tensor length = n.optional_input(3) ? scalar_size(n.input(3)) : window ? dim_of(window, 0) : samples;
  const Tensor starts =
      iota(floor_divide(samples - length, require(step, step > 0, "the step must be positive")) + 1) * step;
  const Complex frames = from_parts(input).map([&](Tensor part) {
    const Tensor framed = take(part, expand_dims(starts, {1}) + iota(length), -1);
    return window ? framed * window : framed;
  });
  const Complex spectrum = n.flag("onesided", true) ? with_length(fourier(frames), half_of(length)) : fourier(frames);
  return as(stack({spectrum.real, spectrum.imaginary}, -1), input.dtype());
}

/// a - b cos(t) + c cos(2 t), over one turn.
Tensor cosine_window(const OnnxNode& n, double a, double b, double c = 0) {
  const Tensor size = scalar_size(n.input(0));
  const Tensor turn = wide(iota(size)) * kTau / (n.flag("periodic", true) ? size : size - 1);
  return as(a - b * cos(turn) + c * cos(2 * turn), n.dtype("output_datatype", DType::float32));
}

/// Triangles whose corners are evenly spaced in mels, and then moved down to whole bins.
Tensor mel_weight_matrix(const OnnxNode& n) {
  const Tensor bands = scalar_size(n.input(0));
  const Tensor length = scalar_size(n.input(1));
  const auto pitch = [&](size_t input) { return log1p(wide(to_scalar(n.input(input))) / 700); };
  const Tensor hertz = 700 * expm1(pitch(3) + (pitch(4) - pitch(3)) / (bands + 2) * iota(bands + 2));
  const Tensor corners = floor((length + 1) * hertz / scalar_size(n.input(2)));
  const auto corner = [&](int offset) { return slice(corners, {offset}, {bands + offset}, {0}); };

  const Tensor bins = wide(expand_dims(iota(half_of(length)), {1}));
  const Tensor rising = (bins - corner(0)) / maximum(corner(1) - corner(0), 1);
  const Tensor falling = (corner(2) - bins) / maximum(corner(2) - corner(1), 1);
  const Tensor weights = where(equal(bins, corner(1)), 1, relu(where(bins < corner(1), rising, falling)));
  return as(weights, n.dtype("output_datatype", DType::float32));
}

constexpr Operands kNone = Operands::none();

constexpr Lowering kSignals[] = {
    {"DFT", 17, dft, {0}},
    {"STFT", 17, stft, {0, 2}},
    {"HannWindow", 17, [](const OnnxNode& n) { return cosine_window(n, 0.5, 0.5); }, kNone},
    {"HammingWindow", 17, [](const OnnxNode& n) { return cosine_window(n, 25.0 / 46, 21.0 / 46); }, kNone},
    {"HammingWindow", 29,
     [](const OnnxNode& n) { return cosine_window(n, n.attr("alpha", 0.54f), n.attr("beta", 0.46f)); }, kNone},
    {"BlackmanWindow", 17, [](const OnnxNode& n) { return cosine_window(n, 0.42, 0.5, 0.08); }, kNone},
    {"MelWeightMatrix", 17, mel_weight_matrix, kNone},
};

}  // namespace

Lowerings signal_lowerings() { return kSignals; }

}  // namespace regraft::onnx
