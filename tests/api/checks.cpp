#include "checks.h"

#include <cmath>
#include <numeric>
#include <random>

namespace regraft::test {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

Array floats(const std::vector<float>& values, const std::optional<Shape>& shape) {
  return shape ? Array(values, *shape) : Array(values);
}

Array doubles(const Values& values, const std::optional<Shape>& shape) {
  return shape ? Array(values, *shape) : Array(values);
}

Array integers(const std::vector<int64_t>& values, const std::optional<Shape>& shape) {
  return shape ? Array(values, *shape) : Array(values);
}

Array counting(const Shape& shape) {
  std::vector<float> values(element_count(shape));
  std::iota(values.begin(), values.end(), 0.0F);
  return {values, shape};
}

Array noise(const Shape& shape, DType dtype) {
  Values values(element_count(shape));
  std::mt19937 random(values.size());
  for (double& value : values) value = std::ldexp(random(), -31) - 1;
  return Array(values, shape).cast(dtype);
}

AssertionResult holds(const Array& array, const Shape& shape, const Values& values, double tolerance) {
  const Values got = array.to_doubles();
  const auto close = [&](double a, double b) { return a == b || std::abs(a - b) <= tolerance * (1 + std::abs(b)); };
  if (array.shape() == shape && std::ranges::equal(got, values, close)) return AssertionSuccess();
  return AssertionFailure() << "got " << to_string(array) << " " << ::testing::PrintToString(got) << ", expected "
                            << to_string(shape) << " " << ::testing::PrintToString(values);
}

AssertionResult holds(Tensor tensor, const Shape& shape, const Values& values, double tolerance) {
  return holds(tensor.graph().run(tensor), shape, values, tolerance);
}

AssertionResult matches_differences(Tensor y, Tensor x, const Array& at) {
  constexpr double kStep = 1e-6;
  Graph graph = y.graph();
  const Function total = graph.compile({ops::sum(y)}, {x});
  const auto total_with = [&](int64_t element, double change) {
    Array moved = at.clone();
    moved.mutable_values<double>()[element] += change;
    return total({moved})[0].to_doubles()[0];
  };
  Values slopes(at.size());
  for (int64_t i = 0; i < at.size(); ++i) slopes[i] = (total_with(i, kStep) - total_with(i, -kStep)) / (2 * kStep);
  return holds(graph.run(graph.gradients({y}, {x})[0], {{x, at}}), at.shape(), slopes);
}

AssertionResult fails(const std::function<void()>& action, const std::vector<std::string>& words,
                      std::optional<Error::Kind> kind) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    if (message.find('\n') != std::string::npos) return AssertionFailure() << "several lines: " << message;
    if (kind && error.kind() != *kind) return AssertionFailure() << "another kind of error: " << message;
    for (const std::string& word : words) {
      if (message.find(word) == std::string::npos) return AssertionFailure() << "no " << word << " in: " << message;
    }
    return AssertionSuccess();
  }
  return AssertionFailure() << "nothing was thrown";
}

std::vector<std::string> names(const NamedTensors& tensors) {
  std::vector<std::string> result;
  for (const auto& [name, tensor] : tensors) result.push_back(name);
  return result;
}

}  // namespace regraft::test
