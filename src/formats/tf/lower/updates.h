#pragma once

#include <array>

#include "formats/tf/lower/table.h"

// The rows of the ops that change variables. Nearly all come twice: for a reference, which they give back, and for a
// resource. A rule returns the new value of each variable, and its variables are the op's first inputs.
namespace regraft::tf {

/// (old contents, new contents): has the value of the new, and passes its gradient to the old.
extern const OpDef overwrite_op;

/// Marks values as the new contents of the variables. As in TensorFlow, the gradient of whatever reads a variable goes
/// to the variable, and never to what was assigned to it.
Tensors as_contents(const TfNode& n, Tensors values);

using UpdateRows = std::array<Lowering, 2>;

/// Either list of names may be empty.
template <Tensors (*Rule)(const TfNode&)>
constexpr UpdateRows update(std::string_view on_reference, std::string_view on_resource, size_t variables = 1) {
  const auto giving_back = [](const TfNode& n) {
    Tensors values = as_contents(n, Rule(n));
    values.insert(values.begin(), Tensor(values[0]));
    return values;
  };
  return {{{on_reference, giving_back, {0}, {}, {}, variables},
           {on_resource, [](const TfNode& n) { return as_contents(n, Rule(n)); }, kNoInputs, "", {}, variables}}};
}

/// `rows`, and then both of each update.
std::vector<Lowering> with_updates(Lowerings rows, std::span<const UpdateRows> updates);

}  // namespace regraft::tf
