// Choosing nodes by op, scope and name.
#include <algorithm>
// GCC 12 raises a false alarm inside its own regular expressions.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <regex>

#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

std::regex compile_pattern(const std::string& pattern) {
  auto syntax = std::regex::ECMAScript;
#ifdef __GLIBCXX__
  // The usual matcher recurses once for each character, and a name from a file can be of any length.
  syntax |= std::regex_constants::__polynomial;
#endif
  try {
    return std::regex(pattern, syntax);
  } catch (const std::regex_error& error) {
    fail("the pattern {} is not a regular expression: {}", quote(pattern), error.what());
  }
}

/// PyTorch's exporter starts each name with a slash.
std::string_view without_outer_slashes(std::string_view name) {
  if (name.starts_with('/')) name.remove_prefix(1);
  if (name.ends_with('/')) name.remove_suffix(1);
  return name;
}

bool is_in_scope(std::string_view name, std::string_view scope) {
  name = without_outer_slashes(name);
  scope = without_outer_slashes(scope);
  return scope.empty() || name == scope || (name.starts_with(scope) && name[scope.size()] == '/');
}

}  // namespace

std::vector<Node> Graph::select(const SelectOptions& options) const {
  const std::regex pattern = compile_pattern(options.pattern);
  std::vector<Node> chosen = nodes();
  std::erase_if(chosen, [&](const Node& node) {
    return (options.ops && std::ranges::count(*options.ops, node.op()) == 0) ||
           !is_in_scope(node.name(), options.scope) ||
           (!options.pattern.empty() && !std::regex_search(node.name(), pattern));
  });
  return chosen;
}

}  // namespace regraft
