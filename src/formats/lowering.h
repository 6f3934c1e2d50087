#pragma once

#include <algorithm>
#include <map>
#include <span>

#include "formats/operand_shapes.h"
#include "ir/lower_function.h"
#include "ir/node.h"
#include "regraft/message.h"

// What the lowerings of all formats are built on.
namespace regraft {

/// A file's node as its lowering sees it: its inputs already lowered, and its attributes free of protobuf.
class NodeView {
 public:
  NodeView(const ir::Node& source, const Tensors& inputs, Lowerer& lowerer)
      : source_(source), inputs_(inputs), lowerer_(lowerer) {}

  const ir::Node& source() const { return source_; }
  const std::string& op() const { return source_.op; }
  size_t output_count() const { return source_.output_count(); }
  Lowerer& lowerer() const { return lowerer_; }
  /// The graph being built.
  ir::Graph& graph() const { return lowerer_.graph(); }
  const ir::Graph& subgraph(std::string_view name) const;
  void check_inputs(std::string_view shapes) const { ops::check_shapes(shapes, inputs_); }

  bool has(std::string_view name) const { return source_.attrs.contains(name); }

  /// An attribute that the op requires. `T` is one of the alternatives of Attribute.
  template <class T>
  T attr(std::string_view name) const {
    const Attribute& value = find(name);
    if (const T* held = std::get_if<T>(&value)) return *held;
    if constexpr (requires { typename T::allocator_type; } && !std::is_same_v<T, std::string>) {
      // A file need not say what an empty list is a list of.
      if (const Shape* list = std::get_if<Shape>(&value); list && list->empty()) return {};
    }
    fail("the attribute {} has the wrong type", quote(name));
  }

  /// What a string attribute stands for. The first of the options is the default.
  template <class T>
  T choice(std::string_view name, std::initializer_list<std::pair<std::string_view, T>> options) const {
    std::vector<std::string> words;
    for (const auto& option : options) words.emplace_back(option.first);
    return options.begin()[choose(name, words)].second;
  }

 protected:
  const Attribute& find(std::string_view name) const;
  size_t choose(std::string_view name, const std::vector<std::string>& words) const;

  const ir::Node& source_;
  const Tensors& inputs_;
  Lowerer& lowerer_;
  mutable std::vector<std::string_view> attributes_read_;
};

inline constexpr Operands kAllInputs = Operands::all();
inline constexpr Operands kNoInputs = Operands::none();

std::vector<std::string_view> split_words(std::string_view words);

/// Finds the rows of a format's tables by any of their `names`, and by `since` if they have versions.
template <class Row>
class LoweringIndex {
 public:
  LoweringIndex(std::initializer_list<std::span<const Row>> families) {
    for (const std::span<const Row> family : families) {
      for (const Row& row : family) {
        int64_t since = 0;
        if constexpr (requires { row.since; }) since = row.since;
        for (const std::string_view name : split_words(row.names)) {
          if (!rows_.emplace(std::pair(name, since), &row).second) fail("{} has two lowerings", name);
        }
      }
    }
  }

  /// The newest row that holds in this version, or null.
  const Row* find(std::string_view name, int64_t version = 0) const {
    const auto entry = rows_.lower_bound({name, version});
    return entry != rows_.end() && entry->first.first == name ? entry->second : nullptr;
  }

 private:
  std::map<std::pair<std::string_view, int64_t>, const Row*, std::greater<>> rows_;
};

}  // namespace regraft
