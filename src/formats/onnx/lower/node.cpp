#include "formats/onnx/lower/node.h"

#include <algorithm>

#include "formats/onnx/dtypes.h"
#include "ir/emit.h"

namespace regraft::onnx {

Tensor OnnxNode::input(size_t position) const {
  const Tensor tensor = optional_input(position);
  if (!tensor) fail("input {} is missing", position);
  return tensor;
}

Tensor OnnxNode::optional_input(size_t position) const {
  if (position >= inputs_read_.size()) return {};
  inputs_read_[position] = true;
  return inputs_[position];
}

Tensors OnnxNode::inputs_from(size_t first, size_t at_least) const {
  Tensors tensors;
  for (size_t i = first; i < std::max(inputs_read_.size(), at_least > 0 ? first + at_least : 0); ++i) {
    tensors.push_back(input(i));
  }
  return tensors;
}

bool OnnxNode::flag(std::string_view name, bool fallback) const {
  const int64_t value = attr(name, static_cast<int>(fallback));
  if (value != 0 && value != 1) fail("the attribute {} must be 0 or 1, but is {}", quote(name), value);
  return value == 1;
}

std::optional<int64_t> OnnxNode::optional_integer(std::string_view name) const {
  return has(name) ? std::optional(attr<int64_t>(name)) : std::nullopt;
}

DType OnnxNode::dtype(std::string_view name, DType fallback) const {
  // The first Cast spells the type out.
  const bool is_spelt = has(name) && std::holds_alternative<std::string>(find(name));
  const int64_t code = is_spelt ? code_named(attr<std::string>(name)) : attr(name, 0);
  if (code == 0 && fallback != DType::unknown) return fallback;
  if (code == 0) fail("the attribute {} must name a type", quote(name));
  const DType dtype = dtype_of_code(code);
  if (size_of(dtype) == 0)
    unsupported("the type {} in the attribute {} is not supported", name_of_code(code), quote(name));
  return dtype;
}

void OnnxNode::expect_default(std::string_view name, int fallback) const {
  const int64_t value = attr(name, fallback);
  if (value != fallback) unsupported("the value {} of the attribute {} is not supported", value, quote(name));
}

void OnnxNode::check_all_was_read() const {
  for (size_t i = 0; i < inputs_read_.size(); ++i) {
    if (inputs_[i] && !inputs_read_[i]) unsupported("input {} is not supported", i);
  }
  for (const auto& [name, value] : source_.attrs) {
    // The first was a hint for allocators before opset 6, and the standard leaves the others to tools.
    if (name == "consumed_inputs" || name.starts_with("__")) continue;
    if (std::ranges::find(attributes_read_, name) == attributes_read_.end())
      unsupported("the attribute {} is not supported", quote(name));
  }
}

Tensor OnnxNode::attr_or_input(std::string_view name, size_t position) const {
  return has(name) ? constant(graph(), Array(attr<Shape>(name))) : optional_input(position);
}

Tensors OnnxNode::call(std::string_view name, Tensors arguments) const {
  const ir::Graph& body = subgraph(name);
  if (const size_t expected = body.parameters().size() - source_.captures; arguments.size() != expected) {
    fail("the subgraph {} has {} inputs, but is given {}", quote(name), expected, arguments.size());
  }
  arguments.insert(arguments.end(), inputs_.end() - source_.captures, inputs_.end());
  Tensors results = lowerer_.inline_region(body, arguments);
  if (std::ranges::count(results, Tensor()) > 0) fail("the subgraph {} returns an omitted value", quote(name));
  return results;
}

Dims elements_of(Tensor vector) {
  const Facts* facts[] = {&vector->facts()};
  return InferArgs(facts, {}).sizes(0);
}

}  // namespace regraft::onnx
