#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "ir/node.h"
#include "regraft/message.h"

namespace regraft::tf {

/// A TensorFlow node as its lowering sees it: its inputs already lowered, and its attributes free of protobuf.
class TfNode {
 public:
  TfNode(const ir::Node& source, const Tensors& inputs, Lowerer& lowerer);

  const ir::Node& source() const { return source_; }
  const std::string& op() const { return source_.op; }
  Lowerer& lowerer() const { return lowerer_; }
  /// The graph being built.
  ir::Graph& graph() const { return lowerer_.graph(); }

  const Tensors& inputs() const { return inputs_; }
  /// A negative position counts from the end. Throws if the node has too few inputs.
  Tensor input(int position) const;
  /// The inputs from `first` on, less the last `skipped`.
  Tensors inputs_from(size_t first, size_t skipped = 0) const;

  bool has(std::string_view name) const { return source_.attrs.contains(name); }

  /// An attribute that the op requires. `T` is one of the alternatives of Attribute.
  template <class T>
  T attr(std::string_view name) const {
    const Attribute& value = find(name);
    if (const T* held = std::get_if<T>(&value)) return *held;
    if constexpr (requires { typename T::allocator_type; } && !std::is_same_v<T, std::string>) {
      if (is_empty_list(value)) return {};
    }
    fail("the attribute {} has the wrong type", quote(name));
  }

  // TensorFlow 2 leaves out an attribute that has its default value, and old files lack the later attributes.
  template <class T>
  T attr(std::string_view name, T fallback) const {
    return has(name) ? attr<T>(name) : fallback;
  }
  int64_t attr(std::string_view name, int fallback) const { return attr<int64_t>(name, fallback); }
  std::string attr(std::string_view name, const char* fallback) const { return attr<std::string>(name, fallback); }

  /// A dtype attribute, checked to be one that regraft computes in. Without a fallback, the attribute is required.
  DType dtype(std::string_view name, DType fallback = DType::unknown) const;

 private:
  const Attribute& find(std::string_view name) const;
  /// A file does not say what an empty list is a list of.
  static bool is_empty_list(const Attribute& value);

  const ir::Node& source_;
  const Tensors& inputs_;
  Lowerer& lowerer_;
};

}  // namespace regraft::tf
