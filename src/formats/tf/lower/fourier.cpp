// Fourier transforms, and the ops that make complex numbers and take them apart.
//
// No dtype is complex, so a complex tensor is a list of its two parts, which every other op refuses.
#include <numbers>

#include "formats/tf/lower/common.h"

namespace regraft::tf {
namespace {

using namespace ops;

struct Complex {
  Tensor real;
  Tensor imaginary;
};

Complex parts_of(Tensor z) {
  if (!z->type().is_list()) fail("expected a complex tensor, got {}", z->type());
  return {list_get(z, 0), list_get(z, 1)};
}

Tensor from_parts(const Complex& z) {
  const Tensor holes = list_new(to_indices(graph_of(z.real), 2), z.real.dtype());
  return list_set(list_set(holes, 0, z.real), 1, z.imaginary);
}

Tensor make_complex(Tensor real, Tensor imaginary) {
  const Tensor shape = shape_of(real + imaginary);
  return from_parts({broadcast_to(real, shape), broadcast_to(imaginary, shape)});
}

Tensor real_part(Tensor z) { return parts_of(z).real; }
Tensor imaginary_part(Tensor z) { return parts_of(z).imaginary; }
Tensor conjugate(Tensor z) { return from_parts({real_part(z), -imaginary_part(z)}); }
Tensor angle(Tensor z) { return arctan2(imaginary_part(z), real_part(z)); }
Tensor magnitude(Tensor z) { return norm(stack({real_part(z), imaginary_part(z)}), {0}); }

/// exp(-2 pi i j k / length) for `rows` values of j and `columns` of k, or with `inverse` its conjugate over `length`.
Complex fourier_matrix(Tensor rows, Tensor columns, Tensor length, bool inverse, DType dtype) {
  const Tensor turns = cast(fmod(expand_dims(iota(rows), {1}) * iota(columns), length), DType::float64) / length;
  const Tensor phase = (inverse ? 2 : -2) * std::numbers::pi * turns;
  const auto scaled = [&](Tensor x) { return cast(inverse ? x / length : x, dtype); };
  return {scaled(cos(phase)), scaled(sin(phase))};
}

Tensor multiply_along(Tensor x, Tensor matrix, int axis) {
  return moveaxis(matmul(moveaxis(x, axis, -1), matrix), -1, axis);
}

/// Transforms the axes from `first` up to but not including `end`, both counted from the last.
Complex transform(Complex z, int first, int end, bool inverse) {
  for (int axis = first; axis < end; ++axis) {
    const Tensor length = dim_of(z.real, axis);
    const Complex w = fourier_matrix(length, length, length, inverse, z.real.dtype());
    z = {multiply_along(z.real, w.real, axis) - multiply_along(z.imaginary, w.imaginary, axis),
         multiply_along(z.real, w.imaginary, axis) + multiply_along(z.imaginary, w.real, axis)};
  }
  return z;
}

template <int Rank, bool Inverse>
Tensor complex_fft(const TfNode& n) {
  return from_parts(transform(parts_of(n.input(0)), -Rank, 0, Inverse));
}

Tensor lengths_of(const TfNode& n, int rank) { return reshape(to_indices(n.graph(), n.input(1)), {rank}); }

/// Cuts the last axes down to these sizes.
Tensor crop_to(Tensor x, Tensor sizes, int rank) {
  const Axes axes = axis_range(-rank, 0);
  require(x, all(dims_of(x, axes) >= sizes), "the input is shorter than `fft_length` needs");
  return reshape(slice(x, Shape(rank, 0), sizes, axes), {dims_between(x, 0, x.rank() - rank), sizes});
}

/// How many frequencies a real signal has, not counting those that mirror others.
Tensor bin_count(Tensor length) { return truncate_divide(length, 2) + 1; }

template <int Rank>
Tensor real_fft(const TfNode& n) {
  const Tensor x = crop_to(n.input(0), lengths_of(n, Rank), Rank);
  const Tensor length = dim_of(x, -1);
  const Complex w = fourier_matrix(length, bin_count(length), length, false, x.dtype());
  return from_parts(transform({matmul(x, w.real), matmul(x, w.imaginary)}, -Rank, -1, false));
}

template <int Rank>
Tensor inverse_real_fft(const TfNode& n) {
  const Tensor length = take(lengths_of(n, Rank), -1);
  const Tensor bins = bin_count(length);
  const Tensor sizes = to_vector(n.graph(), {slice(lengths_of(n, Rank), {0}, {-1}, {0}), bins});
  const Complex given = parts_of(n.input(0));
  const Complex z =
      transform({crop_to(given.real, sizes, Rank), crop_to(given.imaginary, sizes, Rank)}, -Rank, -1, true);
  const Complex w = fourier_matrix(bins, length, length, true, z.real.dtype());
  const Tensor copies = where(equal(iota(bins), 0) | equal(2 * iota(bins), length), 1, 2);
  return matmul(z.real * copies, w.real) - matmul(z.imaginary * copies, w.imaginary);
}

constexpr Lowering kFourier[] = {
    {"Complex", binary<make_complex>},
    {"Real", unary<real_part>},
    {"Imag", unary<imaginary_part>},
    {"Conj", unary<conjugate>},
    {"Angle", unary<angle>},
    {"ComplexAbs", unary<magnitude>},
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
};

}  // namespace

Lowerings fourier_lowerings() { return kFourier; }

}  // namespace regraft::tf
