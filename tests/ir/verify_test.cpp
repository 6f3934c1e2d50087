#include "ir/verify.h"

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "ir/copy.h"
#include "ops/all.h"
#include "passes/lower.h"
#include "passes/pipeline.h"
#include "regraft/graph.h"

namespace regraft {
namespace {

/// What the verifier says of `x -> loop(exp(x))` once it has been damaged.
std::string complaint(const std::function<void(ir::Node& exp, ir::Node& loop)>& damage) {
  Graph graph;
  const Tensor x = graph.input("x", {2});
  const Tensor y = ops::while_loop([](const Tensors& v) { return ops::sum(v[0]) < 9; },
                                   [&](const Tensors& v) { return Tensors{v[0] + x}; }, {ops::exp(x)})[0];
  const auto lowered = lower(*ir::snapshot(*graph.operator->(), {x}, {y}, {}), {x->facts()}).graph;
  ir::Node& loop = lowered->results()[0]->producer();
  damage(loop.input(1)->producer(), loop);
  try {
    ir::verify(*lowered);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

void expect_complaint(const std::string& words, const std::function<void(ir::Node&, ir::Node&)>& damage) {
  const std::string message = complaint(damage);
  EXPECT_NE(message.find(words), std::string::npos) << message;
}

TEST(Verifier, AcceptsWhatLoweringMakes) {
  EXPECT_EQ(complaint([](ir::Node&, ir::Node&) {}), "");
}

TEST(Verifier, FindsBrokenEdges) {
  expect_complaint("cycle", [](ir::Node& exp, ir::Node& loop) { exp.set_input(0, loop.output(1)); });
  expect_complaint("removed", [](ir::Node& exp, ir::Node&) { exp.graph().remove(exp); });
  expect_complaint("uses", [](ir::Node& exp, ir::Node& loop) { loop.region().exit().set_input(1, exp.output()); });
  expect_complaint("outside", [](ir::Node& exp, ir::Node& loop) { exp.set_input(0, loop.region().results()[1]); });
}

TEST(Verifier, FindsWrongTypes) {
  expect_complaint("output 0 is float32[3], but should be float32[2]",
                   [](ir::Node& exp, ir::Node&) { exp.output()->set_facts({Type::of(DType::float32, {3})}); });
  expect_complaint("parameter 2", [](ir::Node&, ir::Node& loop) { loop.set_input(2, loop.input(0)); });
  expect_complaint("results", [](ir::Node&, ir::Node& loop) { loop.region().exit().erase_input(1); });
}

TEST(Verifier, NamesThePassThatBrokeTheGraph) {
  setenv("REGRAFT_VERIFY_IR", "1", 1);
  complaint([](ir::Node& exp, ir::Node&) {
    try {
      run_passes(exp.graph(), {{"faulty", [&](ir::Graph& graph) { graph.remove(exp); }}});
      ADD_FAILURE() << "the pipeline went on";
    } catch (const std::logic_error& error) {
      EXPECT_NE(std::string(error.what()).find("after the pass 'faulty'"), std::string::npos);
    }
  });
}

}  // namespace
}  // namespace regraft
