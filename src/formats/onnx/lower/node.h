#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/onnx/record.h"
#include "regraft/message.h"

namespace regraft::onnx {

/// An ONNX node as its lowering sees it: its inputs already lowered, and its attributes free of protobuf.
///
/// It notes which inputs and attributes are asked for, and one that never was is an error. So none, not even one from
/// a future opset, is ignored by accident.
class OnnxNode {
 public:
  OnnxNode(const ir::Node& source, const Tensors& inputs, Lowerer& lowerer);

  const ir::Node& source() const { return source_; }
  const Record& record() const { return *record_of(source_); }
  int64_t opset() const { return record().opset; }
  size_t output_count() const { return source_.output_count(); }
  /// The graph being built.
  ir::Graph& graph() const { return lowerer_.graph(); }
  Lowerer& lowerer() const { return lowerer_; }
  bool training() const { return lowerer_.training(); }

  /// Throws if the input is omitted.
  Tensor input(size_t position) const;
  /// Null if the input is omitted.
  Tensor optional_input(size_t position) const;
  /// A variadic input: all from `first` on, which must be `at_least` many.
  Tensors inputs_from(size_t first, size_t at_least = 1) const;

  bool has(std::string_view name) const { return source_.attrs.contains(name); }

  /// An attribute that the op requires. `T` is one of the alternatives of Attribute.
  template <class T>
  T attr(std::string_view name) const {
    if (const T* value = std::get_if<T>(&find(name))) return *value;
    fail("the attribute {} has the wrong type", quote(name));
  }

  int64_t attr(std::string_view name, int fallback) const { return has(name) ? attr<int64_t>(name) : fallback; }
  /// Files hold floats, so a default is one too.
  double attr(std::string_view name, float fallback) const { return has(name) ? attr<double>(name) : fallback; }
  /// An integer that is 0 or 1.
  bool flag(std::string_view name, bool fallback = false) const;
  /// A list that is empty by default.
  Shape integers(std::string_view name) const { return has(name) ? attr<Shape>(name) : Shape{}; }
  std::optional<int64_t> optional_integer(std::string_view name) const;
  /// A code of TensorProto.DataType, checked to be one that an Array can hold. Without a fallback it is required.
  DType dtype(std::string_view name, DType fallback = DType::unknown) const;

  /// What a string attribute stands for. The first of the options is the default.
  template <class T>
  T choice(std::string_view name, std::initializer_list<std::pair<std::string_view, T>> options) const {
    std::vector<std::string> words;
    for (const auto& option : options) words.emplace_back(option.first);
    return options.begin()[choose(name, words)].second;
  }

  /// For an attribute that cannot change the result.
  void ignore(std::string_view name) const { attributes_read_.push_back(name); }
  void check_all_was_read() const;

  /// A list of integers that early opsets have as an attribute, and later ones as an input. Null if it is omitted.
  Tensor attr_or_input(std::string_view name, size_t position) const;

  const ir::Graph& subgraph(std::string_view name) const;
  /// Lowers a subgraph at the current position. What it captures is passed for you.
  Tensors call(std::string_view name, Tensors arguments) const;

 private:
  const Attribute& find(std::string_view name) const;
  size_t choose(std::string_view name, const std::vector<std::string>& words) const;

  const ir::Node& source_;
  const Tensors& inputs_;
  Lowerer& lowerer_;
  /// An entry for each input that is not a capture.
  mutable std::vector<bool> inputs_read_;
  mutable std::vector<std::string_view> attributes_read_;
};

// Small steps that many lowerings take.

/// ONNX often lets a vector of one element stand for a scalar.
Tensor to_scalar(Tensor x);
/// A cast, or no node at all if `x` has the dtype.
Tensor as(Tensor x, DType dtype);
/// `x` as a float of at least 32 bits.
Tensor widened(Tensor x);
/// Shapes a vector to broadcast along axis 1 of `x`.
Tensor per_channel(Tensor vector, Tensor x);
/// The elements of a vector of integers, as far as they are known. Its length must be.
Dims elements_of(Tensor vector);

}  // namespace regraft::onnx
