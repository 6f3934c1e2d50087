// Ops that make a tensor from a shape, or from random numbers.
#include <bit>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor constant_of_shape(const OnnxNode& n) {
  const Array value = n.has("value") ? n.attr<Array>("value") : Array::scalar(0.0f);
  return broadcast_to(constant(n.graph(), value.reshaped({})), n.input(0));
}

Tensor eye_like(const OnnxNode& n) {
  const Tensor x = n.input(0);
  if (x.rank() != 2) fail("expected a matrix, got {}", x);
  return cast(equal(iota_along(x, 1) - iota_along(x, 0), n.attr("k", 0)), n.dtype("dtype", x.dtype()));
}

Tensor range(const OnnxNode& n) {
  const DType dtype = n.input(0).dtype();
  n.ignore("stash_type");  // It cannot ask for more than float64, in which onnxruntime counts the steps.
  const auto bound = [&](size_t i) { return as(to_scalar(n.input(i)), is_float(dtype) ? DType::float64 : dtype); };
  const Tensor step = bound(2);
  // As a number, a step of 1 lets the length stay symbolic.
  const bool is_one = is_integer(dtype) && step->known() && step->known().to_integers() == Shape{1};
  return as(arange(bound(0), bound(1), is_one ? Operand(1) : step), dtype);
}

/// A float, but for Dropout.
std::optional<int64_t> seed_of(const OnnxNode& n) {
  if (!n.has("seed") || n.source().op == "Dropout") return n.optional_integer("seed");
  return std::bit_cast<int64_t>(n.attr<double>("seed"));
}

Tensor uniform(const OnnxNode& n, const Sizes& shape, DType fallback) {
  const double low = n.attr("low", 0.0f);
  return low + (n.attr("high", 1.0f) - low) * random_uniform(n.graph(), shape, n.dtype("dtype", fallback), seed_of(n));
}

Tensor normal(const OnnxNode& n, const Sizes& shape, DType fallback) {
  const Tensor standard = random_normal(n.graph(), shape, n.dtype("dtype", fallback), seed_of(n));
  return n.attr("mean", 0.0f) + n.attr("scale", 1.0f) * standard;
}

using Distribution = Tensor (*)(const OnnxNode&, const Sizes&, DType);

template <Distribution Draw>
Tensor of_given_shape(const OnnxNode& n) {
  return Draw(n, n.attr<Shape>("shape"), DType::float32);
}

template <Distribution Draw>
Tensor like_input(const OnnxNode& n) {
  return Draw(n, shape_of(n.input(0)), n.input(0).dtype());
}

Tensor bernoulli(const OnnxNode& n) {
  const Tensor p = widened(n.input(0));
  return cast(random_uniform(n.graph(), shape_of(p), p.dtype(), seed_of(n)) < p, n.dtype("dtype", n.input(0).dtype()));
}

Tensor multinomial(const OnnxNode& n) {
  if (n.input(0).rank() != 2) fail("expected a matrix, got {}", n.input(0));
  const Tensor bounds = cumsum(softmax(as(n.input(0), DType::float64)), 1);
  const Sizes shape{dim_of(bounds, 0), n.attr("sample_size", 1), 1};
  // The last bound is 1 only up to rounding.
  const Tensor draws =
      random_uniform(n.graph(), shape, DType::float64, seed_of(n)) * expand_dims(take(bounds, -1, 1), {1, 2});
  return as(sum(expand_dims(bounds, {1}) <= draws, {2}), n.dtype("dtype", DType::int32));
}

/// A run in training mode turns it on, unless the model has a switch of its own.
Tensors lower_dropout(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const DType dtype = promote(x.dtype(), DType::float32);
  const DType mask_dtype = n.opset() < 10 ? x.dtype() : DType::boolean;
  n.ignore("is_test");
  const Tensor mode = n.optional_input(2);
  const bool follows_run = !mode || (mode->known() && n.training());
  const Tensor active = follows_run ? to_tensor(n.graph(), n.training(), DType::boolean) : to_scalar(mode);
  const Operand given = n.optional_input(1) ? Operand(to_scalar(n.input(1))) : n.attr("ratio", 0.5f);
  const std::optional<int64_t> seed = seed_of(n);
  if (active->known() && active->known().to_integers()[0] == 0) return {x, full(n.graph(), shape_of(x), 1, mask_dtype)};

  const auto [y, is_kept] = apply_dropout(x, where(active, to_tensor(n.graph(), given, dtype), 0), {}, seed);
  return {y, as(is_kept, mask_dtype)};
}

constexpr Lowering kGenerators[] = {
    {"ConstantOfShape", 9, constant_of_shape, kNoInputs},
    {"EyeLike", 9, eye_like, kNoInputs},
    {"Range", 11, range, {0, 2}},
    {"RandomUniform", 1, of_given_shape<uniform>},
    {"RandomNormal", 1, of_given_shape<normal>},
    {"RandomUniformLike", 1, like_input<uniform>, kNoInputs},
    {"RandomNormalLike", 1, like_input<normal>, kNoInputs},
    {"Bernoulli", 15, bernoulli, kNoInputs},
    {"Multinomial", 7, multinomial, kNoInputs},
    {"Dropout", 1, lower_dropout, {0}},
};

}  // namespace

Lowerings generator_lowerings() { return kGenerators; }

}  // namespace regraft::onnx
