#include "api/formats.h"
#include "api/strings.h"
#include "api/training.h"
#include "edit/calls.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft {
namespace {

const Format& format_to_write(const std::string& path, const std::optional<std::string>& name) {
  std::vector<std::string> names;
  for (const Format& format : model_formats()) {
    if (!format.write) continue;
    if (name ? *name == format.name : has_extension(path, format.extensions)) return format;
    names.emplace_back(format.name);
  }
  if (name) fail("there is no format {} to save in; there are {}", quote(*name), quote_all(names));
  fail("cannot tell a format from the extension of {}; name one of {}", path, quote_all(names));
}

SaveRequest request_for(const Graph& graph, const Format& format, const SaveOptions& options) {
  if (options.opset && !format.takes_opset) fail("an opset is for ONNX, but this is to be a {}", format.name);
  const bool has_outputs = options.outputs ? !options.outputs->empty() : options.scope || !graph->outputs.empty();
  if (!has_outputs && format.needs_outputs)
    fail("the graph declares no outputs; declare some, or pass them as `outputs`");
  SaveRequest request{*graph.operator->(), options};
  if (const std::optional<Node> step = options.scope ? std::nullopt : graph.training_step()) {
    // The nodes of the step are no part of the model.
    if (!options.outputs) request.options.outputs = graph.outputs();
    request.step = [graph, step] {
      NamedTensors reported;
      for (const Tensor tensor : step->inputs()) reported.emplace_back(tensor.name(), tensor);
      return stateless_step(*graph.operator->(), *step->operator->(), reported, true);
    };
  }
  return request;
}

/// Calls `write` on a request without a trace of the calls that were only looked into.
void with_calls_closed(SaveRequest request, const std::function<void(const SaveRequest&)>& write) {
  const std::shared_ptr<ir::Graph> copy = copy_for_saving(request.graph, request.options);
  write(copy ? SaveRequest{*copy, request.options, request.step} : request);
}

}  // namespace

Destination destination_of(const std::string& path, const std::optional<std::string>& format) {
  if (path.empty()) fail("cannot save to an empty path");
  const std::string whole = whole_model(path, format);
  const Format& chosen = format_to_write(whole, format);
  if (chosen.check) chosen.check(whole);
  return {whole, std::string(chosen.name)};
}

void Graph::save(const std::string& path, const SaveOptions& options) const {
  const Destination destination = destination_of(path, options.format);
  const Format& format = format_to_write(path, destination.format);
  try {
    with_calls_closed(request_for(*this, format, options),
                      [&](const SaveRequest& request) { format.write(request, destination.path); });
  } catch (const Error& error) {
    // An error about a file names it already.
    if (error.kind() == Error::Kind::file || error.kind() == Error::Kind::missing_file) throw;
    const Tensors outputs = values_of(options.outputs.value_or(graph_->outputs));
    const Tensors inputs = values_of(options.inputs.value_or(NamedTensors()));
    const bool is_refusal = error.kind() == Error::Kind::unsupported;
    if (const auto advice = is_refusal ? advice_on_strings(*graph_, outputs, inputs, AdviceFor::file) : std::nullopt) {
      // Another opset may take the nodes for strings as they are.
      const std::string cause = options.opset ? text("{}; besides, ", error.what()) : "";
      unsupported("cannot save {}: {}{}", destination.path, cause, *advice);
    }
    throw error.within("cannot save " + destination.path);
  }
}

std::vector<std::byte> Graph::to_bytes(const std::string& format, const SaveOptions& options) const {
  const Format& chosen = format_to_write({}, format);
  if (!chosen.encode) fail("the format {} cannot be given as bytes; save it to a path", quote(format));
  if (options.format.value_or(format) != format) fail("the options name another format than {}", quote(format));
  std::vector<std::byte> bytes;
  const auto append = [&](std::string_view piece) {
    const auto* first = reinterpret_cast<const std::byte*>(piece.data());
    bytes.insert(bytes.end(), first, first + piece.size());
  };
  with_calls_closed(request_for(*this, chosen, options),
                    [&](const SaveRequest& request) { chosen.encode(request, append); });
  return bytes;
}

bool write_framework_weights(const Graph& graph, const std::string& path) {
  for (const WeightsFormat& format : weights_formats()) {
    if (path.empty() || !has_extension(path, format.extensions)) continue;
    format.write(path, variables_of(*graph.operator->()));
    return true;
  }
  return false;
}

}  // namespace regraft
