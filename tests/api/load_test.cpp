// The demo's classifier, as a model that came from a file.
#include <cmath>

#include "checks.h"

namespace regraft::test {
namespace {

constexpr const char* kModel = REGRAFT_EXAMPLES "/shapes.onnx";

TEST(Load, KeepsTheNamesOpsAndTypesOfTheFile) {
  const Graph model = load(kModel);
  EXPECT_EQ(names(model.inputs()), std::vector<std::string>{"image"});
  EXPECT_EQ(names(model.outputs()), std::vector<std::string>{"logits"});
  EXPECT_EQ(to_string(*model["logits"].shape()), "[batch, 5]");
  EXPECT_TRUE(model.obstacles().empty());

  const Node stem = model["image"].consumers().at(0);
  EXPECT_EQ(stem.op(), "Conv");
  EXPECT_EQ(stem.dialect(), "onnx");
  EXPECT_EQ(std::get<Shape>(stem.attrs().at("strides")), (Shape{2, 2}));
  EXPECT_EQ(to_string(*stem.outputs()[0].shape()), "[batch, 16, 32, 32]");
  EXPECT_EQ(to_string(stem.inputs()[1].value()), "float32[16, 3, 3, 3]");
}

TEST(Load, TakesOtherInputShapes) {
  const Graph model = load(kModel, {.input_shapes = {{"image", {2, 3, 32, 48}}}});
  EXPECT_EQ(to_string(*model["image"].consumers().at(0).outputs()[0].shape()), "[2, 16, 16, 24]");
  EXPECT_TRUE(fails([] { load(kModel, {.input_shapes = {{"imag", {1}}}}); }, {"'imag'", "'image'"}));
}

TEST(Load, NamesAFileThatIsNoModel) {
  EXPECT_TRUE(fails([] { load(REGRAFT_EXAMPLES "/absent.onnx"); }, {"absent.onnx"}, Error::Kind::missing_file));
  EXPECT_TRUE(fails([] { load(REGRAFT_EXAMPLES "/star.png"); }, {"star.png", "ONNX"}));
}

TEST(Load, GivesAModelToDifferentiateThrough) {
  Graph g;
  const Tensor gain = g.input("gain", {});
  const Tensor image = ops::resize(gain * noise({1, 3, 5, 5}, DType::float32), {64, 64});
  const Tensor logits = g.graft(load(kModel), {.inputs = {{"image", image}}, .scope = "net"})["logits"];
  const Tensor y = ops::index(logits, {0, 3});
  const Function f = g.compile({y, g.gradients({y}, {gain})[0]}, {gain});

  // Differences are poor in float32 and at the kinks of Relu, so integrate the gradient instead.
  constexpr int kPoints = 200;
  double integral = 0;
  for (int i = 0; i < kPoints; ++i) integral += f({Array::scalar((i + 0.5) / kPoints)})[1].to_doubles()[0] / kPoints;
  const double change = f({Array::scalar(1)})[0].to_doubles()[0] - f({Array::scalar(0)})[0].to_doubles()[0];
  ASSERT_GT(std::abs(change), 0.5);
  EXPECT_NEAR(integral, change, 0.02 * std::abs(change));
}

}  // namespace
}  // namespace regraft::test
