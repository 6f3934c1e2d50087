// Fourier transforms, windows and filter banks. The last two are worked out in float64.
#include <numbers>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"
#include "nn/fft.h"

namespace regraft::onnx {
namespace {

using namespace ops;

constexpr double kTau = 2 * std::numbers::pi;

Tensor wide(Tensor x) { return as(x, DType::float64); }
Tensor scalar_size(Tensor x) { return as(to_scalar(x), DType::int64); }

/// A file has the parts along a last axis, of size 1 for a real signal.
Tensor from_parts(Tensor x) {
  const int64_t parts = constant_integers(dim_of(x, -1), "the size of the last axis")[0];
  if (parts != 1 && parts != 2) fail("the last axis must hold 1 or 2 parts, but the signal is {}", x);
  return parts == 2 ? view_as_complex(x) : squeeze(x, {-1});
}

Tensor to_parts(const OnnxNode& n, Tensor z) {
  return as(is_complex(z.dtype()) ? view_as_real(z) : expand_dims(z, {-1}), n.input(0).dtype());
}

Tensor dft(const OnnxNode& n) {
  const Tensor x = from_parts(n.input(0));
  const int64_t given = n.optional_input(2) ? constant_integers(to_scalar(n.input(2)), "the axis")[0]
                                            : n.attr("axis", n.opset() < 20 ? 1 : -2);
  const int axis = wrap_axis(given, x.rank() + 1);
  if (axis == x.rank()) fail("the last axis holds the real and imaginary parts, and cannot be transformed");
  std::optional<Operand> length;
  if (n.optional_input(1)) length = scalar_size(n.input(1));
  const bool onesided = n.flag("onesided");
  if (n.flag("inverse")) return to_parts(n, onesided ? irfft(x, length, axis) : ifft(x, length, axis));
  return to_parts(n, spectrum_of(length ? with_length(x, axis, *length) : x, axis, onesided));
}

Tensor short_time_dft(const OnnxNode& n) {
  // PyTorch leaves off the axis of the parts.
  const Tensor x = n.input(0).rank() == 2 ? n.input(0) : from_parts(n.input(0));
  const Tensor window = n.optional_input(2);
  const Tensor step = scalar_size(n.input(1));
  const Tensor length = n.optional_input(3) ? scalar_size(n.input(3)) : window ? dim_of(window, 0) : dim_of(x, -1);
  const Tensor frames = frames_of(x, length, require(step, step > 0, "the step must be positive"));
  return to_parts(n, spectrum_of(window ? frames * window : frames, -1, n.flag("onesided", true)));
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

  const Tensor bins = wide(expand_dims(iota(bin_count(length)), {1}));
  const Tensor rising = (bins - corner(0)) / maximum(corner(1) - corner(0), 1);
  const Tensor falling = (corner(2) - bins) / maximum(corner(2) - corner(1), 1);
  const Tensor weights = where(equal(bins, corner(1)), 1, relu(where(bins < corner(1), rising, falling)));
  return as(weights, n.dtype("output_datatype", DType::float32));
}

constexpr Lowering kSignals[] = {
    {"DFT", 17, dft, {0}},
    {"STFT", 17, short_time_dft, {0, 2}},
    {"HannWindow", 17, [](const OnnxNode& n) { return cosine_window(n, 0.5, 0.5); }, kNoInputs},
    {"HammingWindow", 17, [](const OnnxNode& n) { return cosine_window(n, 25.0 / 46, 21.0 / 46); }, kNoInputs},
    {"HammingWindow", 29,
     [](const OnnxNode& n) { return cosine_window(n, n.attr("alpha", 0.54f), n.attr("beta", 0.46f)); }, kNoInputs},
    {"BlackmanWindow", 17, [](const OnnxNode& n) { return cosine_window(n, 0.42, 0.5, 0.08); }, kNoInputs},
    {"MelWeightMatrix", 17, mel_weight_matrix, kNoInputs},
};

}  // namespace

Lowerings signal_lowerings() { return kSignals; }

}  // namespace regraft::onnx
