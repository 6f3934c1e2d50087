#include <cmath>
#include <numbers>

#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// TensorFlow's windows are periodic only if their length is even.
Tensor taper(const Call& n, int64_t length, DType dtype) {
  const std::string name = n.word("window");
  if (name != "hann" && name != "hamming") unsupported("the window {} is not supported", quote(name));
  const Tensor steps = cast(iota(to_indices(n.graph(), length)), dtype);
  const double middle = name == "hann" ? 0.5 : 0.54;
  if (length == 1) return ones_like(steps);
  return middle - (1 - middle) * cos(steps * (2 * std::numbers::pi / static_cast<double>(length - length % 2)));
}

/// [frequencies, bands]: triangles that are evenly spaced on the mel scale. None takes the frequency 0.
Tensor mel_filters(const Call& n, int64_t frequencies) {
  // The scale's own factor cancels.
  constexpr double kKnee = 700;
  const auto mel = [](double hertz) { return std::log1p(hertz / kKnee); };
  const auto counted = [&](int64_t count) { return cast(iota(to_indices(n.graph(), count)), DType::float32); };
  const int64_t bands = n.integer("num_mel_bins");
  const double lowest = mel(n.number("min_freq"));
  const double width = (mel(n.number("max_freq")) - lowest) / static_cast<double>(bands + 1);
  const Tensor hertz = expand_dims(counted(frequencies), {1}) * (n.number("sampling_rate") / 2 / (frequencies - 1.0));
  return where(hertz > 0, relu(1 - abs((log1p(hertz / kKnee) - lowest) / width - (counted(bands) + 1))), 0);
}

Tensor mel_spectrogram(const Call& n) {
  const Tensor x = widened(n.to_compute_dtype(to_float(n.x())));
  const int64_t size = n.integer("fft_length");
  StftOptions how{.hop_length = n.integer("sequence_stride")};
  if (n.has("window")) {
    how.win_length = n.integer("sequence_length", size);
    how.window = taper(n, *how.win_length, x.dtype());
  }
  const Tensor spectrum = stft(x, size, how);
  const double exponent = n.number("mag_exp");
  const Tensor energy =
      exponent == 2 ? square(real(spectrum)) + square(imag(spectrum)) : power(abs(spectrum), exponent);
  const Tensor bands = matmul(swapaxes(as(mel_filters(n, size / 2 + 1), x.dtype()), 0, 1), energy);
  if (!n.flag("power_to_db")) return n.to_compute_dtype(bands);
  const double least = n.number("min_power");
  const Tensor decibels = 10 * (log(maximum(bands, least)) / std::numbers::ln10 -
                                std::log10(std::max(std::abs(n.number("ref_power")), least)));
  // The floor is one for the whole batch.
  return n.to_compute_dtype(maximum(decibels, max(decibels) - n.number("top_db")));
}

/// [batch, channels, frequencies, frames], by a kernel that training may change.
Tensor correlate(const Call& n, const char* kernel) {
  const Tensor signals = to_channels_first(n, with_rank(n.x(), 3, "the signal"));
  const int64_t length = n.integer("frame_length");
  Window window = window_of(n, {length});
  window.strides = {n.integer("frame_step", length / 2)};
  const Tensor y = apply_kernel(expand_dims(merge_axes(signals, 0, 2), {1}), n.weight(kernel), {window});
  return reshape(y, {dims_of(signals, {0, 1}), dims_of(y, {1, 2})});
}

Tensor spectrum_by_mode(const Call& n) {
  constexpr double kEpsilon = 1e-7;
  const std::string mode = n.word("mode");
  if (mode == "real" || mode == "imag") return correlate(n, mode == "real" ? "real_kernel" : "imag_kernel");
  const Tensor cosines = correlate(n, "real_kernel");
  const Tensor sines = correlate(n, "imag_kernel");
  if (mode == "angle") return arctan2(sines, cosines);
  if (mode == "stft") return concatenate({cosines, sines}, 2);
  const Tensor energy = square(cosines) + square(sines);
  // All frequencies but the outer two have a mirror image.
  if (mode == "psd") return energy + pad(slice(energy, {1}, {-1}, {2}), {0, 0, 1, 0}, {0, 0, 1, 0});
  if (mode != "magnitude" && mode != "log") fail("there is no mode {}", quote(mode));
  const Tensor magnitude = sqrt(maximum(energy, kEpsilon));
  return mode == "log" ? log(magnitude) : magnitude;
}

Tensor stft_spectrogram(const Call& n) {
  const Tensor y = spectrum_by_mode(n);
  return from_channels_first(n, n.flag("expand_dims") ? swapaxes(y, 2, 3) : merge_axes(y, 1, 3));
}

Weights fourier_kernels(const Config& config) {
  Weights kernels;
  if (config.word("mode") != "imag") kernels.push_back({"real_kernel"});
  if (config.word("mode") != "real") kernels.push_back({"imag_kernel"});
  return kernels;
}

constexpr Lowering kSpectrogramLayers[] = {
    {"MelSpectrogram", mel_spectrogram,
     "fft_length sequence_stride sequence_length window sampling_rate num_mel_bins min_freq max_freq power_to_db "
     "top_db "
     "mag_exp min_power ref_power"},
    {"STFTSpectrogram", stft_spectrogram,
     "mode frame_length frame_step fft_length window periodic scaling padding expand_dims data_format", nullptr,
     fourier_kernels},
};

}  // namespace

Lowerings spectrogram_layers() { return kSpectrogramLayers; }

}  // namespace regraft::keras
