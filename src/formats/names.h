#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

namespace regraft {

/// The names that are in use in one namespace of a file.
class NameSet {
 public:
  bool contains(const std::string& name) const { return taken_.contains(name); }

  /// Whether the name was still free.
  bool claim(const std::string& name) { return !name.empty() && taken_.insert(name).second; }

  /// Claims `base`, or else the first free one of `base_1`, `base_2`, ...
  std::string claim_like(const std::string& base) {
    std::string name = base;
    while (!claim(name)) name = base + "_" + std::to_string(++last_suffix_[base]);
    return name;
  }

 private:
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> last_suffix_;
};

}  // namespace regraft
