#pragma once

#include <functional>

#include "core/builder.h"

// For ops whose derivative TensorFlow defines by hand, and for ops that are themselves derivatives.
namespace regraft::tf {

/// `value`, with the derivatives of `surrogate`, which has the same type and is never computed for its own sake.
Tensor differentiate_as(Tensor value, Tensor surrogate);

/// `x`, through which asking for a gradient is an error that gives `reason`.
Tensor forbid_gradient(Tensor x, const std::string& reason);

/// The gradient of `sum(function(x) * grad)` with respect to `x`.
Tensor pull_back(Tensor x, Tensor grad, const std::function<Tensor(Tensor)>& function);

/// As `pull_back`, for a linear function, of whose argument only the shape matters.
Tensor pull_back_linear(const ops::Sizes& shape, Tensor grad, const std::function<Tensor(Tensor)>& function);

}  // namespace regraft::tf
