#include "formats/operand_shapes.h"

#include <algorithm>
#include <map>

#include "ops/builder.h"

namespace regraft::ops {
namespace {

/// Cuts off what comes before the next `separator`.
std::string_view take_until(std::string_view& rest, char separator) {
  const std::string_view head = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(head.size() + 1, rest.size()));
  return head;
}

bool is_ellipsis(char symbol) { return symbol == '~' || symbol == '*' || symbol == '^'; }

class Matcher {
 public:
  void match(std::string_view alternatives, Tensor operand) {
    while (!alternatives.empty()) {
      const std::string_view pattern = take_until(alternatives, '|');
      const auto ellipses = std::ranges::count_if(pattern, is_ellipsis);
      const auto spare = operand.rank() - (std::ssize(pattern) - std::ranges::count(pattern, '?') - ellipses);
      if (spare == 0 || (spare > 0 && ellipses == 1)) return bind(pattern, operand, spare);
    }
  }

 private:
  struct Bound {
    Dims sizes;
    Tensor operand;
  };

  void bind(std::string_view pattern, Tensor operand, int64_t ellipsis_length) {
    auto next = operand->type().dims().begin();
    for (size_t i = 0; i < pattern.size(); ++i) {
      const char symbol = pattern[i];
      const Dims sizes(next, next + (is_ellipsis(symbol) ? ellipsis_length : 1));
      next += std::ssize(sizes);
      const bool is_optional = pattern.substr(i + 1).starts_with('?');
      i += is_optional ? 1 : 0;
      if (symbol == '_' || symbol == '~') continue;
      const bool broadcasts = is_optional || symbol == '^';
      const auto first = bound_.find(symbol == '^' ? '*' : symbol);
      if (first != bound_.end()) {
        compare(first->second, {sizes, operand}, broadcasts);
      } else if (!broadcasts) {
        bound_.emplace(symbol, Bound{sizes, operand});
      }
    }
  }

  static void compare(const Bound& first, const Bound& other, bool broadcasts) {
    if (!broadcasts && first.sizes.size() != other.sizes.size()) return;
    for (auto a = first.sizes.rbegin(), b = other.sizes.rbegin(); a != first.sizes.rend() && b != other.sizes.rend();
         ++a, ++b) {
      if (compatible(*a, *b) || (broadcasts && *b == 1)) continue;
      fail("the operands {} and {} must agree in a size, but have {} and {}; this op does not broadcast it",
           first.operand->type(), other.operand->type(), *a, *b);
    }
  }

  std::map<char, Bound> bound_;
};

}  // namespace

void check_shapes(std::string_view patterns, const Tensors& operands) {
  if (patterns.empty()) return;
  Matcher matcher;
  for (const Tensor operand : operands) {
    const std::string_view alternatives = take_until(patterns, ',');
    if (operand && operand.has_rank() && !operand->type().is_list()) matcher.match(alternatives, operand);
  }
}

}  // namespace regraft::ops
