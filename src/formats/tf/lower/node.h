#pragma once

#include "formats/lowering.h"

namespace regraft::tf {

class TfNode : public NodeView {
 public:
  using NodeView::NodeView;

  const Tensors& inputs() const { return inputs_; }
  /// A negative position counts from the end. Throws if the node has too few inputs.
  Tensor input(int position) const;
  /// The inputs from `first` on, less the last `skipped`.
  Tensors inputs_from(size_t first, size_t skipped = 0) const;

  using NodeView::attr;
  // TensorFlow 2 leaves out an attribute that has its default value, and old files lack the later attributes.
  template <class T>
  T attr(std::string_view name, T fallback) const {
    return has(name) ? attr<T>(name) : fallback;
  }
  int64_t attr(std::string_view name, int fallback) const { return attr<int64_t>(name, fallback); }
  std::string attr(std::string_view name, const char* fallback) const { return attr<std::string>(name, fallback); }

  /// A dtype attribute, checked to be one that regraft computes in. Without a fallback, the attribute is required.
  DType dtype(std::string_view name, DType fallback = DType::unknown) const;
};

}  // namespace regraft::tf
