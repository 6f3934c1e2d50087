// What a Diff says, in words.
#include <algorithm>

#include "regraft/diff.h"
#include "regraft/message.h"

namespace regraft {
namespace {

constexpr size_t kMostListed = 10;

std::string element_at(const Array& array, const Shape& position) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < position.size(); ++axis) offset = offset * array.shape()[axis] + position[axis];
  const char* element = static_cast<const char*>(array.data()) + offset * size_of(array.dtype());
  const std::vector<double> parts = Array::view(element, array.dtype(), {}).view_as_real().to_doubles();
  return parts.size() == 2 ? text("{:.7g}{:+.7g}j", parts[0], parts[1]) : text("{:.7g}", parts[0]);
}

std::string verdict(const Comparison& pair) {
  if (pair.has_random_shape && !pair.differs()) return "of a random size, so only the ranks were compared";
  if (pair.value.shape() != pair.other_value.shape()) return text("{} against {}", pair.value, pair.other_value);
  if (pair.is_random) return "random, so only the shapes were compared";
  std::string size = text("error {:.3g}, tolerance {:.3g}", pair.error, pair.tolerance);
  if (!pair.differs()) return size;
  return text("{}; at {}, {} against {}", size, pair.position, element_at(pair.value, pair.position),
              element_at(pair.other_value, pair.position));
}

size_t count_differing(const std::vector<Comparison>& pairs) {
  return std::ranges::count_if(pairs, &Comparison::differs);
}

/// The worst come first, in case there are too many to list.
std::string section(std::string_view title, std::vector<Comparison> pairs) {
  if (pairs.empty()) return "";
  std::stable_partition(pairs.begin(), pairs.end(), [](const Comparison& pair) { return pair.differs(); });
  std::string lines = text("\n{}:", title);
  for (size_t i = 0; i < std::min(pairs.size(), kMostListed); ++i) lines += text("\n  {}", pairs[i]);
  return pairs.size() > kMostListed ? text("{}\n  and {} more", lines, pairs.size() - kMostListed) : lines;
}

}  // namespace

bool Comparison::differs() const {
  if (has_random_shape) return value.rank() != other_value.rank();
  return is_random ? value.shape() != other_value.shape() : error > tolerance;
}

const Comparison* Diff::first() const {
  const auto found = std::ranges::find_if(tensors, &Comparison::differs);
  return found == tensors.end() ? nullptr : &*found;
}

std::string to_string(const Comparison& comparison) {
  return text("{} ({}): {}", quote(comparison.name), escaped(comparison.tensor.node().op()), verdict(comparison));
}

std::string to_string(const Diff& diff) {
  const Comparison* first = diff.first();
  std::string report =
      first ? text("first difference{}: {}\n{} of {} tensors differ", diff.call > 1 ? ", on the second call" : "",
                   *first, count_differing(diff.tensors), diff.tensors.size())
            : text("no difference in {} tensor{}", diff.tensors.size(), diff.tensors.size() == 1 ? "" : "s");
  std::vector<Comparison> weights = diff.weights;
  std::erase_if(weights, [](const Comparison& pair) { return !pair.differs(); });
  report += section("weights that differ", weights) + section("outputs", diff.outputs);
  return diff.unmatched.empty() ? report : text("{}\nwithout a counterpart: {}", report, quote_all(diff.unmatched));
}

}  // namespace regraft
