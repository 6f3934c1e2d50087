// The command that writes a model in another format, and perhaps in fewer bits.
#include <algorithm>

#include "cli/output.h"
#include "cli/parsing.h"
#include "regraft/inspect.h"
#include "regraft/named.h"

namespace regraft::cli {
namespace {

/// The inputs that `shared` does not feed get their examples from the files.
std::vector<Feeds> load_calibration(const Graph& graph, const ConvertArguments& arguments, const Feeds& shared) {
  if (arguments.calibration.empty()) return {};
  const Tensors outputs = values_of(graph.outputs());
  const NamedTensors inputs = missing_inputs(graph, {outputs.begin(), outputs.end()}, shared);
  const data::Source source =
      data::load(parse_files(graph, arguments.calibration),
                 {.names = keys_of(inputs), .images = arguments.feeds.images, .tables = arguments.feeds.tables});
  std::vector<Feeds> batches = calibration_batches(data::bind(source, inputs).training);
  for (Feeds& feeds : batches) feeds.insert(feeds.end(), shared.begin(), shared.end());
  return batches;
}

/// Saves the smaller model, which is checked on the first batch if there is one.
void convert_smaller(Graph graph, const std::string& precision, const ConvertArguments& arguments, Feeds feeds) {
  const NamedTensors outputs = choose_outputs(graph, arguments.fetches);
  for (const auto& [name, output] : graph.outputs()) graph.remove_output(name);
  for (const auto& [name, output] : outputs) graph.set_output(name, output);
  QuantizeOptions options = arguments.quantizing;
  options.calibration = load_calibration(graph, arguments, feeds);
  const auto [smaller, report] = (precision == "float16" ? to_precision : quantize)(graph, precision, options);
  print_lines(to_string(report));
  if (!options.calibration.empty()) feeds = options.calibration[0];
  for (auto& [input, array] : feeds) input = smaller[name_among(graph.inputs(), input)];
  // A value on the border of two levels may round either way in the file, which is noise of the size just measured.
  ConvertOptions saving = arguments.saving;
  double noise = 1e-3;  // One rounding of float16.
  for (const auto& [name, error] : report.errors) {
    if (is_float(smaller[name].dtype())) noise = std::max(noise, error);
  }
  const bool rounds_activations = precision == "float16" || !options.calibration.empty();
  if (rounds_activations && !saving.rtol && !saving.atol) saving.rtol = 2 * noise;
  print(save_checked(smaller, arguments.model, arguments.output, saving, feeds));
}

}  // namespace

void convert(const ConvertArguments& arguments) {
  Graph graph = load_model(arguments.model);
  if (!arguments.channels_last.empty()) graph = with_channels_last(graph, arguments.channels_last);
  FeedArguments given = arguments.feeds;
  // The options for pictures may be meant for those of the calibration alone.
  if (!arguments.calibration.empty() && given.files.empty()) given = {given.archive};
  const auto [feeds, sources] = load_feeds(graph, given);
  check_destination(arguments.output, 1, sources);
  if (arguments.precision) return convert_smaller(graph, *arguments.precision, arguments, feeds);
  ConvertOptions options = arguments.saving;
  if (!arguments.fetches.empty()) options.outputs = choose_outputs(graph, arguments.fetches);
  print(save_checked(graph, arguments.model, arguments.output, options, feeds));
}

}  // namespace regraft::cli
