#pragma once

#include "formats/lowering.h"
#include "formats/onnx/record.h"

namespace regraft::onnx {

/// It notes which inputs and attributes are asked for, and one that never was is an error. So none, not even one from
/// a future opset, is ignored by accident.
class OnnxNode : public NodeView {
 public:
  using NodeView::NodeView;

  const Record& record() const { return *record_of(source_); }
  int64_t opset() const { return record().opset; }
  bool training() const { return lowerer_.training(); }

  /// Throws if the input is omitted.
  Tensor input(size_t position) const;
  /// Null if the input is omitted.
  Tensor optional_input(size_t position) const;
  /// A variadic input: all from `first` on, which must be `at_least` many.
  Tensors inputs_from(size_t first, size_t at_least = 1) const;

  using NodeView::attr;
  int64_t attr(std::string_view name, int fallback) const { return has(name) ? attr<int64_t>(name) : fallback; }
  /// Files hold floats, so a default is one too.
  double attr(std::string_view name, float fallback) const { return has(name) ? attr<double>(name) : fallback; }
  /// An integer that is 0 or 1.
  bool flag(std::string_view name, bool fallback = false) const;
  /// Lists that are empty by default.
  std::vector<double> floats(std::string_view name) const {
    return has(name) ? attr<std::vector<double>>(name) : std::vector<double>();
  }
  Shape integers(std::string_view name) const { return has(name) ? attr<Shape>(name) : Shape{}; }
  std::optional<int64_t> optional_integer(std::string_view name) const;
  /// A code of TensorProto.DataType, checked to be one that an Array can hold. Without a fallback it is required.
  DType dtype(std::string_view name, DType fallback = DType::unknown) const;

  /// For an attribute that cannot change the result.
  void ignore(std::string_view name) const { attributes_read_.push_back(name); }
  /// For one that regraft supports only at its default.
  void expect_default(std::string_view name, int fallback = 0) const;
  void check_all_was_read() const;

  /// A list of integers that early opsets have as an attribute, and later ones as an input. Null if it is omitted.
  Tensor attr_or_input(std::string_view name, size_t position) const;

  /// Lowers a subgraph at the current position. What it captures is passed for you.
  Tensors call(std::string_view name, Tensors arguments) const;

 private:
  /// An entry for each input that is not a capture.
  mutable std::vector<bool> inputs_read_ = std::vector<bool>(inputs_.size() - source_.captures);
};

/// The elements of a vector of integers, as far as they are known. Its length must be.
Dims elements_of(Tensor vector);

}  // namespace regraft::onnx
