// Grafts, walks and edits.
#include "checks.h"

namespace regraft::test {
namespace {

using Names = std::vector<std::string>;
using Nodes = std::vector<Node>;

/// y = w * x + bias, with w = [2, 3].
Graph affine() {
  Graph model;
  const Tensor scaled = model.variable("w", floats({2, 3})) * model.input("x", {2});
  model.set_output("y", scaled + model.input("bias", {2}));
  return model;
}

TEST(Graft, BindsSomeInputsAndAdoptsTheRest) {
  const Graph model = affine();
  Graph g;
  const Tensor a = g.input("a", {2});
  const Graft m = g.graft(model, {.inputs = {{"x", a * a}}, .scope = "m"});
  EXPECT_EQ(names(g.inputs()), (Names{"a", "m/bias"}));
  EXPECT_EQ(names(g.weights()), Names{"m/w"});
  EXPECT_EQ(m[model["y"]], m["y"]);
  EXPECT_EQ(m["w"], g["m/w"]);

  const Feeds feeds = {{a, floats({1, 2})}, {m["bias"], floats({10, 20})}};
  EXPECT_TRUE(holds(g.run(m["y"], feeds), {2}, {12, 32}));
  EXPECT_TRUE(holds(g.run(g.gradients({m["y"]}, {a})[0], feeds), {2}, {4, 12}));
}

TEST(Graft, CopiesWeightsUnlessTheyAreShared) {
  const Graph model = affine();
  Graph g;
  const NamedTensors inputs = {{"x", g.constant(floats({1, 1}))}, {"bias", g.constant(floats({0, 0}))}};
  const Graft first = g.graft(model, {.inputs = inputs, .scope = "first"});
  const Graft copy = g.graft(model, {.inputs = inputs, .scope = "copy"});
  const Graft tied = g.graft(model, {.inputs = inputs, .scope = "tied", .share_weights = first});
  g.assign(first["w"], floats({5, 7}));

  EXPECT_TRUE(holds(tied["y"], {2}, {5, 7}));
  EXPECT_TRUE(holds(copy["y"], {2}, {2, 3}));
  EXPECT_TRUE(holds(model["w"].value(), {2}, {2, 3}));
  EXPECT_TRUE(holds(g.gradients({first["y"] + copy["y"] + tied["y"]}, {first["w"]})[0], {2}, {2, 2}));
}

TEST(Graft, OutlivesTheModel) {
  Graph g;
  const Tensor one = g.constant(floats({1, 1}));
  const Graft m = g.graft(affine(), {.inputs = {{"x", one}, {"bias", one}}});
  EXPECT_TRUE(holds(m["y"], {2}, {3, 4}));
}

TEST(Graft, RefusesABadBindingAndChangesNothing) {
  Graph g;
  const Tensor wide = g.input("wide", {3});
  const Tensor whole = g.input("whole", {2}, DType::int64);
  const Nodes before = g.nodes();
  EXPECT_TRUE(fails([&] { g.graft(affine(), {.inputs = {{"bais", wide}}}); }, {"'bais'", "'bias'"}));
  EXPECT_TRUE(fails([&] { g.graft(affine(), {.inputs = {{"x", wide}}}); }, {"'x'", "[2]", "[3]"}));
  EXPECT_TRUE(fails([&] { g.graft(affine(), {.inputs = {{"x", whole}}}); }, {"'x'", "float32", "int64"}));
  EXPECT_EQ(g.nodes(), before);
}

/// x splits into `left` and `right`, which meet in `joined`.
class Diamond : public ::testing::Test {
 protected:
  Graph g;
  Tensor x = g.input("x", {2});
  Tensor left = ops::square(x);
  Tensor right = -x;
  Tensor joined = left * right;
  Tensor last = ops::abs(joined);
  Feeds feeds = {{x, floats({2, 3})}};
};

TEST_F(Diamond, KnowsItsEdges) {
  EXPECT_EQ(x.consumers(), (Nodes{left.node(), right.node()}));
  EXPECT_EQ(joined.node().inputs(), (Tensors{left, right}));
  EXPECT_EQ(joined.node().dialect(), "core");
  EXPECT_EQ(g.node(joined.node().name()), joined.node());
}

TEST_F(Diamond, WalksForwards) {
  EXPECT_EQ(forward_walk({right}), (Nodes{joined.node(), last.node()}));
  EXPECT_EQ(forward_walk({right.node()}), (Nodes{right.node(), joined.node(), last.node()}));
  EXPECT_EQ(forward_walk({right.node()}, {.inclusive = false}), (Nodes{joined.node(), last.node()}));
  EXPECT_EQ(forward_walk({right}, {.stop_at = {joined.node()}}), Nodes{joined.node()});
  EXPECT_EQ(forward_walk({x}, {.within = Nodes{left.node(), last.node()}}), Nodes{left.node()});
}

TEST_F(Diamond, WalksBackwards) {
  EXPECT_EQ(backward_walk({joined}), (Nodes{x.node(), left.node(), right.node(), joined.node()}));
  EXPECT_EQ(backward_walk({joined}, {.stop_at = {left}}), (Nodes{x.node(), right.node(), joined.node()}));
}

TEST_F(Diamond, ReplaceReroutesReadersAndOutputs) {
  g.set_output("left", left);
  EXPECT_TRUE(holds(g.run(last, feeds), {2}, {8, 27}));
  g.replace(left, x);
  EXPECT_TRUE(holds(g.run(last, feeds), {2}, {4, 9}));
  EXPECT_EQ(g.outputs()[0].second, x);
}

TEST_F(Diamond, ReplaceInsertsAFunctionOfTheOldTensor) {
  g.replace(left, left + 1);
  EXPECT_TRUE(holds(g.run(last, feeds), {2}, {10, 30}));
}

TEST_F(Diamond, ExtractCutsAtItsInputs) {
  const Graph part = g.extract({left, right}, {joined});
  ASSERT_EQ(part.inputs().size(), 2);
  EXPECT_FALSE(part.contains("x"));
  const Feeds cut = {{part[left.name()], floats({1, 2})}, {part[right.name()], floats({3, 4})}};
  EXPECT_TRUE(holds(part.run(part.outputs()[0].second, cut), {2}, {3, 8}));
  EXPECT_TRUE(fails([&] { g.extract({left}, {joined}); }, {"'x'"}));
}

TEST_F(Diamond, SelectsByOpScopeAndPattern) {
  g.rename(left.node(), "sides/left");
  g.rename(right.node(), "sides/right");
  EXPECT_EQ(g.select({.scope = "sides"}), (Nodes{left.node(), right.node()}));
  EXPECT_EQ(g.select({.ops = Names{right.node().op()}, .scope = "sides"}), Nodes{right.node()});
  EXPECT_EQ(g.select({.pattern = "/l.*t$"}), Nodes{left.node()});
  EXPECT_TRUE(fails([&] { g.rename(last.node(), "sides/left"); }, {"'sides/left'"}));
}

TEST_F(Diamond, InsertsAndBypasses) {
  const Tensor shifted = g.insert(right, [](Tensor value) { return value - 1; });
  EXPECT_TRUE(holds(g.run(last, feeds), {2}, {12, 36}));
  const Node node = shifted.node();
  g.bypass(node);
  EXPECT_TRUE(holds(g.run(last, feeds), {2}, {8, 27}));
  EXPECT_TRUE(fails([&] { forward_walk({node}); }, {"removed"}));
}

TEST_F(Diamond, AFailedEditChangesNothing) {
  const Tensor wide = g.input("wide", {3});
  const Nodes before = g.nodes();
  EXPECT_TRUE(fails([&] { g.set_input(joined.node(), 0, wide); }, {"[3]"}));
  EXPECT_TRUE(fails([&] { g.set_input(joined.node(), 0, last); }, {"cycle"}));
  EXPECT_TRUE(fails([&] { g.remove({left.node()}); }, {"reads its output"}));
  EXPECT_TRUE(fails([&] { g.set_attr(left.node(), "axis", int64_t{0}); }, {"not from a file"}));
  EXPECT_EQ(g.nodes(), before);
  EXPECT_TRUE(holds(g.run(last, feeds), {2}, {8, 27}));
}

TEST_F(Diamond, SetsAnInputAndPrunesWhatIsLeft) {
  g.set_output("y", last);
  g.set_input(joined.node(), -1, left);
  const Node unused = right.node();
  EXPECT_EQ(g.prune(), 1);
  EXPECT_FALSE(g.contains(unused));
  EXPECT_TRUE(holds(g.run(last, feeds), {2}, {16, 81}));
}

TEST_F(Diamond, CopiesWithReplacements) {
  const Tensor copy = g.copy_with({last}, {{right, g.constant(floats({10, 100}))}}, "again")[0];
  EXPECT_TRUE(holds(g.run(copy, feeds), {2}, {40, 900}));
  EXPECT_TRUE(holds(g.run(last, feeds), {2}, {8, 27}));
}

TEST_F(Diamond, ChangesTheBatchSize) {
  g.set_batch_size(3);
  EXPECT_EQ(last.shape(), PartialShape(Dims{3}));
  EXPECT_TRUE(holds(g.run(last, {{x, floats({1, 2, 3})}}), {3}, {1, 8, 27}));
}

TEST_F(Diamond, OverridesAGradient) {
  const Tensor slope = g.gradients({joined}, {x})[0];
  g.override_gradient(left.node(), GradientOverride::stop);
  EXPECT_TRUE(holds(g.run(slope, feeds), {2}, {-4, -9}));
  g.override_gradient(right.node(), [](const Tensors& inputs, const Tensors&, const Tensors& grads) {
    return Tensors{grads[0] * inputs[0]};
  });
  EXPECT_TRUE(holds(g.run(slope, feeds), {2}, {8, 27}));
  g.override_gradient(right.node(), GradientOverride::straight_through);
  EXPECT_TRUE(holds(g.run(slope, feeds), {2}, {4, 9}));
}

TEST(FoldBatchNorms, MovesAScaleIntoTheWeights) {
  Graph g;
  const Tensor x = g.input("x", {1, 2});
  g.set_output("y", ops::matmul(x, g.variable("w", floats({1, 2, 3, 4}, Shape{2, 2}))) * g.constant(floats({10, 100})));
  EXPECT_EQ(g.fold_batch_norms(), 1);
  EXPECT_TRUE(holds(g.weights().at(0).second.value(), {2, 2}, {10, 200, 30, 400}));
  EXPECT_TRUE(holds(g.run(g["y"], {{x, floats({1, 1}, Shape{1, 2})}}), {1, 2}, {40, 600}));
}

TEST(Rewrite, TakesLambdasOfTensors) {
  Graph g = affine();
  const auto multiply_add = [](Tensor a, Tensor b, Tensor c) { return c + a * b; };
  EXPECT_EQ(g.rewrite(multiply_add, [](Tensor, Tensor, Tensor) { return Tensor(); }), 0);
  EXPECT_EQ(g.rewrite(multiply_add, [](Tensor a, Tensor b, Tensor c) { return ops::identity(a * b) - c; }), 1);
  EXPECT_EQ(g.simplify(), 1);
  EXPECT_TRUE(holds(g.run(g["y"], {{g["x"], floats({1, 2})}, {g["bias"], floats({1, 1})}}), {2}, {1, 5}));
}

TEST(Extract, CopiesTheWeights) {
  const Graph model = affine();
  Graph part = model.extract({model["x"], model["bias"]}, {model["y"]});
  part.assign(part["w"], floats({0, 0}));
  EXPECT_TRUE(holds(model["w"].value(), {2}, {2, 3}));
}

}  // namespace
}  // namespace regraft::test
