#pragma once

#include "formats/onnx/lower/common.h"

// What the ops of ai.onnx.ml share.
namespace regraft::onnx {

/// A vector, from the attribute or from the input that has taken its place. Null if there is neither.
Tensor optional_coefficients(const OnnxNode& n, std::string_view name);
Tensor coefficients(const OnnxNode& n, std::string_view name);

/// The first input as a matrix of this dtype. A vector is one example.
Tensor examples_of(const OnnxNode& n, DType dtype = DType::float32);

/// In the order of TreeEnsemble's codes.
enum class PostTransform : uint8_t { none, softmax, logistic, softmax_zero, probit };

PostTransform post_transform_of(const OnnxNode& n);
/// As in onnxruntime, a single column of scores takes no transform but the probit.
Tensor transformed(Tensor scores, PostTransform transform);
/// The two columns that one score stands for.
Tensor both_classes(Tensor score, PostTransform transform, bool is_probability);

/// A classifier's labels, from the attribute `integers` or from `classlabels_strings`.
class ClassLabels {
 public:
  ClassLabels(const OnnxNode& n, std::string_view integers);

  int64_t count() const { return std::ssize(numbers_) + std::ssize(words_); }
  /// For words, a tensor that cannot be computed.
  Tensor at(Tensor classes) const;

 private:
  Shape numbers_;
  std::vector<std::string> words_;
};

}  // namespace regraft::onnx
