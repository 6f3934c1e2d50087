#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <optional>
#include <utility>

#include "regraft/tensor.h"

/// NumPy-style functions that add nodes to the graph of their arguments. All are differentiable to any order.
#pragma GCC visibility push(default)

namespace regraft::ops {

/// A tensor, or a number or array that takes the dtype of the tensors beside it.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(tensor) {}
  Operand(Array array) : literal_(std::move(array)) {}
  template <Scalar T>
  Operand(T number) : literal_(Array::scalar(number)) {}

  /// Null for a number or an array.
  Tensor tensor() const { return tensor_; }
  const Array& literal() const { return literal_; }

 private:
  Tensor tensor_;
  Array literal_;
};

/// A list of integers, such as a shape: one tensor, or a mix of numbers and of tensors (scalars or vectors) to join.
class Sizes {
 public:
  Sizes(Tensor vector) : parts_{vector} {}
  Sizes(const Shape& numbers) : parts_{Array(numbers)} {}
  Sizes(std::initializer_list<Operand> parts) : parts_(parts) {}
  explicit Sizes(std::vector<Operand> parts) : parts_(std::move(parts)) {}

  const std::vector<Operand>& parts() const { return parts_; }

 private:
  std::vector<Operand> parts_;
};

/// Negative axes count from the end.
using Axes = std::vector<int64_t>;

/// The axes that a reduction removes: all of them unless some are given. An empty Axes reduces nothing.
struct Over {
  Over() = default;
  Over(Axes chosen) : axes(std::move(chosen)) {}
  Over(std::initializer_list<int64_t> chosen) : axes(Axes(chosen)) {}
  std::optional<Axes> axes;
};

inline constexpr bool keep_dims = true;

// Elementwise. Operands broadcast, and mixed dtypes promote: bool < integers < floats < complex, then by width.

Tensor add(const Operand& a, const Operand& b);
Tensor subtract(const Operand& a, const Operand& b);
Tensor multiply(const Operand& a, const Operand& b);
/// Integers are divided as float32.
Tensor divide(const Operand& a, const Operand& b);
Tensor floor_divide(const Operand& a, const Operand& b);
/// Has the sign of `b`, as Python's `%`.
Tensor mod(const Operand& a, const Operand& b);
/// Has the sign of `a`, as C's `%`.
Tensor fmod(const Operand& a, const Operand& b);
Tensor power(const Operand& a, const Operand& b);
/// NaN wins. At a tie each side gets half of the gradient.
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
Tensor arctan2(const Operand& y, const Operand& x);
/// `x` gets the gradient wherever `low <= x <= high`.
Tensor clip(const Operand& x, const Operand& low, const Operand& high);
Tensor where(const Operand& condition, const Operand& if_true, const Operand& if_false);

Tensor negative(Tensor x);
Tensor abs(Tensor x);
Tensor sign(Tensor x);
Tensor floor(Tensor x);
Tensor ceil(Tensor x);
/// Halves go to the even neighbour.
Tensor round(Tensor x);
Tensor square(Tensor x);
Tensor sqrt(Tensor x);
Tensor exp(Tensor x);
Tensor expm1(Tensor x);
Tensor log(Tensor x);
Tensor log2(Tensor x);
Tensor log10(Tensor x);
Tensor log1p(Tensor x);
Tensor sin(Tensor x);
Tensor cos(Tensor x);
Tensor tan(Tensor x);
Tensor arcsin(Tensor x);
Tensor arccos(Tensor x);
Tensor arctan(Tensor x);
Tensor sinh(Tensor x);
Tensor cosh(Tensor x);
Tensor tanh(Tensor x);
Tensor arcsinh(Tensor x);
Tensor arccosh(Tensor x);
Tensor arctanh(Tensor x);
Tensor erf(Tensor x);
Tensor erfc(Tensor x);

Tensor equal(const Operand& a, const Operand& b);
Tensor not_equal(const Operand& a, const Operand& b);
Tensor less(const Operand& a, const Operand& b);
Tensor less_equal(const Operand& a, const Operand& b);
Tensor greater(const Operand& a, const Operand& b);
Tensor greater_equal(const Operand& a, const Operand& b);
Tensor isnan(Tensor x);
Tensor isinf(Tensor x);
Tensor isfinite(Tensor x);

// On booleans these are the logical operations.
Tensor bitwise_and(const Operand& a, const Operand& b);
Tensor bitwise_or(const Operand& a, const Operand& b);
Tensor bitwise_xor(const Operand& a, const Operand& b);
Tensor invert(Tensor x);
Tensor left_shift(const Operand& a, const Operand& b);
Tensor right_shift(const Operand& a, const Operand& b);

Tensor cast(Tensor x, DType dtype);
/// A new tensor with the same value, whose gradient can be asked for apart from that of `x`.
Tensor identity(Tensor x);
Tensor stop_gradient(Tensor x);

// Complex numbers. The gradient of z is that of its real part, plus i times that of its imaginary part.

Tensor complex(const Operand& real, const Operand& imag);
Tensor real(Tensor z);
Tensor imag(Tensor z);
Tensor conj(Tensor z);
Tensor angle(Tensor z);

// Activations.

Tensor relu(Tensor x);
Tensor sigmoid(Tensor x);
Tensor softplus(Tensor x);
Tensor gelu(Tensor x, bool approximate = false);
Tensor softmax(Tensor x, int64_t axis = -1);
Tensor log_softmax(Tensor x, int64_t axis = -1);

// Reductions and scans.

/// Booleans are counted, as int64. Every other dtype is kept.
Tensor sum(Tensor x, const Over& over = {}, bool keepdims = false);
Tensor prod(Tensor x, const Over& over = {}, bool keepdims = false);
/// Equal maxima share the gradient.
Tensor max(Tensor x, const Over& over = {}, bool keepdims = false);
Tensor min(Tensor x, const Over& over = {}, bool keepdims = false);
Tensor mean(Tensor x, const Over& over = {}, bool keepdims = false);
/// Divides by the count, not by one less.
Tensor var(Tensor x, const Over& over = {}, bool keepdims = false);
/// The Euclidean norm. Its gradient at zero is zero.
Tensor norm(Tensor x, const Over& over = {}, bool keepdims = false);
Tensor logsumexp(Tensor x, const Over& over = {}, bool keepdims = false);
Tensor all(Tensor x, const Over& over = {}, bool keepdims = false);
Tensor any(Tensor x, const Over& over = {}, bool keepdims = false);
Tensor argmax(Tensor x, int64_t axis, bool keepdims = false);
Tensor argmin(Tensor x, int64_t axis, bool keepdims = false);
Tensor cumsum(Tensor x, int64_t axis);
Tensor cumprod(Tensor x, int64_t axis);
/// Ascending and stable, with NaN last.
Tensor argsort(Tensor x, int64_t axis = -1);
Tensor sort(Tensor x, int64_t axis = -1);
/// The values and the indices of the `k` largest elements, largest first.
std::pair<Tensor, Tensor> top_k(Tensor x, const Operand& k, int64_t axis = -1);

// Shapes.

/// An int64 vector.
Tensor shape_of(Tensor x);
/// One dimension, as an int64 scalar.
Tensor dim_of(Tensor x, int64_t axis);
/// One size may be -1.
Tensor reshape(Tensor x, const Sizes& shape);
Tensor broadcast_to(Tensor x, const Sizes& shape);
Tensor transpose(Tensor x, const Axes& order);
Tensor swapaxes(Tensor x, int64_t a, int64_t b);
Tensor moveaxis(Tensor x, int64_t from, int64_t to);
/// `axes` are positions in the result.
Tensor expand_dims(Tensor x, const Axes& axes);
Tensor squeeze(Tensor x, const Axes& axes);
Tensor concatenate(const std::vector<Operand>& parts, int64_t axis = 0);
Tensor stack(const std::vector<Operand>& parts, int64_t axis = 0);
/// Into `count` equal parts.
Tensors split(Tensor x, int64_t count, int64_t axis = 0);
Tensor tile(Tensor x, const Sizes& repeats);
Tensor flip(Tensor x, const Axes& axes);
Tensor roll(Tensor x, const Operand& shift, int64_t axis);

enum class PadMode { constant, edge, reflect, symmetric, wrap };
/// `before` and `after` have an entry for each axis. A negative entry crops.
Tensor pad(Tensor x, const Sizes& before, const Sizes& after, PadMode mode = PadMode::constant,
           const Operand& value = 0);

Tensor full_like(Tensor x, const Operand& value);
Tensor zeros_like(Tensor x);
Tensor ones_like(Tensor x);
/// At least one argument must be a tensor.
Tensor arange(const Operand& start, const Operand& stop, const Operand& step = 1);

// Indexing. Negative indices count from the end, and one out of range is an error.

/// Python's `start:stop:step`.
struct Slice {
  std::optional<Operand> start = {};
  std::optional<Operand> stop = {};
  int64_t step = 1;
};
struct Ellipsis {};
struct NewAxis {};
/// An Operand is an integer, an array of integers, or a boolean mask.
using Subscript = std::variant<Operand, Slice, Ellipsis, NewAxis>;

/// NumPy's `x[...]`, basic and advanced.
Tensor index(Tensor x, const std::vector<Subscript>& subscripts);
Tensor take(Tensor x, const Operand& indices, int64_t axis = 0);
Tensor take_along_axis(Tensor x, const Operand& indices, int64_t axis);
/// PyTorch's: `x` with `src[i][j]` at `[index[i][j]][j]`, if `dim` is 0. Of several writes to a place, the last wins.
Tensor scatter(Tensor x, int64_t dim, const Operand& index, const Operand& src);
Tensor scatter_add(Tensor x, int64_t dim, const Operand& index, const Operand& src);
/// Appends an axis of length `depth`. An index outside [0, depth) gives a row of zeros.
Tensor one_hot(Tensor indices, const Operand& depth, DType dtype = DType::float32);
/// The coordinates of the non-zero elements, as an int64 [count, rank] matrix.
Tensor argwhere(Tensor x);
Tensor tril(Tensor x, const Operand& diagonal = 0);
Tensor triu(Tensor x, const Operand& diagonal = 0);

// Products.

Tensor matmul(const Operand& a, const Operand& b);
Tensor einsum(const std::string& equation, const std::vector<Operand>& operands);

// Images and signals, channels first: [batch, channels, spatial...].

/// How a kernel slides. Each list has an entry per spatial axis, or is empty for the default.
struct Sliding {
  Shape strides = {};
  /// Added at both ends.
  Shape padding = {};
  Shape dilations = {};
};

/// A cross-correlation with `weights` of shape [output channels, channels / groups, kernel...].
Tensor conv(const Operand& x, const Operand& weights, const Sliding& sliding = {}, int64_t groups = 1);
/// Strides default to the kernel's size.
Tensor max_pool(Tensor x, const Shape& kernel, const Sliding& sliding = {});
/// Strides default to the kernel's size. Padding is not counted.
Tensor avg_pool(Tensor x, const Shape& kernel, const Sliding& sliding = {});

enum class Interpolation { nearest, linear, cubic };

struct ResizeOptions {
  Interpolation method = Interpolation::linear;
  /// The axes that `sizes` describes; by default the last ones.
  std::optional<Axes> axes = {};
  /// Match the centres of the corner pixels, not their outer edges.
  bool align_corners = false;
  bool antialias = false;
};

/// As PyTorch's `interpolate`, whose "nearest-exact" is `nearest` here.
Tensor resize(Tensor x, const Sizes& sizes, const ResizeOptions& options = {});

// Fourier transforms, as NumPy's. The axis is cropped or padded with zeros to fit `n`, the length of the signal.

/// The direction that divides by `n`. With `ortho`, both divide by its square root.
enum class FftNorm { backward, ortho, forward };

Tensor fft(Tensor x, const std::optional<Operand>& n = {}, int64_t axis = -1, FftNorm norm = FftNorm::backward);
Tensor ifft(Tensor x, const std::optional<Operand>& n = {}, int64_t axis = -1, FftNorm norm = FftNorm::backward);
/// The first `n / 2 + 1` frequencies of a real signal, and back. For `irfft`, `n` is even unless it is given.
Tensor rfft(Tensor x, const std::optional<Operand>& n = {}, int64_t axis = -1, FftNorm norm = FftNorm::backward);
Tensor irfft(Tensor x, const std::optional<Operand>& n = {}, int64_t axis = -1, FftNorm norm = FftNorm::backward);

/// PyTorch's options, with its defaults.
struct StftOptions {
  /// By default `n_fft / 4`.
  std::optional<int64_t> hop_length = {};
  /// By default `n_fft`. A shorter window is centred in the frame.
  std::optional<int64_t> win_length = {};
  /// By default all ones.
  std::optional<Operand> window = {};
  /// Whether the signal is padded so that frame t is centred on sample `t * hop_length`.
  bool center = true;
  PadMode pad_mode = PadMode::reflect;
  bool normalized = false;
  /// Whether mirrored frequencies are left out. By default they are, if the signal is real.
  std::optional<bool> onesided = {};
  /// For `istft`: the length of the signal, and whether it is complex.
  std::optional<Operand> length = {};
  bool return_complex = false;
};

/// From [..., samples] to [..., frequencies, frames], and back.
Tensor stft(Tensor x, int64_t n_fft, const StftOptions& options = {});
Tensor istft(Tensor spectrum, int64_t n_fft, const StftOptions& options = {});

// Random numbers, which differ from run to run and follow `set_seed`. The parameters broadcast, and have gradients.

/// In [low, high).
Tensor random_uniform(const Graph& graph, const Sizes& shape, const Operand& low = 0, const Operand& high = 1,
                      DType dtype = DType::float32);
Tensor random_normal(const Graph& graph, const Sizes& shape, const Operand& mean = 0, const Operand& stddev = 1,
                     DType dtype = DType::float32);

// Variables. A run that fetches the node stores the values at its end, so all else in that run reads the old ones.

Node assign(Tensor variable, const Operand& value);
Node assign(const Tensors& variables, const std::vector<Operand>& values);

// Control flow. The functions are called while the graph is built, perhaps more than once, and may use any tensor
// from outside.

Tensors cond(Tensor predicate, const std::function<Tensors()>& if_true, const std::function<Tensors()>& if_false);

/// Loop variables keep their dtype and rank; their sizes may change from iteration to iteration.
Tensors while_loop(const std::function<Tensor(const Tensors&)>& condition,
                   const std::function<Tensors(const Tensors&)>& body, const std::vector<Operand>& initial);

struct Scanned {
  Tensors state;
  Tensors outputs;
};

/// Calls `step(state, rows)` on each row of `sequences`, and returns the last state and the stacked outputs.
Scanned scan(const std::function<Scanned(const Tensors&, const Tensors&)>& step, const std::vector<Operand>& initial,
             const Tensors& sequences, bool reverse = false);

/// The stacked results of `function` for each row of `xs`.
Tensors vmap(const std::function<Tensors(const Tensors&)>& function, const Tensors& xs);

}  // namespace regraft::ops

namespace regraft {

namespace detail {
template <class A, class B>
concept WithTensor = std::convertible_to<A, ops::Operand> && std::convertible_to<B, ops::Operand> &&
    (std::same_as<A, Tensor> || std::same_as<B, Tensor>);
}  // namespace detail

#define REGRAFT_OPERATOR(symbol, function) \
  template <class A, class B>              \
  requires detail::WithTensor<A, B> Tensor operator symbol(const A& a, const B& b) { return ops::function(a, b); }
REGRAFT_OPERATOR(+, add)
REGRAFT_OPERATOR(-, subtract)
REGRAFT_OPERATOR(*, multiply)
REGRAFT_OPERATOR(/, divide)
REGRAFT_OPERATOR(%, mod)
REGRAFT_OPERATOR(<, less)
REGRAFT_OPERATOR(<=, less_equal)
REGRAFT_OPERATOR(>, greater)
REGRAFT_OPERATOR(>=, greater_equal)
REGRAFT_OPERATOR(&, bitwise_and)
REGRAFT_OPERATOR(|, bitwise_or)
REGRAFT_OPERATOR(^, bitwise_xor)
#undef REGRAFT_OPERATOR

inline Tensor operator-(Tensor x) { return ops::negative(x); }
inline Tensor operator~(Tensor x) { return ops::invert(x); }

}  // namespace regraft

#pragma GCC visibility pop
