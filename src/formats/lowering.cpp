#include "formats/lowering.h"

namespace regraft {

const ir::Graph& NodeView::subgraph(std::string_view name) const {
  const auto region = std::ranges::find(source_.regions, name, &ir::Region::name);
  if (region == source_.regions.end()) fail("the subgraph {} is missing", quote(name));
  return *region->graph;
}

const Attribute& NodeView::find(std::string_view name) const {
  const auto entry = source_.attrs.find(name);
  if (entry == source_.attrs.end()) fail("the attribute {} is missing", quote(name));
  attributes_read_.push_back(entry->first);
  return entry->second;
}

size_t NodeView::choose(std::string_view name, const std::vector<std::string>& words) const {
  if (!has(name)) return 0;
  const auto word = attr<std::string>(name);
  const auto found = std::ranges::find(words, word);
  if (found == words.end()) {
    unsupported("the value {} of the attribute {} is not supported; expected one of {}", quote(word), quote(name),
                quote_all(words));
  }
  return found - words.begin();
}

std::vector<std::string_view> split_words(std::string_view words) {
  std::vector<std::string_view> parts;
  while (!words.empty()) {
    parts.push_back(words.substr(0, words.find(' ')));
    words.remove_prefix(std::min(parts.back().size() + 1, words.size()));
  }
  return parts;
}

}  // namespace regraft
