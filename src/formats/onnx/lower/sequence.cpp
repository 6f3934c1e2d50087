// Sequences are lists, and so are optionals: one that is empty has no elements, and one that holds a sequence has a
// hole in front of its elements.
#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor empty_list(const OnnxNode& n, DType dtype) { return list_new(to_indices(n.graph(), 0), dtype); }

Tensor list_of(const Tensors& elements) {
  Tensor list = list_new(to_indices(graph_of(elements[0]), elements.size()), elements[0].dtype());
  for (size_t i = 0; i < elements.size(); ++i) list = list_set(list, i, elements[i]);
  return list;
}

/// Counts a position from the front, and checks that it is below the list's size plus `slack`.
Tensor position_in(Tensor list, Tensor given, int slack) {
  const Tensor size = list_size(list);
  const Tensor index = as(to_scalar(given), DType::int64);
  return require(where(index < 0, index + size, index), (index >= -size) & (index < size + slack),
                 "the position is out of range for the sequence");
}

/// Exporters cut a tensor into a sequence only to read each part back. Going straight to the part keeps its shape.
Tensor sequence_at(const OnnxNode& n) {
  const Tensor position = position_in(n.input(0), n.input(1), 0);
  for (const ir::Node* write = n.input(0)->produced_by(list_set_op); write && position->known();
       write = write->input(0)->produced_by(list_set_op)) {
    const Array& place = write->input(1)->known();
    if (!place || place.to_integers()[0] < 0 || write->params.as<ListWrite>().accumulate) break;
    if (place == position->known()) return write->input(2);
  }
  return list_get(n.input(0), position);
}

Tensor sequence_insert(const OnnxNode& n) {
  const Tensor list = n.input(0);
  if (!n.optional_input(2)) return list_push(list, n.input(1));
  const Tensor at = position_in(list, n.input(2), 1);
  return list_set(list_splice(list_grow(list, 1), at + 1, list, at, list_size(list) - at), at, n.input(1));
}

Tensor sequence_erase(const OnnxNode& n) {
  const Tensor list = n.input(0);
  if (!n.optional_input(1)) return list_grow(list, -1);
  const Tensor at = position_in(list, n.input(1), 0);
  return list_grow(list_splice(list, at, list, at + 1, list_size(list) - at - 1), -1);
}

Tensor split_to_sequence(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const int axis = wrap_axis(n.attr("axis", 0), x.rank());
  const bool keep = n.flag("keepdims", true);
  if (!n.optional_input(1))
    return list_unstack(keep ? expand_dims(moveaxis(x, axis, 0), {axis + 1}) : moveaxis(x, axis, 0));

  Tensor lengths = as(n.input(1), DType::int64);
  if (lengths.rank() == 0) {
    const Tensor each = require(lengths, lengths > 0, "the length of the parts must be positive");
    lengths = minimum(each, dim_of(x, axis) - arange(0, dim_of(x, axis), each));
  }
  const std::optional<Dims> few = lengths->facts().symbolic_elements();
  return few && !few->empty() ? list_of(split_sizes(x, lengths, axis)) : list_split(x, lengths, axis);
}

Tensor concat_from_sequence(const OnnxNode& n) {
  const auto axis = n.attr<int64_t>("axis");
  return n.flag("new_axis") ? moveaxis(list_stack(n.input(0)), 0, axis) : list_concatenate(n.input(0), axis);
}

Tensor optional(const OnnxNode& n) {
  const Tensor x = n.optional_input(0);
  if (!x) return empty_list(n, n.attr<DType>("type"));
  n.ignore("type");
  if (!x->type().is_list()) return list_of({x});
  return list_splice(list_new(list_size(x) + 1, x.dtype()), 1, x, 0, list_size(x));
}

// Since opset 18 these two also take what is not optional.

Tensor optional_has_element(const OnnxNode& n) {
  const Tensor x = n.optional_input(0);
  return x && is_optional(n.record().operand) ? list_size(x) > 0
                                              : to_tensor(n.graph(), static_cast<bool>(x), DType::boolean);
}

Tensor optional_get_element(const OnnxNode& n) {
  if (!is_optional(n.record().operand)) return n.input(0);
  const Tensor x = require(n.input(0), optional_has_element(n), "the optional is empty");
  if (n.record().operand == Container::optional_tensor) return list_get(x, 0);
  const Tensor size = list_size(x) - 1;
  return list_splice(list_new(size, x.dtype()), 0, x, 1, size);
}

constexpr Lowering kSequences[] = {
    {"SequenceEmpty", 11, [](const OnnxNode& n) { return empty_list(n, n.dtype("dtype", DType::float32)); }},
    {"SequenceConstruct", 11, [](const OnnxNode& n) { return list_of(n.inputs_from(0)); }},
    {"SequenceLength", 11, [](const OnnxNode& n) { return list_size(n.input(0)); }, kNoInputs},
    {"SequenceAt", 11, sequence_at, {0}},
    {"SequenceInsert", 11, sequence_insert, {0, 1}},
    {"SequenceErase", 11, sequence_erase, {0}},
    {"SplitToSequence", 11, split_to_sequence, {0}},
    {"ConcatFromSequence", 11, concat_from_sequence},
    {"Optional", 15, optional},
    {"OptionalHasElement", 15, optional_has_element, kNoInputs},
    {"OptionalGetElement", 15, optional_get_element},
};

}  // namespace

Lowerings sequence_lowerings() { return kSequences; }

}  // namespace regraft::onnx
