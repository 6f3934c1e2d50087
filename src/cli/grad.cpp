#include <algorithm>
#include <cmath>

#include "array/fail.h"
#include "array/files.h"
#include "cli/commands.h"
#include "cli/feeds.h"
#include "cli/files/image.h"
#include "cli/images.h"
#include "cli/parsing.h"
#include "cli/results.h"
#include "cli/terminal.h"
#include "regraft/ops.h"

namespace regraft::cli {
namespace {

bool is_discrete(Tensor tensor) { return !is_float(tensor.dtype()) && tensor.dtype() != DType::unknown; }

/// The tensors that `option` names, or by default the only float one among the model's inputs or outputs.
NamedTensors choose(const Graph& graph, std::string_view option, const std::vector<std::string>& names,
                    std::string_view kind, NamedTensors defaults) {
  if (names.empty()) {
    std::erase_if(defaults, [](const auto& named) { return is_discrete(named.second); });
    if (defaults.size() == 1) return defaults;
    throw Misuse(text("choose a tensor with {}; the model's float {} are: {}", option, kind, quote_names(defaults)));
  }
  NamedTensors chosen = look_up(graph, names);
  for (const auto& [name, tensor] : chosen) {
    if (is_discrete(tensor)) {
      fail(Error::Kind::dtype, "{} {}: expected a float tensor, got {}", option, quote(name), tensor.dtype());
    }
  }
  return chosen;
}

int64_t offset_of_largest(const std::string& name, const Array& value) {
  const std::vector<double> values = value.to_doubles();
  if (values.empty() || std::ranges::any_of(values, [](double x) { return std::isnan(x); })) {
    fail("--index max: {} has no largest element, since it {}", quote(name), values.empty() ? "is empty" : "holds NaN");
  }
  const int64_t offset = std::ranges::max_element(values) - values.begin();
  print_note(text("the largest element of {} is {:.6g}, at {}", quote(name), values[offset],
                  position_of(offset, value.shape())));
  return offset;
}

/// `index` has a number for each axis, or one that counts all the elements in order.
int64_t offset_of(const std::string& index, const std::string& name, const Array& value) {
  const std::vector<std::string> items = split_list(index);
  const Shape sizes = items.size() == 1 ? Shape{value.size()} : value.shape();
  if (items.size() != sizes.size()) {
    fail("--index {}: expected one number, or one for each axis of {} ({})", index, quote(name), value);
  }
  int64_t offset = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const std::optional<int64_t> at = parse_integer(items[axis]);
    if (!at) throw Misuse(text("--index {}: expected 'max' or whole numbers, such as 0,3", index));
    if (*at < -sizes[axis] || *at >= sizes[axis]) fail("--index {} is outside {} ({})", index, quote(name), value);
    offset = offset * sizes[axis] + (*at + sizes[axis]) % sizes[axis];
  }
  return offset;
}

/// The tensor whose sum is differentiated.
Tensor objective(const Graph& graph, const GradArguments& arguments, const std::string& name, const Feeds& feeds) {
  const Tensor y = graph[name];
  if (!arguments.index) {
    if (y.node().op() == "Softmax") print_note("the sum of a softmax is constant; choose an element with --index");
    return y;
  }
  const Array value = graph.run(y, feeds);
  const int64_t offset =
      *arguments.index == "max" ? offset_of_largest(name, value) : offset_of(*arguments.index, name, value);
  return ops::take(ops::reshape(y, {-1}), offset);
}

}  // namespace

void grad(const GradArguments& arguments) {
  Graph graph = load_model(arguments.model);
  const auto named = arguments.of ? std::vector{*arguments.of} : std::vector<std::string>();
  const std::string of = choose(graph, "--of", named, "outputs", graph.outputs())[0].first;
  const NamedTensors wrt = choose(graph, "--wrt", arguments.wrt, "inputs", graph.inputs());
  const auto [feeds, sources] = load_feeds(graph, arguments.feeds);
  check_destination(arguments.output, wrt.size(), sources);
  check_destination(arguments.picture, 1, sources);

  Tensors xs;
  for (const auto& [name, tensor] : wrt) xs.push_back(tensor);
  const Tensors found = graph.gradients({objective(graph, arguments, of, feeds)}, xs);
  NamedTensors gradients;
  for (size_t i = 0; i < wrt.size(); ++i) {
    if (!found[i]) fail("no gradient: no differentiable path leads from {} to {}", quote(wrt[i].first), quote(of));
    gradients.emplace_back(wrt[i].first, found[i]);
  }
  const files::NamedArrays arrays = compute(graph, gradients, feeds);

  if (!arguments.picture) return deliver(arrays, arguments.output);
  // The picture's draft waits for the arrays, so that a failure of either changes neither file.
  replace_file(*arguments.picture, [&](FileWriter& file) {
    file.write(files::encode_png(files::saliency_map(as_image(arrays[0].second, arguments.feeds.images.layout))));
    deliver(arrays, arguments.output);
  });
}

}  // namespace regraft::cli
