#pragma once

#include "ops/builder.h"

// The one list type: TensorArrays, TensorLists, ONNX sequences and the tapes of loops.
//
// A list is a value, but one that nothing else reads is updated in place. Its elements are tensors of one dtype and
// rank, or holes that read as zeros. The gradient of a list is a list of the same length, with holes for zeros.
// Positions may be negative. A derivative below never reads the list that was written to, so loops need not keep it.
namespace regraft::ops {

extern const OpDef list_new_op, list_size_op, list_grow_op, list_get_op, list_set_op, list_splice_op;
extern const OpDef list_stack_op, list_unstack_op;

/// Whether `list_set` and `list_splice` add to what is there.
struct ListWrite {
  bool accumulate;
  bool operator==(const ListWrite&) const = default;
  Attributes describe() const { return {{"accumulate", accumulate}}; }
};

/// `length` holes. Give `element_shape` if a hole may be read before anything is written; unknown sizes are allowed.
Tensor list_new(Tensor length, DType dtype, const PartialShape& element_shape = {});
/// An int64 scalar.
Tensor list_size(Tensor list);
/// Appends `count` holes, or if it is negative drops that many elements from the end.
Tensor list_grow(Tensor list, const Operand& count);

/// `shape`, if given, is the element's exact shape. Without it, a hole is only readable if the type has a static one,
/// or if all other elements agree.
Tensor list_get(Tensor list, const Operand& position, Tensor shape = {});
Tensor list_set(Tensor list, const Operand& position, Tensor element, bool accumulate = false);
/// Copies `count` elements, holes included, from `source[from:]` over `list[at:]`.
Tensor list_splice(Tensor list, const Operand& at, Tensor source, const Operand& from, const Operand& count,
                   bool accumulate = false);

/// The elements along a new first axis. `element_shape` is as for `list_get`.
Tensor list_stack(Tensor list, Tensor element_shape = {});
Tensor list_unstack(Tensor x);

// Made from the above.

Tensor list_push(Tensor list, Tensor element);
/// A list of holes, as long as `list`.
Tensor list_zeros_like(Tensor list);
/// The sum of two lists of one length.
Tensor list_add(Tensor a, Tensor b);
/// Joins the elements along an axis that they have.
Tensor list_concatenate(Tensor list, int64_t axis);
/// Cuts `x` along an axis into parts of these lengths, whose number need not be known.
Tensor list_split(Tensor x, Tensor lengths, int64_t axis);

}  // namespace regraft::ops
