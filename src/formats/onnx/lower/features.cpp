// The ops of ai.onnx.ml that prepare features, or that present a result.
#include <cmath>

#include "formats/onnx/lower/classical.h"
#include "nn/lookup.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor scaler(const OnnxNode& n) {
  Tensor x = widened(n.input(0));
  if (const Tensor offset = optional_coefficients(n, "offset")) x = x - offset;
  return cast(scale_and_shift(x, optional_coefficients(n, "scale"), {}), DType::float32);
}

/// A row whose norm is zero stays as it is. The maximum is not that of the absolute values.
Tensor normalizer(const OnnxNode& n) {
  const Tensor x = as(n.input(0), DType::float32);
  const int order = n.choice<int>("norm", {{"MAX", 0}, {"L1", 1}, {"L2", 2}});
  // A classifier ends so. As a softmax, a loss can tell that these are probabilities.
  if (const ir::Node* last = x->produced_by(softmax_op);
      order == 1 && last && last->params.as<OnAxis>().axis == x.rank() - 1)
    return identity(x);
  if (const ir::Node* last = x->produced_by(sigmoid_op); order == 1 && last) return softmax(-softplus(-last->input(0)));
  const Tensor size = order == 0   ? max(x, {-1}, keep_dims)
                      : order == 1 ? sum(abs(x), {-1}, keep_dims)
                                   : norm(x, {-1}, keep_dims);
  return x / where(equal(size, 0), 1, size);
}

Tensor binarizer(const OnnxNode& n) {
  return cast(widened(n.input(0)) > n.attr("threshold", 0.0f), n.input(0).dtype());
}

Tensor imputer(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Array floats(n.floats("imputed_value_floats"));
  const Array integers(n.integers("imputed_value_int64s"));
  const double missing_float = n.attr("replaced_value_float", 0.0f);
  const int64_t missing_integer = n.attr("replaced_value_int64", 0);
  const Array& values = is_float(x.dtype()) ? floats : integers;
  if (values.size() == 0) fail("it has no values to impute in {}", x);
  if (!is_float(x.dtype())) return where(equal(x, missing_integer), values, x);
  return where(std::isnan(missing_float) ? isnan(x) : equal(x, missing_float), values, x);
}

Array encoder_entries(const OnnxNode& n, const std::string& side) {
  if (n.has(side + "_tensor")) return n.attr<Array>(side + "_tensor");
  if (n.has(side + "_floats")) return Array(n.floats(side + "_floats")).cast(DType::float32);
  return Array(n.attr<Shape>(side + "_int64s"));
}

Tensor label_encoder(const OnnxNode& n) {
  const Array keys = encoder_entries(n, "keys");
  const Array values = encoder_entries(n, "values");
  n.ignore("default_string");
  const Array defaults[] = {Array::scalar(n.attr("default_int64", -1)), Array::scalar(n.attr("default_float", -0.0f))};
  const Array fallback =
      n.has("default_tensor") ? n.attr<Array>("default_tensor").reshaped({}) : defaults[is_float(values.dtype())];
  return look_up(n.input(0), keys.reshaped({keys.size()}), constant(n.graph(), values.reshaped({values.size()})),
                 fallback);
}

Tensor one_hot_encoder(const OnnxNode& n) {
  const Array categories(n.attr<Shape>("cats_int64s"));
  const Tensor count = to_indices(n.graph(), categories.size());
  const Tensor places = look_up(as(n.input(0), DType::int64), categories, iota(count), -1);
  if (!n.flag("zeros", true)) require(places, all(places >= 0), "a value is not among the categories");
  return one_hot(places, count);
}

/// From a vector too it makes a matrix.
Tensor array_feature_extractor(const OnnxNode& n) {
  const Tensor x = n.input(0);
  return take(x.rank() == 1 ? expand_dims(x, {0}) : x, checked_indices(flatten(n.input(1))), -1);
}

/// Each input is cut or padded to its width.
Tensor feature_vectorizer(const OnnxNode& n) {
  const Shape widths = n.integers("inputdimensions");
  const Tensors inputs = n.inputs_from(0);
  if (widths.size() != inputs.size()) fail("expected a width for each of {} inputs, got {}", inputs.size(), widths);
  std::vector<Operand> parts;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor rows = flatten_2d(as(inputs[i], DType::float32), inputs[i].rank() > 1 ? 1 : 0);
    parts.emplace_back(pad_axes(rows, {1}, {0}, {widths[i] - dim_of(rows, 1)}));
  }
  return concatenate(parts, 1);
}

/// A matrix stands for the maps, and its columns are in the order of the labels.
Tensor zip_map(const OnnxNode& n) {
  const Tensor scores = examples_of(n);
  merge_dims(scores->type().dim(1), ClassLabels(n, "classlabels_int64s").count(),
             "the numbers of scores and of labels");
  return identity(scores);
}

constexpr Lowering kFeatures[] = {
    {"ai.onnx.ml.Scaler", 1, scaler},
    {"ai.onnx.ml.Normalizer", 1, normalizer},
    {"ai.onnx.ml.Binarizer", 1, binarizer, kNoInputs},
    {"ai.onnx.ml.Imputer", 1, imputer},
    {"ai.onnx.ml.LabelEncoder", 2, label_encoder, kNoInputs},
    {"ai.onnx.ml.OneHotEncoder", 1, one_hot_encoder, kNoInputs},
    {"ai.onnx.ml.ArrayFeatureExtractor", 1, array_feature_extractor, {0}},
    {"ai.onnx.ml.FeatureVectorizer", 1, feature_vectorizer},
    {"ai.onnx.ml.ZipMap", 1, zip_map},
};

}  // namespace

Lowerings feature_lowerings() { return kFeatures; }

}  // namespace regraft::onnx
