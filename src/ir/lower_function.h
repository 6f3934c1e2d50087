#pragma once

#include <concepts>

#include "regraft/tensor.h"

namespace regraft {

/// A function, or a lambda without captures, from a dialect's view of a node to its one output or to all of them.
template <class View>
class LowerFunction {
 public:
  template <std::convertible_to<Tensor (*)(const View&)> F>
  constexpr LowerFunction(F function) : one_(function) {}
  template <std::convertible_to<Tensors (*)(const View&)> F>
  constexpr LowerFunction(F function) : many_(function) {}

  Tensors operator()(const View& node) const { return one_ != nullptr ? Tensors{one_(node)} : many_(node); }

 private:
  Tensor (*one_)(const View&) = nullptr;
  Tensors (*many_)(const View&) = nullptr;
};

}  // namespace regraft
