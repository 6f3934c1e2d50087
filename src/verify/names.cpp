#include "verify/names.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <unordered_map>

namespace regraft::verify {
namespace {

constexpr std::string_view kAxesMark = "/axes_";

struct Parts {
  std::string_view base;
  std::string_view axes;
};

Parts split(std::string_view name) {
  const auto without_port = [](std::string_view whole) {
    return whole.ends_with(":0") ? whole.substr(0, whole.size() - 2) : whole;
  };
  name = without_port(name);
  const size_t mark = name.rfind(kAxesMark);
  if (mark == std::string_view::npos) return {name, {}};
  const std::string_view axes = name.substr(mark + kAxesMark.size());
  const std::string_view in_order = std::string_view("0123456789").substr(0, axes.size());
  if (axes.empty() || !std::ranges::is_permutation(axes, in_order)) return {name, {}};
  return {without_port(name.substr(0, mark)), axes};
}

std::string as_it_is(const std::string& name) { return name; }
std::string without_port(const std::string& name) {
  const auto [base, axes] = split(name);
  return std::string(base) + '\0' + std::string(axes);
}
std::string base_of(const std::string& name) { return std::string(split(name).base); }

/// The runs of letters and digits, which every format allows.
std::string words_of(const std::string& name) {
  std::string words;
  for (const char character : split(name).base) {
    if (std::isalnum(static_cast<unsigned char>(character))) {
      words += character;
    } else if (!words.empty() && words.back() != ' ') {
      words += ' ';
    }
  }
  if (words.ends_with(' ')) words.pop_back();
  return words;
}

}  // namespace

std::vector<std::pair<size_t, size_t>> match_names(const std::vector<std::string>& a,
                                                   const std::vector<std::string>& b) {
  std::vector<std::pair<size_t, size_t>> pairs;
  std::vector<bool> a_taken(a.size());
  std::vector<bool> b_taken(b.size());
  for (const auto key_of : {as_it_is, without_port, base_of, words_of}) {
    std::unordered_map<std::string, std::pair<std::vector<size_t>, std::vector<size_t>>> groups;
    for (size_t i = 0; i < a.size(); ++i) {
      if (!a_taken[i]) groups[key_of(a[i])].first.push_back(i);
    }
    for (size_t i = 0; i < b.size(); ++i) {
      if (!b_taken[i]) groups[key_of(b[i])].second.push_back(i);
    }
    for (const auto& [key, group] : groups) {
      if (key.empty() || group.first.size() != 1 || group.second.size() != 1) continue;
      pairs.emplace_back(group.first[0], group.second[0]);
      a_taken[group.first[0]] = b_taken[group.second[0]] = true;
    }
  }
  std::ranges::sort(pairs);
  return pairs;
}

Shape axes_in(const std::string& name, int rank) {
  const std::string_view digits = split(name).axes;
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  if (std::ssize(digits) == rank) std::ranges::transform(digits, axes.begin(), [](char digit) { return digit - '0'; });
  return axes;
}

}  // namespace regraft::verify
