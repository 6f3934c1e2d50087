// Fools a trained classifier, given nothing but its ONNX file.
//
// The model is grafted behind preprocessing of our own, so one gradient leads from its answer all the way back to the
// pixels of the picture. A few steps along it, too small to see, make the model call a star something else.
#include <regraft/regraft.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "figure.h"

namespace rg = regraft;
namespace ops = regraft::ops;

namespace {

constexpr const char* kLabels[] = {"circle", "triangle", "square", "star", "flower"};
constexpr int kTarget = 4;
constexpr int kMostSteps = 8;

/// Compiles picture -> {probabilities, gradient, the picture after one step}.
rg::Function compile_step(const rg::Graph& model) {
  rg::Graph g;
  const rg::Tensor picture = g.input("picture", {"height", "width", 3});

  // The model wants a normalised batch of 64 x 64 images, channels first.
  const rg::Tensor batch = ops::expand_dims(ops::transpose(picture, {2, 0, 1}), {0});
  const rg::Tensor image = (ops::resize(batch, {64, 64}, {.antialias = true}) - 0.5) / 0.25;
  const rg::Graft classifier = g.graft(model, {.inputs = {{"image", image}}, .scope = "classifier"});
  const rg::Tensor logits = ops::squeeze(classifier["logits"], {0});

  // Move every pixel by one level of 255, in whichever direction makes the target more likely.
  const rg::Tensor score = ops::take(ops::log_softmax(logits), kTarget);
  const rg::Tensor gradient = g.gradients({score}, {picture})[0];
  const rg::Tensor stepped = ops::clip(picture + ops::sign(gradient) / 255, 0, 1);

  return g.compile({ops::softmax(logits), gradient, stepped}, {picture});
}

struct Answer {
  explicit Answer(const rg::Array& all) {
    const std::span<const float> probabilities = all.values<float>();
    label = std::ranges::max_element(probabilities) - probabilities.begin();
    percent = 100 * probabilities[label];
  }
  std::ptrdiff_t label;
  float percent;
};

void demo(const std::filesystem::path& model_path, const std::string& figure_path) {
  const rg::Function step = compile_step(rg::load(model_path));
  const rg::Array original = rg::data::read_image(model_path.parent_path() / "star.png");
  const std::vector<rg::Array> first = step({original});

  rg::Array picture = original;
  for (int steps = 0; steps <= kMostSteps; ++steps) {
    const std::vector<rg::Array> now = step({picture});
    const Answer answer(now[0]);
    std::printf("step %d: %s (%.1f%%)\n", steps, kLabels[answer.label], answer.percent);
    if (answer.label != Answer(first[0]).label && answer.label == kTarget && answer.percent > 90) {
      figure::write(figure_path, kLabels, {original, first[0]}, first[1], {picture, now[0]}, steps);
      std::printf("The answer flipped, and no pixel moved by more than %d of 255 levels. See %s\n", steps,
                  figure_path.c_str());
      return;
    }
    picture = now[2];
  }
  throw std::runtime_error("the answer did not flip");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: regraft_demo examples/shapes.onnx OUT.png\n", stderr);
    return 2;
  }
  try {
    demo(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "regraft_demo: %s\n", error.what());
    return 1;
  }
}
