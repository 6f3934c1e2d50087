#include "nn/fft.h"

#include "ops/all.h"

namespace regraft::ops {
namespace {

/// Calls `transform(x, n)` with the axis last, in 32 bits or more. Without `n`, that is null.
Tensor along_last_axis(const char* name, Tensor x, const std::optional<Operand>& n, int64_t axis, bool gives_real,
                       const std::function<Tensor(Tensor, Tensor)>& transform) {
  check_operand(x);
  ir::Graph& graph = graph_of(x);
  const DType dtype = complex_dtype(x.dtype());
  Tensors inputs{to_tensor(graph, x, is_complex(x.dtype()) ? dtype : real_dtype(dtype))};
  if (n) inputs.push_back(reshape(to_indices(graph, *n), Shape{}));
  if (n) inputs[1] = require(inputs[1], inputs[1] > 0, "a Fourier transform needs at least one point");
  return when_ranked(name, inputs, gives_real ? real_dtype(dtype) : dtype, [=](const Tensors& in) {
    const bool is_last = wrap_axis(axis, in[0].rank()) == in[0].rank() - 1;
    const Tensor y = transform(is_last ? in[0] : moveaxis(in[0], axis, -1), in.size() > 1 ? in[1] : Tensor());
    return is_last ? y : moveaxis(y, -1, axis);
  });
}

Tensor normalized(Tensor x, Tensor length, bool inverse, FftNorm norm) {
  if (norm == (inverse ? FftNorm::forward : FftNorm::backward)) return x;
  const Tensor count = cast(length, x.dtype());
  return x / (norm == FftNorm::ortho ? sqrt(count) : count);
}

/// `parts` is one tensor for a real signal that is to give half a spectrum.
Tensor scaled_transform(Tensors parts, Tensor n, bool inverse, FftNorm norm) {
  for (Tensor& part : parts) part = n ? with_length(part, -1, n) : part;
  const Tensor length = dim_of(parts[0], -1);
  parts = fft_parts(parts, inverse);
  return complex(normalized(parts[0], length, inverse, norm), normalized(parts[1], length, inverse, norm));
}

Tensor complex_transform(Tensor x, const std::optional<Operand>& n, int64_t axis, FftNorm norm, bool inverse) {
  return along_last_axis(inverse ? "ifft" : "fft", x, n, axis, false, [=](Tensor z, Tensor length) {
    return scaled_transform({real(z), imag(z)}, length, inverse, norm);
  });
}

/// For each frame, the positions of its samples.
Tensor frame_positions(Tensor count, Tensor length, Tensor hop) {
  return expand_dims(iota(count) * hop, {1}) + iota(length);
}

/// What `stft` and `istft` make of their options.
struct Framing {
  Tensor length;
  Tensor hop;
  /// As long as a frame.
  Tensor window;

  Framing(Tensor x, int64_t n_fft, const StftOptions& options) {
    const int64_t step = options.hop_length.value_or(n_fft / 4);
    const int64_t width = options.win_length.value_or(n_fft);
    if (step < 1 || width < 1 || width > n_fft)
      fail("expected 0 < hop_length and 0 < win_length <= n_fft, got {}, {} and {}", step, width, n_fft);
    ir::Graph& graph = graph_of(x);
    length = to_indices(graph, n_fft);
    hop = to_indices(graph, step);
    const Operand given = options.window.value_or(Array(std::vector(width, 1.0)));
    const DType precision = complex_dtype(x.dtype());
    const DType dtype = given.literal() ? given.literal().dtype() : given.tensor().dtype();
    window = to_tensor(graph, given, is_complex(dtype) ? precision : real_dtype(precision));
    if (!compatible(window->type(), Type::of(window.dtype(), {width})))
      fail("the window must have win_length = {} samples, but is {}", width, window->type());
    window = pad(reshape(window, {width}), {(n_fft - width) / 2}, {(n_fft - width + 1) / 2});
  }
};

Tensor pad_last_axis(Tensor x, int64_t margin, PadMode mode) {
  return when_ranked("pad", {x}, x.dtype(), [=](const Tensors& in) {
    Shape margins(in[0].rank());
    margins[wrap_axis(-1, in[0].rank())] = margin;
    return pad(in[0], margins, margins, mode);
  });
}

/// The transpose of `frames_of`.
Tensor overlap_add(Tensor frames, Tensor hop) {
  const Tensor count = dim_of(frames, -2);
  const Tensor length = dim_of(frames, -1);
  const Sizes shape{dims_between(frames, 0, frames.rank() - 2), (count - 1) * hop + length};
  const Tensor zeros = full(graph_of(frames), shape, 0, frames.dtype());
  return put(zeros, frame_positions(count, length, hop), frames, -1, Combine::add);
}

}  // namespace

Tensor bin_count(Tensor length) { return truncate_divide(length, 2) + 1; }

Tensor fft(Tensor x, const std::optional<Operand>& n, int64_t axis, FftNorm norm) {
  return complex_transform(x, n, axis, norm, false);
}

Tensor ifft(Tensor x, const std::optional<Operand>& n, int64_t axis, FftNorm norm) {
  return complex_transform(x, n, axis, norm, true);
}

Tensor rfft(Tensor x, const std::optional<Operand>& n, int64_t axis, FftNorm norm) {
  if (is_complex(x.dtype())) fail(Error::Kind::dtype, "rfft: expected a real signal, got {}; use fft", x);
  return along_last_axis("rfft", x, n, axis, false,
                         [=](Tensor signal, Tensor length) { return scaled_transform({signal}, length, false, norm); });
}

Tensor irfft(Tensor x, const std::optional<Operand>& n, int64_t axis, FftNorm norm) {
  return along_last_axis("irfft", x, n, axis, true, [=](Tensor z, Tensor length) {
    if (!length) length = 2 * (dim_of(z, -1) - 1);
    z = with_length(z, -1, bin_count(length));
    // A frequency stands for its mirror image too, unless it is its own. Then it has no imaginary part.
    const Tensor doubled = 2 * iota(bin_count(length));
    const Tensor is_own = equal(doubled, 0) | equal(doubled, length);
    const Tensor weights = cast(where(is_own, 1, 2), real_dtype(z.dtype()));
    const Tensor signal = emit(rfft_transpose_op, {real(z) * weights, where(is_own, 0, imag(z) * weights), length});
    // Scaled last, so that terms which cancel are not rounded first.
    return normalized(signal, length, true, norm);
  });
}

Tensor fftn(Tensor x, const Axes& axes, bool inverse) {
  for (const int64_t axis : axes) x = complex_transform(x, {}, axis, FftNorm::backward, inverse);
  return x;
}

Tensor spectrum_of(Tensor x, int64_t axis, bool onesided) {
  if (onesided && !is_complex(x.dtype())) return rfft(x, {}, axis);
  return onesided ? with_length(fft(x, {}, axis), axis, bin_count(dim_of(x, axis))) : fft(x, {}, axis);
}

Tensor frames_of(Tensor x, Tensor length, Tensor hop) {
  const Tensor spare = dim_of(x, -1) - length;
  x = require(x, spare >= 0, "the signal is shorter than one frame");
  return take(x, frame_positions(truncate_divide(spare, hop) + 1, length, hop), -1);
}

Tensor stft(Tensor x, int64_t n_fft, const StftOptions& options) {
  const auto [length, hop, window] = Framing(x, n_fft, options);
  const Tensor frames =
      frames_of(options.center ? pad_last_axis(x, n_fft / 2, options.pad_mode) : x, length, hop) * window;
  const bool onesided = options.onesided.value_or(!is_complex(frames.dtype()));
  if (onesided && is_complex(frames.dtype())) fail("the spectrum of a complex signal cannot be onesided");
  return swapaxes((onesided ? rfft : fft)(frames, {}, -1, options.normalized ? FftNorm::ortho : FftNorm::backward), -1,
                  -2);
}

Tensor istft(Tensor spectrum, int64_t n_fft, const StftOptions& options) {
  if (!is_complex(spectrum.dtype())) fail(Error::Kind::dtype, "istft: expected a complex spectrum, got {}", spectrum);
  const Framing framing(spectrum, n_fft, options);
  const Dim& bins = spectrum->type().dim(-2);
  const bool onesided = options.onesided.value_or(!options.return_complex && bins != n_fft);
  if (options.return_complex ? onesided : is_complex(framing.window.dtype()))
    fail("a complex signal or window needs return_complex, and a spectrum that is not onesided");
  const int64_t expected = onesided ? n_fft / 2 + 1 : n_fft;
  spectrum = require(spectrum, equal(dim_of(spectrum, -2), expected),
                     text("expected {} frequencies along the last axis but one of {}", expected, spectrum->type()));
  const FftNorm norm = options.normalized ? FftNorm::ortho : FftNorm::backward;
  const Tensor frames = (options.return_complex ? ifft : irfft)(swapaxes(spectrum, -1, -2), n_fft, -1, norm);

  const Tensor start = to_indices(graph_of(frames), options.center ? n_fft / 2 : 0);
  const auto added_up = [&](Tensor terms) {
    const Tensor total = overlap_add(terms, framing.hop);
    return slice(total, {start}, {options.length ? start + *options.length : dim_of(total, -1) - start}, {-1});
  };
  const Tensor envelope = added_up(broadcast_to(square(framing.window), dims_of(frames, {-2, -1})));
  const Tensor signal = require(added_up(frames * framing.window) / envelope, all(abs(envelope) >= 1e-11),
                                "the windows leave gaps, so the signal cannot be recovered; use a shorter hop_length");
  return options.length ? with_length(signal, -1, *options.length) : signal;
}

}  // namespace regraft::ops
