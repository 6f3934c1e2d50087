#pragma once

#include <string>
#include <vector>

namespace regraft::keras {

struct Lowering;

/// What a node keeps as its `extra`.
struct Signature {
  const Lowering* lowering;
  /// A call of keras.ops or of TensorFlow, which converts no dtypes.
  bool is_function;
  /// What each input is: "x" for those of the first argument, then weights, other arguments and masks, by name.
  std::vector<std::string> slots;
  /// Those of them that are arguments of the call, and not weights or masks.
  std::vector<std::string> arguments = {};
  /// The outputs are the results of the call, then any inner results, and then the mask if it makes one.
  size_t result_count = 1;
  /// As Lowering::inner_results.
  std::vector<std::string> inner_results = {};
  bool makes_mask = false;
  /// How many of the first results have a mask.
  size_t masked_count = 0;
};

}  // namespace regraft::keras
