#pragma once

#include "formats/tf/lower/table.h"

// The rows of the ops that change variables. Nearly all come twice: for a reference, which they give back, and for a
// resource. A rule returns the new value of each variable, and its variables are the op's first inputs.
namespace regraft::tf {

/// (old contents, new contents): has the value of the new, and passes its gradient to the old.
extern const OpDef overwrite_op;

/// Marks values as the new contents of the variables. As in TensorFlow, the gradient of whatever reads a variable goes
/// to the variable, and never to what was assigned to it.
Tensors as_contents(const TfNode& n, Tensors values);

template <Tensors (*Rule)(const TfNode&)>
constexpr Lowering on_resource(std::string_view op, size_t variables = 1) {
  return {op, [](const TfNode& n) { return as_contents(n, Rule(n)); }, Operands::none(), "", variables};
}

template <Tensors (*Rule)(const TfNode&)>
constexpr Lowering on_reference(std::string_view op, size_t variables = 1) {
  const auto lower = [](const TfNode& n) {
    Tensors values = as_contents(n, Rule(n));
    values.insert(values.begin(), Tensor(values[0]));
    return values;
  };
  return {op, lower, {0}, {}, variables};
}

}  // namespace regraft::tf
