// Leaves, runs and compiled functions.
#include <atomic>
#include <thread>

#include "checks.h"

namespace regraft::test {
namespace {

using Names = std::vector<std::string>;

TEST(Leaves, KnowTheirNameTypeAndValue) {
  Graph g;
  const Tensor x = g.input("x", {"batch", 2});
  const Tensor w = g.variable("w", floats({1, 2}));
  const Tensor steps = g.variable("steps", floats({0}), /*trainable=*/false);
  const Tensor c = g.constant(integers({7}), "c");

  EXPECT_EQ(g["x"], x);
  EXPECT_EQ(x.graph(), g);
  EXPECT_EQ(to_string(*(x * w).shape()), "[batch, 2]");
  EXPECT_EQ(c.dtype(), DType::int64);
  EXPECT_EQ(names(g.inputs()), Names{"x"});
  EXPECT_EQ(names(g.weights()), Names{"w"});
  EXPECT_TRUE(holds(steps.value(), {1}, {0}));
  EXPECT_TRUE(fails([&] { x.value(); }, {"'x'", "not a weight"}));
  EXPECT_TRUE(fails([&] { g.input("x", {1}); }, {"'x'"}));
}

TEST(Leaves, CopyTheArraysTheyAreGiven) {
  Graph g;
  Array array = floats({1, 2});
  const Tensor sum = g.variable("w", array) + g.constant(array);
  array.mutable_values<float>()[0] = 100;
  EXPECT_TRUE(holds(sum, {2}, {2, 4}));
}

TEST(Run, FollowsTheShapesThatAreFed) {
  Graph g;
  const Tensor x = g.input("x", {"batch", 2});
  const Tensor y = ops::sum(x, {1}) * 2 + 1;
  EXPECT_TRUE(holds(g.run(y, {{x, floats({1, 2}, Shape{1, 2})}}), {1}, {7}));
  EXPECT_TRUE(holds(g.run(y, {{x, counting({3, 2})}}), {3}, {3, 11, 19}));
  EXPECT_TRUE(holds(g.run(y, {{x, counting({0, 2})}}), {0}, {}));
}

TEST(Run, TakesAnInputOfUnknownRank) {
  Graph g;
  const Tensor x = g.input("x", std::nullopt);
  const Tensor y = ops::sum(x * x, {-1});
  EXPECT_FALSE(x.has_rank());
  EXPECT_TRUE(holds(g.run(y, {{x, counting({3})}}), {}, {5}));
  EXPECT_TRUE(holds(g.run(y, {{x, counting({2, 2})}}), {2}, {1, 13}));
}

TEST(Run, FeedsAnInnerTensorInPlaceOfItsInputs) {
  Graph g;
  const Tensor inner = ops::exp(g.input("x", {2}));
  EXPECT_TRUE(holds(g.run(inner + 1, {{inner, floats({5, 6})}}), {2}, {6, 7}));
}

TEST(Run, ConvertsFeedsToTheDTypeOfTheInput) {
  Graph g;
  const Tensor x = g.input("x", {2});
  const Array result = g.run(x / 2, {{x, integers({1, 3})}});
  EXPECT_EQ(result.dtype(), DType::float32);
  EXPECT_TRUE(holds(result, {2}, {0.5, 1.5}));
}

TEST(Run, GivesResultsThatLaterRunsAndWritesCannotChange) {
  Graph g;
  const Tensor x = g.input("x", {2});
  const Tensor w = g.variable("w", floats({1, 2}));
  const Tensor y = x * w;
  std::vector<Array> first = g.run({y, w}, {{x, floats({3, 4})}});
  first[1].mutable_values<float>()[0] = 100;
  EXPECT_TRUE(holds(g.run({y, w}, {{x, floats({5, 6})}})[0], {2}, {5, 12}));
  EXPECT_TRUE(holds(first[0], {2}, {3, 8}));
}

TEST(Run, NamesABadFeed) {
  Graph g;
  const Tensor x = g.input("x", {"batch", 3});
  const Tensor ids = g.input("ids", {2}, DType::int32);
  const Tensor y = x + 1;
  EXPECT_TRUE(fails([&] { g.run(y); }, {"'x'"}));
  EXPECT_TRUE(fails([&] { g.run(y, {{x, counting({2, 4})}}); }, {"'x'", "[batch, 3]", "[2, 4]"}));
  EXPECT_TRUE(fails([&] { g.run(y, {{x, counting({3})}}); }, {"'x'", "[batch, 3]", "[3]"}));
  EXPECT_TRUE(fails(
      [&] {
        g.run(ids + 1, {{ids, counting({2})}});
      },
      {"'ids'", "int32", "float32"}, Error::Kind::dtype));
  EXPECT_TRUE(fails([&] { g.run(y, {{x, Array()}}); }, {"'x'"}));
  EXPECT_TRUE(fails([&] { Graph().run(y); }, {"graph"}));
  EXPECT_TRUE(fails([&] { g.run(Tensor()); }, {"expected a tensor"}));
}

TEST(Lookup, SuggestsNearNames) {
  Graph g;
  g.set_output("leaf/logits", g.input("image", {1}) + 1);
  EXPECT_TRUE(g.contains("leaf/logits"));
  EXPECT_FALSE(g.contains("leaf/logit"));
  EXPECT_TRUE(fails([&] { g["leaf/logit"]; }, {"'leaf/logit'", "'leaf/logits'"}, Error::Kind::not_found));
}

TEST(Compile, SharesTheWeightsAndKeepsTheStructure) {
  Graph g;
  const Tensor x = g.input("x", {2});
  const Tensor w = g.variable("w", floats({1, 2}));
  const Tensor scaled = x * ops::square(w);
  const Tensor y = scaled + 1;
  const Function f = g.compile({y}, {x});
  EXPECT_TRUE(holds(f({floats({1, 1})})[0], {2}, {2, 5}));

  g.assign(w, floats({3, 4}));
  g.replace(scaled, x);
  EXPECT_TRUE(holds(f({floats({1, 1})})[0], {2}, {10, 17}));
  EXPECT_TRUE(holds(g.run(y, {{x, floats({1, 1})}}), {2}, {2, 2}));
  EXPECT_TRUE(fails([&] { g.assign(w, floats({1, 2, 3})); }, {"'w'", "[2]", "[3]"}));
  EXPECT_TRUE(fails([&] { f({}); }, {"1", "0"}));
}

TEST(Compile, SeesAnAssignedConstant) {
  Graph g;
  const Tensor c = g.constant(floats({1, 2}));
  const Function f = g.compile({ops::sum(c * 3)}, {});
  EXPECT_TRUE(holds(f({})[0], {}, {9}));
  g.assign(c, floats({2, 2}));
  EXPECT_TRUE(holds(f({})[0], {}, {12}));
}

TEST(Compile, OutlivesItsGraph) {
  const Function f = [] {
    Graph g;
    const Tensor x = g.input("x", {"n"});
    return g.compile({x * g.variable("w", floats({3}))}, {x});
  }();
  EXPECT_TRUE(holds(f({floats({1, 2})})[0], {2}, {3, 6}));
}

TEST(Compile, IsCalledFromSeveralThreadsAtOnce) {
  Graph g;
  const Tensor x = g.input("x", {"rows", 16});
  const Tensor y = ops::matmul(x, g.variable("w", floats(std::vector<float>(16, 0.5F), Shape{16, 1})));
  const Tensor gradient = g.gradients({ops::square(y)}, {x})[0];
  const Function f = g.compile({gradient}, {x});

  // Rows of v give y = 8v, and so a gradient of 2 * 8v * 0.5.
  std::atomic<int> right = 0;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (int call = 0; call < 50; ++call) {
        const Shape shape = {1 + call % 3, 16};
        const double v = 100 * thread + call;
        const Array fed = doubles(Values(element_count(shape), v), shape);
        const Array got = call % 2 == 0 ? f({fed})[0] : g.run(gradient, {{x, fed}});
        if (holds(got, shape, Values(element_count(shape), 8 * v))) ++right;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(right, 200);
}

TEST(Threads, AreSetAndChecked) {
  const int before = get_threads();
  set_threads(2);
  EXPECT_EQ(get_threads(), 2);
  EXPECT_TRUE(fails([] { set_threads(-1); }, {"-1"}));
  set_threads(before);
}

}  // namespace
}  // namespace regraft::test
