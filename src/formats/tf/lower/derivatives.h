#pragma once

#include <functional>

#include "formats/tf/lower/node.h"
#include "ops/builder.h"
#include "ops/surrogate.h"

// For ops whose derivative TensorFlow defines by hand, and for ops that are themselves derivatives.
namespace regraft::tf {

/// `x`, through which asking for a gradient is an error that gives `reason`.
Tensor forbid_gradient(Tensor x, const std::string& reason);

/// Lowers an IdentityN, which has the derivative in its region if it has one. It may then have more inputs than
/// outputs.
Tensors identity_n(const TfNode& n);
/// Its attribute that says what the region is given, as positions among the outputs' gradients followed by the inputs.
inline constexpr const char* kGradientArguments = "_gradient_arguments";
/// Its attribute that says which input each result of the region is the gradient of.
inline constexpr const char* kGradientTargets = "_gradient_targets";

/// The gradient of `sum(function(x) * grad)` with respect to `x`.
Tensor pull_back(Tensor x, Tensor grad, const std::function<Tensor(Tensor)>& function);

/// As `pull_back`, for a linear function, of whose argument only the shape matters.
Tensor pull_back_linear(const ops::Sizes& shape, Tensor grad, const std::function<Tensor(Tensor)>& function);

}  // namespace regraft::tf
