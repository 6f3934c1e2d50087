#include <cmath>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "checks.h"

namespace regraft::test {
namespace {

/// y = Scaled(x), an op that TensorFlow does not have.
Graph scaled_model() {
  const std::filesystem::path path = std::filesystem::path(::testing::TempDir()) / "regraft_scaled.pbtxt";
  std::ofstream(path) << R"(node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_DOUBLE } } }
                            node { name: "y" op: "Scaled" input: "x" attr { key: "by" value { i: 3 } } })";
  Graph model = load(path);
  std::filesystem::remove(path);
  return model;
}

std::vector<Array> sines(const std::vector<Array>& arguments) {
  Array result = arguments[0].clone();
  for (double& value : result.mutable_values<double>()) value = std::sin(value);
  return {result};
}

TEST(CustomOps, LowerToOpsAndKernels) {
  const Graph model = scaled_model();
  register_tf_op("Scaled", [](Graph&, const Tensors& inputs, const Attributes& attrs) {
    const Tensor scaled = inputs[0] * std::get<int64_t>(attrs.at("by"));
    return ops::kernel("sines", sines, {scaled}, {scaled}, [](const Tensors& xs, const Tensors&, const Tensors& grads) {
      return Tensors{grads[0] * ops::cos(xs[0])};
    });
  });
  EXPECT_TRUE(holds(model.run(model["y"], {{model["x"], doubles({1, 2})}}), {2}, {std::sin(3), std::sin(6)}));
  EXPECT_TRUE(matches_differences(model["y"], model["x"], noise({2, 3})));
  register_tf_op("Scaled", {});
  EXPECT_EQ(model.obstacles().size(), 1U);
}

TEST(CustomOps, TurnExceptionsIntoErrors) {
  Graph g;
  const Tensor x = g.input("x", {1});
  const auto broken = [](const std::vector<Array>&) -> std::vector<Array> { throw std::out_of_range("too far"); };
  const Tensor y = ops::kernel("broken", broken, {x}, {x})[0];
  EXPECT_TRUE(fails([&] { g.run(y, {{x, floats({1})}}); }, {"the kernel 'broken'", "too far"}));
}

}  // namespace
}  // namespace regraft::test
