#include "nn/audio.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "ops/all.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

/// A damaged size must not be believed.
constexpr int64_t kLongestWindow = 1 << 24;
constexpr int64_t kMostBands = 1 << 12;

/// Where the root has no slope, it passes no gradient.
Tensor magnitude_of(Tensor power) { return where(equal(power, 0), 0, sqrt(where(equal(power, 0), 1, power))); }

/// [frequencies, bands]: triangles that are evenly spaced in mels, and overlap by half.
Tensor mel_filters(Tensor frequencies, Tensor sample_rate, const MelCepstrum& how) {
  const Tensor step = sample_rate / (2 * cast(frequencies - 1, DType::float32));
  require(step, (frequencies > 1) & (step * frequencies > how.highest),
          "the upper frequency limit lies above half of the sample rate");
  const Tensor hertz = expand_dims(cast(iota(frequencies), DType::float32), {1}) * step;
  const double spacing = std::log((700 + how.highest) / (700 + how.lowest)) / static_cast<double>(how.bands + 1);
  const Tensor place = log1p((hertz - how.lowest) / (700 + how.lowest)) / spacing;
  const Tensor peaks = cast(iota(to_indices(graph_of(step), how.bands)) + 1, DType::float32);
  // As in HTK, the frequency that is nearest to the lower limit is left out.
  return where((hertz - step / 2 > how.lowest) & (hertz < how.highest), relu(1 - abs(place - peaks)), 0);
}

/// [bands, coefficients]: the DCT-II.
Array cosine_basis(const MelCepstrum& how) {
  const auto bands = static_cast<double>(how.bands);
  std::vector<double> basis;
  for (int band = 0; band < how.bands; ++band) {
    for (int i = 0; i < how.coefficients; ++i)
      basis.push_back(std::sqrt(2 / bands) * std::cos(std::numbers::pi * i * (band + 0.5) / bands));
  }
  return {basis, {how.bands, how.coefficients}};
}

}  // namespace

Tensor audio_spectrogram(Tensor audio, int64_t window_size, int64_t stride, bool squared) {
  if (window_size < 2 || window_size > kLongestWindow || stride < 1)
    fail("cannot take windows of {} samples at a stride of {}", window_size, stride);
  std::vector<double> window(window_size);
  for (int i = 0; i < window_size; ++i)
    window[i] = 0.5 - 0.5 * std::cos(2 * std::numbers::pi * i / static_cast<double>(window_size));
  const Tensor channels = transpose(with_rank(audio, 2, "the audio"), {1, 0});
  // A signal that is shorter than the window has no frames.
  const Tensor count = truncate_divide(maximum(dim_of(audio, 0) + (stride - window_size), 0), stride);
  const Tensor places = expand_dims(iota(count) * stride, {1}) + iota(to_indices(graph_of(audio), window_size));
  const Tensor spectrum = rfft(take(channels, places, 1) * Array(window), std::bit_ceil<uint64_t>(window_size));
  const Tensor power = square(real(spectrum)) + square(imag(spectrum));
  return squared ? power : magnitude_of(power);
}

Tensor mfcc(Tensor spectrogram, Tensor sample_rate, const MelCepstrum& how) {
  if (!(0 <= how.lowest && how.lowest < how.highest))
    fail("there is no band from {} to {} Hz", how.lowest, how.highest);
  if (how.coefficients < 1 || how.coefficients > how.bands || how.bands > kMostBands)
    fail("cannot take {} coefficients of {} bands", how.coefficients, how.bands);
  const Tensor filters = mel_filters(dim_of(spectrogram, -1), as(to_scalar(sample_rate), DType::float32), how);
  return matmul(log(maximum(matmul(magnitude_of(spectrogram), filters), 1e-12)), cosine_basis(how));
}

}  // namespace regraft::ops
