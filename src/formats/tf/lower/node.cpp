#include "formats/tf/lower/node.h"

namespace regraft::tf {

Tensor TfNode::input(int position) const {
  const int count = static_cast<int>(inputs_.size());
  const int needed = position < 0 ? -position : position + 1;
  if (count < needed) fail("expected at least {} inputs, got {}", needed, count);
  return inputs_[position < 0 ? count + position : position];
}

Tensors TfNode::inputs_from(size_t first, size_t skipped) const {
  if (inputs_.size() < first + skipped) fail("expected at least {} inputs, got {}", first + skipped, inputs_.size());
  return {inputs_.begin() + static_cast<ptrdiff_t>(first), inputs_.end() - static_cast<ptrdiff_t>(skipped)};
}

DType TfNode::dtype(std::string_view name, DType fallback) const {
  const DType dtype = fallback == DType::unknown ? attr<DType>(name) : attr(name, fallback);
  if (!is_numeric(dtype) && dtype != DType::boolean) {
    unsupported("the attribute {} names a dtype that is not supported; only numbers and booleans are", quote(name));
  }
  return dtype;
}

}  // namespace regraft::tf
