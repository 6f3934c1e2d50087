#include "ir/print.h"

#include <algorithm>
#include <cctype>
#include <unordered_map>
#include <unordered_set>
#include <variant>

#include "ir/order.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace ir {
namespace {

/// Of a larger array only the type is shown.
constexpr int64_t kLargestShown = 8;

template <class Items, class Spell>
std::string joined(const Items& items, Spell spell) {
  std::string result;
  for (const auto& item : items) result += (result.empty() ? "" : ", ") + spell(item);
  return result;
}

/// In quotes, unless it cannot be misread without.
std::string word(const std::string& name) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '/' || c == ':';
  };
  return !name.empty() && std::ranges::all_of(name, is_plain) ? name : quote(name);
}

struct Literal {
  std::string operator()(const std::string& value) const { return quote(value); }
  std::string operator()(double value) const { return text("{:.7g}", value); }
  std::string operator()(const PartialShape& shape) const { return shape ? to_string(*shape) : "[...]"; }
  std::string operator()(const Array& array) const {
    if (!array) return "...";
    if (array.size() > kLargestShown || is_complex(array.dtype())) return to_string(Type::of(array));
    const std::string elements =
        is_float(array.dtype()) ? joined(array.to_doubles(), *this) : joined(array.to_integers(), *this);
    return array.shape().empty() ? elements : "[" + elements + "]";
  }
  template <class T>
  std::string operator()(const std::vector<T>& values) const {
    return "[" + joined(values, *this) + "]";
  }
  std::string operator()(const auto& value) const { return text("{}", value); }
};

/// Without the notes that tools keep, and the flags of core ops that are off.
std::string attributes_of(const Node& node) {
  Attributes attributes = node.params.describe();
  std::erase_if(attributes, [](const auto& entry) { return entry.second == Attribute(false); });
  if (node.role == Role::computed) attributes.insert(node.attrs.begin(), node.attrs.end());
  std::erase_if(attributes, [](const auto& entry) { return entry.first.starts_with('_'); });
  const auto spell = [](const auto& entry) { return word(entry.first) + "=" + std::visit(Literal(), entry.second); };
  return attributes.empty() ? "" : " {" + joined(attributes, spell) + "}";
}

class Printer {
 public:
  std::string print(const Graph& graph) && {
    if (graph.stage() == Graph::Stage::lowered) {
      print_region("graph", graph, "");
      return std::move(text_);
    }
    const auto declare = [&](const auto& input) { return typed(input.second); };
    text_ = "graph(" + joined(graph.inputs, declare) + ") {\n";
    for (const Node* node : ancestors_by_position(graph.nodes())) print_node(*node, "  ");
    const auto spell = [&](const auto& output) { return word(output.first) + "=" + name(output.second); };
    return text_ + "  return" + (graph.outputs.empty() ? "" : " ") + joined(graph.outputs, spell) + "\n}";
  }

 private:
  std::string name(Tensor value) {
    if (!value) return "none";
    if (!value->name().empty()) return "%" + word(value->name());
    return text("%{}", numbers_.emplace(value, numbers_.size()).first->second);
  }

  /// The types inside a file's function are known only where it is called.
  std::string typed(Tensor value) {
    declared_.insert(value);
    return value.dtype() == DType::unknown ? name(value) : text("{}: {}", name(value), value->type());
  }

  std::string names(const Tensors& values) {
    return joined(values, [&](Tensor value) { return name(value); });
  }

  std::string waits(const Node& node) {
    const auto spell = [&](const Node* before) {
      return before->output_count() > 0 ? name(before->output())
                                        : word(before->name().empty() ? before->op : before->name());
    };
    return node.control_inputs().empty() ? "" : " after " + joined(node.control_inputs(), spell);
  }

  void print_node(const Node& node, const std::string& indent) {
    if (node.role == Role::input && declared_.contains(node.output())) return;
    text_ += indent + joined(node.outputs(), [&](Tensor output) { return typed(output); });
    if (node.output_count() > 0 || !node.name().empty())
      text_ += (node.output_count() > 0 ? "" : word(node.name())) + " = ";
    if (node.role == Role::computed) {
      text_ +=
          text("{}{}({})", node.dialect ? text("{}.", node.dialect->name()) : "", word(node.op), names(node.inputs()));
    } else {
      constexpr const char* kRoles[] = {"", "input", "constant", "state", "weight"};
      text_ += kRoles[static_cast<int>(node.role)];
      if (node.role == Role::constant && node.cell->read().size() <= kLargestShown)
        text_ += " " + Literal()(node.cell->read());
    }
    text_ += attributes_of(node) + waits(node) + "\n";
    for (const auto& [label, region] : node.regions) {
      // A file's function may be called from many places.
      if (printed_.insert(region.get()).second) {
        print_region(word(label), *region, indent + "  ");
        text_ += "\n";
      } else {
        text_ += text("{}  {}: as above\n", indent, word(label));
      }
    }
  }

  void print_region(const std::string& label, const Graph& region, const std::string& indent) {
    text_ +=
        text("{}{}({}) {{\n", indent, label, joined(region.parameters(), [&](Tensor value) { return typed(value); }));
    for (const Node* node : live_nodes(region)) print_node(*node, indent + "  ");
    text_ += text("{0}  return{1}{2}{3}\n{0}}}", indent, region.results().empty() ? "" : " ", names(region.results()),
                  waits(region.exit()));
  }

  std::string text_;
  std::unordered_map<Tensor, size_t> numbers_;
  std::unordered_set<Tensor> declared_;
  std::unordered_set<const Graph*> printed_;
};

}  // namespace

std::string to_text(const Graph& graph) { return Printer().print(graph); }

}  // namespace ir

std::string to_string(const Graph& graph) { return ir::to_text(*graph.operator->()); }

}  // namespace regraft
