// The linear models and support vector machines of ai.onnx.ml.
#include "formats/onnx/lower/classical.h"

#include <cmath>

#include "formats/onnx/coefficients.h"
#include "formats/unusable.h"
#include "nn/special.h"
#include "nn/svm.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// A row of coefficients for each score.
Tensor linear_scores(const OnnxNode& n, Tensor intercepts) {
  const Tensor x = examples_of(n);
  const Tensor flat = coefficients(n, "coefficients");
  const Tensor rows = intercepts ? dim_of(intercepts, 0) : truncate_divide(dim_of(flat, 0), maximum(dim_of(x, 1), 1));
  return add_bias(matrix_product(x, reshape(flat, {rows, -1}), {.transpose_b = true}), intercepts);
}

Tensor linear_regressor(const OnnxNode& n) {
  const Tensor weights = reshape(coefficients(n, "coefficients"), {n.attr("targets", 1), -1});
  const Tensor products = matrix_product(examples_of(n), weights, {.transpose_b = true});
  return transformed(add_bias(products, optional_coefficients(n, "intercepts")), post_transform_of(n));
}

Tensors linear_classifier(const OnnxNode& n) {
  n.ignore("multi_class");  // Only says how it was trained.
  const ClassLabels labels(n, "classlabels_ints");
  const Tensor scores = linear_scores(n, optional_coefficients(n, "intercepts"));
  if (labels.count() == 2 && scores->type().dim(1) == 1)
    return {labels.at(squeeze(scores, {1}) > 0), both_classes(scores, post_transform_of(n), true)};
  merge_dims(scores->type().dim(1), labels.count(), "the numbers of scores and of labels");
  return {labels.at(argmax(scores, 1)), transformed(scores, post_transform_of(n))};
}

SvmKernel svm_kernel_of(const OnnxNode& n) {
  using enum SvmKernel::Kind;
  std::vector<double> parameters = n.floats("kernel_params");
  if (!parameters.empty() && parameters.size() != 3) fail("the attribute 'kernel_params' must have 3 entries");
  parameters.resize(3);
  return {n.choice<SvmKernel::Kind>("kernel_type",
                                    {{"LINEAR", linear}, {"POLY", polynomial}, {"RBF", radial}, {"SIGMOID", sigmoid}}),
          parameters[0], parameters[1], parameters[2]};
}

/// Without support vectors, the coefficients are those of a linear model with this many scores.
Tensor without_vectors(const OnnxNode& n, int64_t scores) {
  svm_kernel_of(n);
  optional_coefficients(n, "support_vectors");
  const Tensor weights = reshape(coefficients(n, "coefficients"), {scores, -1});
  return matrix_product(examples_of(n), weights, {.transpose_b = true}) + take(coefficients(n, "rho"), 0);
}

Tensor kernel_values(const OnnxNode& n, const Operand& vectors) {
  return svm_kernel_of(n)(examples_of(n), reshape(coefficients(n, "support_vectors"), {vectors, -1}));
}

Tensor svm_regressor(const OnnxNode& n) {
  post_transform_of(n);  // onnxruntime applies none.
  const int64_t vectors = n.attr("n_supports", 0);
  const Tensor y = vectors == 0
                       ? without_vectors(n, 1)
                       : matmul(kernel_values(n, vectors), reshape(coefficients(n, "coefficients"), {vectors, 1})) +
                             take(coefficients(n, "rho"), 0);
  return n.flag("one_class") ? where(y > 0, 1, -ones_like(y)) : y;
}

Tensors svm_classifier(const OnnxNode& n) {
  const ClassLabels labels(n, "classlabels_ints");
  const PostTransform transform = post_transform_of(n);
  const Shape per_class = n.integers("vectors_per_class");
  const std::vector<double> slopes = n.floats("prob_a");
  const std::vector<double> shifts = n.floats("prob_b");
  if (per_class.empty()) {
    const Tensor scores = without_vectors(n, labels.count());
    return {labels.at(argmax(scores, 1)), transformed(scores, transform)};
  }
  const int64_t classes = labels.count();
  const int64_t duels = classes * (classes - 1) / 2;
  if (classes < 2 || std::ssize(per_class) != classes) fail("expected vectors for each of at least 2 classes");
  const Tensor offsets = reshape(coefficients(n, "rho"), {duels});
  const Tensor vectors = sum(constant(n.graph(), Array(per_class)));
  const Tensor weights = reshape(coefficients(n, "coefficients"), {classes - 1, vectors});
  const Tensor scores = duel_scores(kernel_values(n, vectors), weights, per_class) + offsets;
  const Tensor label = labels.at(argmax(duel_wins(scores, classes), 1));
  if (slopes.empty())
    return {label, classes == 2 ? both_classes(scores, transform, transform != PostTransform::none)
                                : transformed(scores, transform)};
  if (std::ssize(slopes) != duels || std::ssize(shifts) != duels)
    fail("expected 'prob_a' and 'prob_b' for {} pairs", duels);
  return {label,
          transformed(couple_probabilities(sigmoid(-(scores * Array(slopes) + Array(shifts))), classes), transform)};
}

Tensor distances(const OnnxNode& n) {
  // Distances of zero must come out as such.
  const Tensor squares = squared_distances(as(n.input(0), DType::float64), as(n.input(1), DType::float64));
  const bool is_root = n.choice<bool>("metric", {{"sqeuclidean", false}, {"euclidean", true}});
  return as(is_root ? where(squares > 0, sqrt(where(squares > 0, squares, 1)), 0) : squares, n.input(0).dtype());
}

constexpr Lowering kClassical[] = {
    {"ai.onnx.ml.LinearRegressor", 1, linear_regressor},
    {"ai.onnx.ml.LinearClassifier", 1, linear_classifier},
    {"ai.onnx.ml.SVMRegressor", 1, svm_regressor},
    {"ai.onnx.ml.SVMClassifier", 1, svm_classifier},
    {"com.microsoft.CDist", 1, distances, kAllInputs, kNoInputs, "_f,_f"},
};

}  // namespace

Tensor optional_coefficients(const OnnxNode& n, std::string_view name) {
  const Array given = floats_among(n.source().attrs, name);
  for (const auto& [attribute, value] : n.source().attrs) {
    if (attribute == name || attribute == std::string(name) + "_as_tensor") n.ignore(attribute);
  }
  const Tensor stored =
      given.size() > 0 ? constant(n.graph(), given) : n.optional_input(slot_of_coefficients(n.source(), name));
  return stored && stored.rank() != 1 ? flatten(stored) : stored;
}

Tensor coefficients(const OnnxNode& n, std::string_view name) {
  const Tensor found = optional_coefficients(n, name);
  if (!found) fail("the attribute {} must hold some floats", quote(name));
  return found;
}

Tensor examples_of(const OnnxNode& n, DType dtype) {
  const Tensor x = as(n.input(0), dtype);
  return with_rank(x.rank() == 1 ? expand_dims(x, {0}) : x, 2);
}

PostTransform post_transform_of(const OnnxNode& n) {
  using enum PostTransform;
  return n.choice<PostTransform>("post_transform", {{"NONE", none},
                                                    {"SOFTMAX", softmax},
                                                    {"LOGISTIC", logistic},
                                                    {"SOFTMAX_ZERO", softmax_zero},
                                                    {"PROBIT", probit}});
}

Tensor transformed(Tensor scores, PostTransform transform) {
  if (transform == PostTransform::probit) return as(normal_quantile(as(scores, DType::float64)), scores.dtype());
  if (transform == PostTransform::none || scores->type().dim(1) == 1) return identity(scores);
  if (transform == PostTransform::logistic) return sigmoid(scores);
  return softmax(transform == PostTransform::softmax ? scores : where(abs(scores) > 1e-7, scores, -INFINITY));
}

Tensor both_classes(Tensor score, PostTransform transform, bool is_probability) {
  if (transform == PostTransform::logistic) return softmax(concatenate({zeros_like(score), score}, 1));
  if (transform == PostTransform::probit) unsupported("the probit of one score for two classes is not supported");
  return concatenate({is_probability ? 1 - score : -score, score}, 1);
}

ClassLabels::ClassLabels(const OnnxNode& n, std::string_view integers) : numbers_(n.integers(integers)) {
  if (n.has("classlabels_strings")) words_ = n.attr<std::vector<std::string>>("classlabels_strings");
  if (numbers_.empty() == words_.empty()) fail("expected its labels either as integers or as strings");
}

Tensor ClassLabels::at(Tensor classes) const {
  ir::Graph& graph = graph_of(classes);
  if (words_.empty()) return take(constant(graph, Array(numbers_)), as(classes, DType::int64));
  return unusable(graph, {DType::string, classes.shape()}, "its labels are strings, which are not supported");
}

Lowerings classical_lowerings() { return kClassical; }

}  // namespace regraft::onnx
