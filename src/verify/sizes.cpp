#include "verify/sizes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "regraft/message.h"

namespace regraft::verify {
namespace {

/// A search gives up once it has lowered this many nodes, which takes some seconds.
constexpr int64_t kMostNodesTried = 200'000;
/// Setting a trial up costs about as much as lowering this many.
constexpr int64_t kNodesPerTrial = 100;

/// Symbols that change as one.
using Group = std::vector<std::string>;

/// The sides of each input together, as those of a picture, and each size alone. A batch is the least likely at fault.
std::vector<Group> groups_of(const NamedSizes& inputs, const Symbols& fixed) {
  std::vector<Group> groups;
  const auto add = [&](const Dims& dims) {
    Group group;
    for (const Dim& dim : dims) {
      if (const auto name = dim.name(); name && !fixed.contains(*name)) group.push_back(*name);
    }
    if (!group.empty() && std::ranges::count(groups, group) == 0) groups.push_back(std::move(group));
  };
  for (const auto& [input, dims] : inputs) {
    if (dims.empty()) continue;
    add({dims.begin() + 1, dims.end()});
    for (size_t axis = dims.size(); axis-- > 1;) add({dims[axis]});
  }
  for (const auto& [input, dims] : inputs) {
    if (!dims.empty()) add({dims[0]});
  }
  return groups;
}

/// The sizes in the shapes, and their counts of elements. A reshape's 0 and -1 are left out.
std::set<double> numbers_in(const std::vector<Shape>& clues) {
  std::set<double> numbers;
  for (Shape shape : clues) {
    std::erase_if(shape, [](int64_t size) { return size < 1; });
    for (const int64_t size : shape) numbers.insert(static_cast<double>(size));
    numbers.insert(count_elements(shape));
  }
  return numbers;
}

/// What `count` sizes could become, now `size` each, if one of the numbers should have been another.
std::set<int64_t> remedies(double size, size_t count, const std::set<double>& numbers) {
  std::set<int64_t> sizes;
  for (const double wanted : numbers) {
    for (const double found : numbers) {
      for (const double next : {wanted, size * std::pow(wanted / found, 1.0 / static_cast<double>(count))}) {
        if (next >= 1 && next <= kLargestInput && std::abs(next - std::round(next)) < 1e-6)
          sizes.insert(std::llround(next));
      }
    }
  }
  return sizes;
}

}  // namespace

NamedSizes with_names(NamedSizes inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    Dims& dims = inputs[i].second;
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      if (!dims[axis].is_static() && !dims[axis].name()) dims[axis] = text("axis_{}_of_input_{}", axis, i);
    }
  }
  return inputs;
}

std::vector<Shape> shapes_for(const NamedSizes& inputs, const Symbols& symbols) {
  std::vector<Shape> shapes;
  for (const auto& [input, dims] : inputs) {
    Shape& shape = shapes.emplace_back();
    for (const Dim& dim : dims) shape.push_back(dim.is_static() ? dim.size() : symbols.at(dim.name().value()));
  }
  return shapes;
}

double count_elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<double>());
}

std::optional<Symbols> fit_sizes(const Graph& graph, const Tensors& outputs, const Feeds& given,
                                 const NamedSizes& inputs, Symbols symbols, const Symbols& fixed) {
  int64_t work = 0;
  const auto attempt = [&](const Symbols& candidate) {
    NamedSizes sized;
    for (const Shape& shape : shapes_for(inputs, candidate)) {
      const auto& [input, dims] = inputs[sized.size()];
      if (count_elements(shape) > kLargestInput && !std::ranges::all_of(dims, &Dim::is_static))
        return ShapeTrial{.is_refused = true};
      sized.emplace_back(input, Dims(shape.begin(), shape.end()));
    }
    ShapeTrial trial = try_shapes(graph, outputs, given, sized);
    work += trial.nodes_passed + kNodesPerTrial;
    return trial;
  };

  for (ShapeTrial furthest = attempt(symbols); furthest.is_refused;) {
    const Symbols start = symbols;
    const std::set<double> numbers = numbers_in(furthest.clues);
    for (const Group& group : groups_of(inputs, fixed)) {
      for (const int64_t size : remedies(static_cast<double>(start.at(group[0])), group.size(), numbers)) {
        if (work > kMostNodesTried) return std::nullopt;
        Symbols candidate = start;
        for (const std::string& name : group) candidate[name] = size;
        ShapeTrial trial = attempt(candidate);
        if (!trial.is_refused) return candidate;
        if (trial.nodes_passed <= furthest.nodes_passed) continue;
        furthest = std::move(trial);
        symbols = std::move(candidate);
      }
    }
    if (symbols == start) return std::nullopt;
  }
  return symbols;
}

}  // namespace regraft::verify
