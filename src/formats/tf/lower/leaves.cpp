// Constants that have no cell, and the ops that only check, print or order.
#include "formats/tf/lower/lists.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/values.h"
#include "nn/all.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// Strings mostly serve messages, which are never built.
Tensor string_value(const TfNode& n) {
  return unusable(n.graph(), {DType::string, n.source().output()->declared.shape}, "strings are not supported");
}

/// What is left here is a string, a dtype that no Array holds, or a few values of which the last fills a large tensor.
Tensor constant_without_cell(const TfNode& n) {
  const Type& type = n.source().output()->declared;
  if (type.dtype == DType::string) return string_value(n);
  const proto::NodeDef* definition = type.dtype == DType::unknown ? node_def_of(n.source()) : nullptr;
  if (Array levels = definition ? to_levels(definition->attr().at("value").tensor()) : Array())
    return constant(n.graph(), std::move(levels));
  if (type.dtype == DType::unknown) unsupported("its dtype is not supported; only real numbers and booleans are");
  const auto listed = n.attr<Array>("value");
  const Shape shape = type.static_shape();
  if (listed.size() == 0) return full(n.graph(), shape, 0, type.dtype);
  const Tensor values = constant(n.graph(), listed);
  if (listed.size() == 1) return broadcast_to(values, shape);
  return reshape(pad(values, {0}, {element_count(shape) - listed.size()}, PadMode::edge), shape);
}

Tensor not_fed(const TfNode&) { fail("this input is needed, but was not fed"); }

Tensor first_input(const TfNode& n) { return identity(n.input(0)); }

Tensors nothing(const TfNode&) { return {}; }

Tensors assertion(const TfNode& n) {
  std::string message;
  for (const Tensor datum : n.source().inputs()) {
    const auto words = attribute_or(original_of(datum)->producer(), "value", std::vector<std::string>());
    for (const std::string& word : words) message += (message.empty() ? "" : " ") + word;
  }
  require(n.input(0), n.input(0), "the assertion failed" + (message.empty() ? "" : ": " + quote(message)));
  return {};
}

constexpr Lowering kLeaves[] = {
    {"Const", constant_without_cell},          {"Placeholder PlaceholderV2", not_fed},
    {"PlaceholderWithDefault", first_input},   {"NoOp ControlTrigger PrintV2", nothing, kNoInputs, ""},
    {"Assert", assertion, kNoInputs, ""},      {"Print", first_input, {0}},
    {"StringFormat", string_value, kNoInputs},
};

}  // namespace

Lowerings leaf_lowerings() { return kLeaves; }

}  // namespace regraft::tf
