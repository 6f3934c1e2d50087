#pragma once

#include "ops/fft.h"

// The forms of the Fourier transform that formats need beside those of regraft/ops.h.
namespace regraft::ops {

/// How many frequencies a real signal of this length has, not counting those that mirror others.
Tensor bin_count(Tensor length);

/// `fft` or `ifft` along each of the axes.
Tensor fftn(Tensor x, const Axes& axes, bool inverse);

/// `fft` of a real or a complex signal; if `onesided`, only as many frequencies as a real one has.
Tensor spectrum_of(Tensor x, int64_t axis, bool onesided);

/// From [..., samples] to [..., frames, length], without a last frame that would be short.
Tensor frames_of(Tensor x, Tensor length, Tensor hop);

}  // namespace regraft::ops
