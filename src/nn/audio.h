#pragma once

#include "ops/builder.h"

// The features of TensorFlow's speech models.
namespace regraft::ops {

/// From [samples, channels] to [channels, frames, frequencies]. Each frame has a periodic Hann window, and is padded to
/// a power of two.
Tensor audio_spectrogram(Tensor audio, int64_t window_size, int64_t stride, bool squared);

struct MelCepstrum {
  /// In hertz.
  double lowest;
  double highest;
  int64_t bands;
  int64_t coefficients;
};

/// Mel-frequency cepstral coefficients, in place of the last axis of a squared spectrogram.
Tensor mfcc(Tensor spectrogram, Tensor sample_rate, const MelCepstrum& how);

}  // namespace regraft::ops
