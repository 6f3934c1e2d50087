#include <regraft/regraft.h>

#include <iostream>

namespace rg = regraft;
namespace ops = regraft::ops;

int main() {
  const rg::Graph model = rg::load("examples/shapes.onnx");

  rg::Graph g;
  const rg::Tensor grey = g.input("grey", {"batch", 1, 64, 64});
  const rg::Tensor tint = g.variable("tint", rg::Array(std::vector{1.0F, 0.5F, -1.0F}, {3, 1, 1}));
  const rg::Graft net = g.graft(model, {.inputs = {{"image", grey * tint}}, .scope = "net"});

  const rg::Tensor star = ops::index(net["logits"], {ops::Slice{}, 3});  // logits[:, 3]
  const rg::Tensor slope = g.gradients({ops::mean(star)}, {tint})[0];
  const rg::Function f = g.compile({star, slope}, {grey});

  const rg::Array images(std::vector(2 * 64 * 64, 0.5F), {2, 1, 64, 64});
  for (const rg::Array& result : f({images})) {
    std::cout << to_string(result) << ":";
    for (const float value : result.values<float>()) std::cout << " " << value;
    std::cout << "\n";
  }
}
