#include <gtest/gtest.h>

#include "regraft/regraft.h"

namespace regraft {
namespace {

TEST(Lifetime, AHandleThatOutlivesItsGraphIsAnError) {
  std::optional<Graph> graph(std::in_place);
  const Tensor x = graph->input("x", {2});
  const Node node = x.node();
  const Function twice = graph->compile({x + x}, {x});
  graph.reset();

  // This one takes over the memory and the slot.
  Graph next;
  const Tensor y = next.input("x", {2});
  EXPECT_NE(x, y);
  EXPECT_THROW(x.shape(), Error);
  EXPECT_THROW(x.graph(), Error);
  EXPECT_THROW(x + y, Error);
  EXPECT_THROW(next.run(x), Error);
  EXPECT_THROW(node.inputs(), Error);
  EXPECT_THROW(next.remove({node}), Error);
  EXPECT_EQ(twice({Array(std::vector<float>{1, 2})})[0].to_doubles(), (std::vector<double>{2, 4}));
}

TEST(Lifetime, AnyCopyOfTheGraphKeepsItsHandlesValid) {
  std::optional<Graph> graph(std::in_place);
  const Tensor x = graph->input("x", {2});
  const Graph copy = x.graph();
  graph.reset();
  EXPECT_EQ(copy["x"], x);
  EXPECT_EQ(x.name(), "x");
}

}  // namespace
}  // namespace regraft
