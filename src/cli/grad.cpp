#include <algorithm>
#include <cmath>
#include <numeric>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/parsing.h"
#include "regraft/message.h"
#include "regraft/named.h"
#include "regraft/ops.h"

namespace regraft::cli {
namespace {

bool is_discrete(Tensor tensor) { return !is_inexact(tensor.dtype()) && tensor.dtype() != DType::unknown; }

/// The tensors that `option` names, or by default the only float one among the model's inputs or outputs.
NamedTensors choose(const Graph& graph, std::string_view option, const std::vector<std::string>& names,
                    std::string_view kind, NamedTensors defaults) {
  if (names.empty()) {
    for (auto& named : defaults) named = as_floats(graph, named);
    std::erase_if(defaults, [](const auto& named) { return is_discrete(named.second); });
    if (defaults.size() == 1) return defaults;
    throw UsageError(
        text("choose a tensor with {}; the model's float {} are: {}", option, kind, quote_names(defaults)));
  }
  NamedTensors chosen = look_up(graph, names);
  for (auto& named : chosen) named = as_floats(graph, named);
  for (const auto& [name, tensor] : chosen) {
    if (is_discrete(tensor)) {
      fail(Error::Kind::dtype, "{} {}: expected a float tensor, got {}", option, quote(name), tensor.dtype());
    }
  }
  return chosen;
}

void report_largest(const std::string& name, const Array& value) {
  const std::vector<double> values = value.to_doubles();
  if (values.empty() || std::ranges::any_of(values, [](double x) { return std::isnan(x); })) {
    fail("--index max: {} has no largest element, since it {}", quote(name), values.empty() ? "is empty" : "holds NaN");
  }
  const int64_t offset = std::ranges::max_element(values) - values.begin();
  print_note(text("the largest element of {} is {:.6g}, at {}", quote(name), values[offset],
                  position_of(offset, value.shape())));
}

/// `index` has a number for each axis, or one that counts all the elements in order.
Tensor element_at(const std::string& index, const std::string& name, Tensor y, const PartialShape& shape) {
  Shape position;
  for (const std::string& item : split_list(index)) {
    const std::optional<int64_t> at = parse_integer(item);
    if (!at) throw UsageError(text("--index {}: expected 'max' or whole numbers, such as 0,3", index));
    position.push_back(*at);
  }
  const bool is_flat = position.size() == 1;
  if (shape) {
    const Dims sizes =
        is_flat ? Dims{std::accumulate(shape->begin(), shape->end(), Dim(1), std::multiplies())} : *shape;
    if (position.size() != sizes.size()) {
      fail("--index {}: expected one number, or one for each axis of {} ({})", index, quote(name), *shape);
    }
    const auto is_inside = [](int64_t at, const Dim& size) {
      return !size.is_static() || (at >= -size.size() && at < size.size());
    };
    if (!std::ranges::equal(position, sizes, is_inside)) {
      fail("--index {} is outside {} ({})", index, quote(name), *shape);
    }
  }
  if (is_flat) y = ops::reshape(y, {-1});
  for (const int64_t at : position) y = ops::take(y, at);
  return y;
}

/// The tensor whose sum is differentiated. Without `feeds` it is only to be saved.
Tensor objective(const Graph& graph, const GradArguments& arguments, const std::string& name, const Feeds* feeds) {
  const std::optional<std::string>& index = arguments.index;
  const Tensor y = graph[name];
  if (!index) {
    if (y.node().op() == "Softmax") print_note("the sum of a softmax is constant; choose an element with --index");
    return y;
  }
  const Array value =
      feeds ? graph.run(y, *feeds, {.precision = arguments.run.precision, .device = arguments.run.device}) : Array();
  if (*index != "max") {
    return element_at(*index, name, y, value ? Dims(value.shape().begin(), value.shape().end()) : y.shape());
  }
  if (value) report_largest(name, value);
  const Tensor flat = ops::reshape(y, {-1});
  return ops::take(flat, ops::argmax(flat, 0));
}

void save_backward_pass(const Graph& graph, NamedTensors gradients, const GradArguments& arguments,
                        const std::string& path, const Feeds& feeds) {
  for (auto& named : gradients)
    named.first = "grad_" + named.first.substr(0, named.first.size() - (named.first.ends_with(":0") ? 2 : 0));
  ConvertOptions options = arguments.saving;
  options.outputs = gradients;
  options.device = arguments.run.device;
  // The file takes the model's own inputs, whatever else was fed.
  Feeds inputs = feeds;
  std::erase_if(inputs, [&](const auto& feed) {
    return std::ranges::count(graph.inputs(), feed.first, &NamedTensors::value_type::second) == 0;
  });
  print_note(save_checked(graph, arguments.model, path, options, inputs));
}

void deliver_with_picture(const NamedArrays& arrays, const GradArguments& arguments) {
  if (!arguments.picture) return deliver(arrays, arguments.output);
  // The picture's draft waits for the arrays, so that a failure of either changes neither file.
  data::write_image(*arguments.picture, data::saliency_map(arrays[0].second, arguments.feeds.images.layout),
                    [&] { deliver(arrays, arguments.output); });
}

}  // namespace

void grad(const GradArguments& arguments) {
  const ConvertOptions& saving = arguments.saving;
  if (!arguments.save && (saving.format || saving.opset || saving.rtol || saving.atol)) {
    throw UsageError("--format, --opset, --rtol and --atol apply to --save");
  }
  Graph graph = load_model(arguments.model);
  const auto named = arguments.of ? std::vector{*arguments.of} : std::vector<std::string>();
  const std::string of = choose(graph, "--of", named, "outputs", graph.outputs())[0].first;
  const NamedTensors wrt = choose(graph, "--wrt", arguments.wrt, "inputs", graph.inputs());
  auto [feeds, sources] = load_feeds(graph, arguments.feeds);
  sources.push_back(arguments.model.path);
  check_destination(arguments.output, wrt.size(), sources);
  check_destination(arguments.picture, 1, sources);
  check_destination(arguments.save, 1, sources);
  const bool computes = !arguments.save || arguments.output || arguments.picture;

  const Tensors found = graph.gradients({objective(graph, arguments, of, computes ? &feeds : nullptr)}, values_of(wrt));
  NamedTensors gradients;
  for (size_t i = 0; i < wrt.size(); ++i) {
    if (!found[i]) fail("no gradient: no differentiable path leads from {} to {}", quote(wrt[i].first), quote(of));
    gradients.emplace_back(wrt[i].first, found[i]);
  }
  if (arguments.save) save_backward_pass(graph, gradients, arguments, *arguments.save, feeds);
  if (computes) deliver_with_picture(compute(graph, gradients, feeds, arguments.run), arguments);
}

}  // namespace regraft::cli
