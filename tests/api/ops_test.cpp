// How regraft::ops is spelt in C++: operators, literals, subscripts and callbacks.
#include "checks.h"

namespace regraft::test {
namespace {

using ops::Ellipsis;
using ops::NewAxis;
using ops::Slice;

class Ops : public ::testing::Test {
 protected:
  Graph g;
  Tensor x = g.constant(counting({2, 3}));
  Tensor n = g.constant(integers({-7, 7}));
};

TEST_F(Ops, OperatorsTakeNumbersAndArraysOnEitherSide) {
  EXPECT_TRUE(holds(1 - x * 2 + floats({10, 20, 30}), {2, 3}, {11, 19, 27, 5, 13, 21}));
  EXPECT_TRUE(holds(6 / (x + 1), {2, 3}, {6, 3, 2, 1.5, 1.2, 1}));
  EXPECT_TRUE(holds((x >= 1) & ~(x > 3), {2, 3}, {0, 1, 1, 1, 0, 0}));
  EXPECT_TRUE(holds(-n % 3, {2}, {1, 2}));
  EXPECT_TRUE(holds(ops::floor_divide(n, 2), {2}, {-4, 3}));
  EXPECT_TRUE(holds(n / 2, {2}, {-3.5, 3.5}));
}

TEST_F(Ops, ANumberTakesTheDTypeOfTheTensor) {
  EXPECT_EQ((x * 0.1).dtype(), DType::float32);
  EXPECT_EQ((ops::cast(n, DType::int8) + 1).dtype(), DType::int8);
  EXPECT_TRUE(holds(n * 0.5, {2}, {-3.5, 3.5}));
  EXPECT_TRUE(holds(g.constant(doubles({1})) * 0.1, {1}, {0.1}, 0));
}

TEST_F(Ops, SelectAndReduce) {
  EXPECT_TRUE(holds(ops::where(x < 2, -1, ops::clip(x, 0, 4)), {2, 3}, {-1, -1, 2, 3, 4, 4}));
  EXPECT_TRUE(holds(ops::sum(x), {}, {15}));
  EXPECT_TRUE(holds(ops::sum(x, {0}), {3}, {3, 5, 7}));
  EXPECT_TRUE(holds(ops::mean(x, {-1}, ops::keep_dims), {2, 1}, {1, 4}));
  EXPECT_TRUE(holds(ops::argmax(-x, 1), {2}, {0, 0}));
  EXPECT_TRUE(holds(ops::softmax(ops::log(g.constant(floats({1, 3})))), {2}, {0.25, 0.75}));
}

TEST_F(Ops, Rearrange) {
  EXPECT_TRUE(holds(ops::transpose(x, {1, 0}), {3, 2}, {0, 3, 1, 4, 2, 5}));
  EXPECT_TRUE(holds(ops::reshape(x, {ops::dim_of(x, 1), -1}), {3, 2}, {0, 1, 2, 3, 4, 5}));
  EXPECT_TRUE(holds(ops::stack({n, n + 1}, 1), {2, 2}, {-7, -6, 7, 8}));
  EXPECT_TRUE(holds(ops::split(x, 3, 1)[2], {2, 1}, {2, 5}));
  EXPECT_TRUE(holds(ops::pad(n, {1}, {2}, ops::PadMode::edge), {5}, {-7, -7, 7, 7, 7}));
}

TEST_F(Ops, IndexAsNumPyDoes) {
  EXPECT_TRUE(holds(ops::index(x, {1, -1}), {}, {5}));
  EXPECT_TRUE(holds(ops::index(x, {Ellipsis{}, Slice{.step = -2}}), {2, 2}, {2, 0, 5, 3}));
  EXPECT_TRUE(holds(ops::index(x, {NewAxis{}, 0, Slice{.start = 1}}), {1, 2}, {1, 2}));
  EXPECT_TRUE(holds(ops::index(x, {integers({1, 0}), integers({0, 2})}), {2}, {3, 2}));
  EXPECT_TRUE(holds(ops::index(x, {x > 3}), {2}, {4, 5}));
  EXPECT_TRUE(holds(g.gradients({ops::take(x, integers({2, 2, 0}), 1)}, {x})[0], {2, 3}, {1, 0, 2, 1, 0, 2}));
}

TEST_F(Ops, Multiply) {
  EXPECT_TRUE(holds(ops::matmul(x, floats({1, 10, 100})), {2}, {210, 543}));
  EXPECT_TRUE(holds(ops::einsum("ik,jk->ij", {x, x}), {2, 2}, {5, 14, 14, 50}));
}

TEST_F(Ops, WorkOnImages) {
  const Tensor image = ops::reshape(x, {1, 1, 2, 3});
  EXPECT_TRUE(holds(ops::conv(image, floats({1, 0, 0, 10}, Shape{1, 1, 2, 2})), {1, 1, 1, 2}, {40, 51}));
  EXPECT_TRUE(holds(ops::avg_pool(image, {2, 2}, {.strides = {1, 1}}), {1, 1, 1, 2}, {2, 3}));
  EXPECT_TRUE(holds(ops::resize(g.constant(floats({0, 4})), {4}), {4}, {0, 1, 3, 4}));
  EXPECT_TRUE(holds(ops::resize(g.constant(floats({0, 4})), {3}, {.align_corners = true}), {3}, {0, 2, 4}));
}

TEST_F(Ops, ExplainWhatDoesNotFit) {
  Graph other;
  EXPECT_TRUE(fails([&] { x + floats({1, 2}); }, {"[2, 3]", "[2]"}));
  EXPECT_TRUE(fails([&] { ops::matmul(x, x); }, {"[2, 3]"}));
  EXPECT_TRUE(fails([&] { ops::sum(x, {2}); }, {"axis", "2"}));
  EXPECT_TRUE(fails([&] { g.run(ops::take(x, 5)); }, {"5"}));
  EXPECT_TRUE(fails([&] { x + other.input("stranger", {3}); }, {"'stranger'", "graph"}));
}

TEST(ControlFlow, CondDifferentiatesTheBranchThatRan) {
  Graph g;
  const Tensor x = g.input("x", {});
  const auto root = [&] { return Tensors{ops::sqrt(x)}; };
  const auto line = [&] { return Tensors{x * 3}; };
  const Tensor y = ops::cond(x > 0, root, line)[0];
  const Function f = g.compile({ops::stack({y, g.gradients({y}, {x})[0]})}, {x});
  EXPECT_TRUE(holds(f({Array::scalar(4)})[0], {2}, {2, 0.25}));
  EXPECT_TRUE(holds(f({Array::scalar(-4)})[0], {2}, {-12, 3}));
}

TEST(ControlFlow, WhileRunsAsOftenAsTheDataSays) {
  Graph g;
  const Tensor x = g.input("x", {});
  const auto below_20 = [](const Tensors& state) { return state[0] < 20; };
  const auto times_x = [&](const Tensors& state) { return Tensors{state[0] * x}; };
  const Tensor y = ops::while_loop(below_20, times_x, {x})[0];
  const Tensor slope = g.gradients({y}, {x})[0];
  const Function f = g.compile({ops::stack({y, slope, g.gradients({slope}, {x})[0]})}, {x});
  EXPECT_TRUE(holds(f({Array::scalar(2)})[0], {3}, {32, 80, 160}));
  EXPECT_TRUE(holds(f({Array::scalar(3)})[0], {3}, {27, 27, 18}));
  EXPECT_TRUE(holds(f({Array::scalar(25)})[0], {3}, {25, 1, 0}));
}

TEST(ControlFlow, ScanCarriesStateAndStacksOutputs) {
  Graph g;
  const Tensor rows = g.constant(floats({1, 2, 3}));
  const auto step = [](const Tensors& state, const Tensors& row) {
    const Tensor next = state[0] * 10 + row[0];
    return ops::Scanned{{next}, {next}};
  };
  const ops::Scanned forwards = ops::scan(step, {0.0F}, {rows});
  EXPECT_TRUE(holds(forwards.outputs[0], {3}, {1, 12, 123}));
  EXPECT_TRUE(holds(g.gradients(forwards.state, {rows})[0], {3}, {100, 10, 1}));
  EXPECT_TRUE(holds(ops::scan(step, {0.0F}, {rows}, /*reverse=*/true).outputs[0], {3}, {321, 32, 3}));
}

TEST(ControlFlow, ARecurrentCellMatchesDifferences) {
  Graph g;
  const Tensor weights = g.input("weights", {3, 3}, DType::float64);
  const auto cell = [&](const Tensors& state, const Tensors& row) {
    const Tensor next = ops::tanh(ops::matmul(weights, state[0]) + row[0]);
    return ops::Scanned{{next}, {ops::square(next)}};
  };
  const Tensor y = ops::scan(cell, {g.constant(noise({3}))}, {g.constant(noise({5, 3}))}).outputs[0];
  EXPECT_TRUE(matches_differences(y, weights, noise({3, 3})));
}

}  // namespace
}  // namespace regraft::test
