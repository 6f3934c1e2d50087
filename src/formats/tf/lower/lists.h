#pragma once

#include "formats/tf/lower/table.h"
#include "formats/unusable.h"

// What TensorLists, TensorArrays and stacks have in common: all are the one core list.
namespace regraft::tf {

/// `length` holes. A shape that is only partly known would hide the sizes of what is written, so it is left out.
Tensor new_list(Tensor length, DType dtype, const PartialShape& element_shape);
/// Gives a list to which nothing has been written the shape that its reader expects.
Tensor expect_elements(Tensor list, const PartialShape& element_shape);
/// The list, with holes appended if it is shorter.
Tensor grow_to(Tensor list, Tensor length);

/// A vector of positions in a list.
class Positions {
 public:
  Positions(const TfNode& n, int input);

  /// One more than the largest.
  Tensor end() const;
  /// The list of the elements there.
  Tensor pick(Tensor list) const;
  /// The list with the elements of `source` written there.
  Tensor fill(Tensor list, Tensor source, bool accumulate) const;

 private:
  Tensor positions_;
  Tensor count_;
  /// Whether they are 0, 1, 2, ..., as they nearly always are.
  bool counts_up_;
};

/// The elements joined along their first axis, and the length of each.
Tensors concatenate_with_lengths(Tensor list);

}  // namespace regraft::tf
