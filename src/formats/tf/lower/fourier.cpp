// Fourier transforms over the last `Rank` axes, and the features of audio.
#include "formats/tf/lower/common.h"
#include "nn/audio.h"
#include "nn/fft.h"

namespace regraft::tf {
namespace {

using namespace ops;

template <int Rank, bool Inverse>
Tensor complex_fft(const TfNode& n) {
  return fftn(n.input(0), axis_range(-Rank, 0), Inverse);
}

Tensor fft_lengths(const TfNode& n, int rank) { return reshape(to_indices(n.graph(), n.input(1)), {rank}); }

/// Cuts the last axes down to these sizes.
Tensor crop_to(Tensor x, Tensor sizes, int rank) {
  const Axes axes = axis_range(-rank, 0);
  require(x, all(dims_of(x, axes) >= sizes), "the input is shorter than `fft_length` needs");
  return reshape(slice(x, Shape(rank, 0), sizes, axes), {dims_between(x, 0, x.rank() - rank), sizes});
}

template <int Rank>
Tensor real_fft(const TfNode& n) {
  return fftn(rfft(crop_to(n.input(0), fft_lengths(n, Rank), Rank)), axis_range(-Rank, -1), false);
}

template <int Rank>
Tensor inverse_real_fft(const TfNode& n) {
  const Tensor length = take(fft_lengths(n, Rank), -1);
  const Tensor sizes = to_vector(n.graph(), {slice(fft_lengths(n, Rank), {0}, {-1}, {0}), bin_count(length)});
  return irfft(fftn(crop_to(n.input(0), sizes, Rank), axis_range(-Rank, -1), true), length);
}

Tensor spectrogram(const TfNode& n) {
  return audio_spectrogram(n.input(0), n.attr<int64_t>("window_size"), n.attr<int64_t>("stride"),
                           n.attr("magnitude_squared", false));
}

Tensor cepstrum(const TfNode& n) {
  return mfcc(with_rank(n.input(0), 3, "the spectrogram"), n.input(1),
              {n.attr("lower_frequency_limit", 20.0), n.attr("upper_frequency_limit", 4000.0),
               n.attr("filterbank_channel_count", 40), n.attr("dct_coefficient_count", 13)});
}

constexpr Lowering kFourier[] = {
    {"FFT", complex_fft<1, false>},
    {"FFT2D", complex_fft<2, false>},
    {"FFT3D", complex_fft<3, false>},
    {"IFFT", complex_fft<1, true>},
    {"IFFT2D", complex_fft<2, true>},
    {"IFFT3D", complex_fft<3, true>},
    {"RFFT", real_fft<1>},
    {"RFFT2D", real_fft<2>},
    {"RFFT3D", real_fft<3>},
    {"IRFFT", inverse_real_fft<1>},
    {"IRFFT2D", inverse_real_fft<2>},
    {"IRFFT3D", inverse_real_fft<3>},
    {"AudioSpectrogram", spectrogram},
    {"Mfcc", cepstrum},
};

}  // namespace

Lowerings fourier_lowerings() { return kFourier; }

}  // namespace regraft::tf
