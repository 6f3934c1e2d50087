#include "checks.h"

namespace regraft::test {
namespace {

TEST(Gradients, SumOverBroadcastAxes) {
  Graph g;
  const Tensor x = g.input("x", {"rows", 3});
  const Tensor w = g.variable("w", floats({1, 2, 3}));
  const Tensors found = g.gradients({x * w}, {x, w});
  const std::vector<Array> values = g.run({found[0], found[1]}, {{x, counting({2, 3})}});
  EXPECT_TRUE(holds(values[0], {2, 3}, {1, 2, 3, 1, 2, 3}));
  EXPECT_TRUE(holds(values[1], {3}, {3, 5, 7}));
}

TEST(Gradients, WeighAndAddSeveralOutputs) {
  Graph g;
  const Tensor x = g.constant(floats({1, 2}));
  const Tensor gradient = g.gradients({x * x, x * 3}, {x}, {g.constant(floats({10, 100})), Tensor()})[0];
  EXPECT_TRUE(holds(gradient, {2}, {23, 403}));
}

TEST(Gradients, ComeInForwardModeAndAsMatrices) {
  Graph g;
  const Tensor x = g.constant(floats({1, 2}));
  const Tensor v = g.constant(floats({10, 100}));
  const Tensor y = x * ops::sum(x);
  EXPECT_TRUE(holds(g.jvp({y}, {x}, {v})[0], {2}, {140, 520}));
  EXPECT_TRUE(holds(g.jacobian(y, x), {2, 2}, {4, 1, 2, 5}));
  EXPECT_TRUE(holds(g.jacobian(y, x, JacobianMode::forward), {2, 2}, {4, 1, 2, 5}));
  EXPECT_TRUE(holds(g.hvp({y}, {x}, {v})[0], {2}, {220, 220}));
}

TEST(Gradients, AreAbsentWhereNoPathLeads) {
  Graph g;
  const Tensor x = g.input("x", {2});
  const Tensor other = g.input("other", {2});
  EXPECT_FALSE(g.gradients({x * 2}, {other})[0]);
  EXPECT_FALSE(g.gradients({ops::stop_gradient(x) * other}, {x})[0]);
  EXPECT_FALSE(g.gradients({ops::cast(ops::argmax(x, 0), DType::float32)}, {x})[0]);
}

TEST(Gradients, TreatAStoppedFactorAsAConstant) {
  Graph g;
  const Tensor x = g.constant(floats({3}));
  EXPECT_TRUE(holds(g.gradients({x * ops::stop_gradient(x)}, {x})[0], {1}, {3}));
}

TEST(Gradients, TellEqualTensorsApart) {
  Graph g;
  const Tensor x = g.constant(floats({3}));
  const Tensor a = x + 1;
  const Tensor b = x + 1;
  const Tensor same = ops::identity(x);
  const Tensors found = g.gradients({a * 2 + b * 5 + same * 11}, {a, b, same, x});
  EXPECT_TRUE(holds(ops::concatenate({found[0], found[1], found[2], found[3]}), {4}, {2, 5, 11, 18}));
}

TEST(Gradients, AreDifferentiatedAgain) {
  Graph g;
  const Tensor x = g.input("x", {2});
  Tensor derivative = ops::power(x, 4);
  for (const Values& expected : {Values{4, 32}, {12, 48}, {24, 48}}) {
    derivative = g.gradients({derivative}, {x})[0];
    EXPECT_TRUE(holds(g.run(derivative, {{x, floats({1, 2})}}), {2}, expected));
  }
}

TEST(Gradients, HonourALaterEdit) {
  Graph g;
  const Tensor x = g.constant(floats({3}));
  const Tensor inner = x * 2;
  const Tensor gradient = g.gradients({inner + 1}, {x})[0];
  EXPECT_TRUE(holds(gradient, {1}, {2}));
  g.replace(inner, ops::square(inner));
  EXPECT_TRUE(holds(gradient, {1}, {24}));
}

TEST(Gradients, MatchDifferencesThroughASmallNetwork) {
  Graph g;
  const Tensor picture = g.input("picture", {"height", "width", 2}, DType::float64);
  Tensor x = ops::expand_dims(ops::transpose(picture, {2, 0, 1}), {0});
  x = ops::pad(ops::resize(x, {6, 6}), {0, 0, 1, 1}, {0, 0, 1, 1}, ops::PadMode::reflect);
  x = ops::max_pool(ops::tanh(ops::conv(x, noise({3, 2, 3, 3}))), {2, 2});
  x = ops::log_softmax(ops::matmul(ops::reshape(x, {1, -1}), noise({27, 4})));
  const Tensor y = ops::index(x, {0, 2});
  EXPECT_TRUE(matches_differences(y, picture, noise({4, 5, 2})));
  EXPECT_TRUE(matches_differences(ops::square(g.gradients({y}, {picture})[0]), picture, noise({3, 4, 2})));
}

TEST(Gradients, AreSpeltOutByLower) {
  Graph g;
  const Tensor x = g.input("x", {2});
  g.set_output("slope", g.gradients({x * x * x}, {x})[0]);
  const Graph lowered = g.lower();
  EXPECT_TRUE(holds(lowered.run(lowered["slope"], {{lowered["x"], floats({1, 2})}}), {2}, {3, 12}));
  for (const Node& node : lowered.nodes()) EXPECT_NE(node.op(), g["slope"].node().op());
}

TEST(Gradients, RefuseMismatchedArguments) {
  Graph g;
  Graph other;
  const Tensor x = g.input("x", {2});
  EXPECT_TRUE(fails([&] { g.gradients({x}, {other.input("stranger", {2})}); }, {"'stranger'", "graph"}));
  EXPECT_TRUE(fails([&] { g.gradients({x}, {x}, {x, x}); }, {"grad_ys"}));
}

}  // namespace
}  // namespace regraft::test
