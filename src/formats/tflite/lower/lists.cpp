// TensorFlow's converter makes a tensor of a list, and sets an item by joining `list[:i]`, the item and `list[i + 1:]`.
// Read as it stands, a loop would copy the whole list in each step, and be compiled anew for each pair of sizes.
#include <algorithm>

#include "formats/tflite/lower/table.h"
#include "nn/all.h"

namespace regraft::tflite {
namespace {

/// The node that gives `x`, if it is a plain `op` on so many inputs.
const ir::Node* made_by(Tensor x, std::string_view op, size_t inputs) {
  const ir::Node& node = x->producer();
  const auto activation = node.attrs.find("fused_activation_function");
  const auto* name = activation == node.attrs.end() ? nullptr : std::get_if<std::string>(&activation->second);
  const bool is_plain = node.dialect && node.op == op && (!name || *name == "NONE");
  const bool is_whole = node.inputs().size() == inputs && std::ranges::count(node.inputs(), Tensor()) == 0;
  return is_plain && is_whole ? &node : nullptr;
}

/// Whether a tensor of the file is known to be `count` times this integer.
bool repeats(const TfliteNode& n, Tensor x, int64_t count, int64_t number) {
  const Tensor value = n.lowerer().lowered(x);
  const Array known = value ? value->known() : Array();
  return known && is_integer(known.dtype()) && known.size() == count && known.to_integers() == Shape(count, number);
}

/// For the vector `[index, rest, rest, ...]` of `rank` numbers, the scalar `index`. Else null.
Tensor leading_index(const TfliteNode& n, Tensor vector, int rank, int64_t rest) {
  const ir::Node* join = made_by(vector, "CONCATENATION", 2);
  const ir::Node* first = join ? made_by(join->input(0), "RESHAPE", 2) : nullptr;
  if (!first || !repeats(n, join->input(1), rank - 1, rest)) return {};
  const Tensor index = n.lowerer().lowered(first->input(0));
  return index && index.has_rank() && index.rank() == 0 && is_integer(index.dtype()) ? first->input(0) : Tensor();
}

}  // namespace

Tensor set_list_item(const TfliteNode& n) {
  if (n.inputs().size() != 3 || n.integer("axis") != 0) return {};
  const ir::Node* before = made_by(n.source().input(0), "SLICE", 3);
  const ir::Node* after = made_by(n.source().input(2), "SLICE", 3);
  // Another reader may be a gradient against the slice, which must then stay on the path.
  if (!before || !after || before->input(0) != after->input(0) || before->output()->users().size() > 1 ||
      after->output()->users().size() > 1) {
    return {};
  }
  const Tensor list = n.lowerer().lowered(before->input(0));
  const Tensor item = n.input(1);
  if (!list || !list.has_rank() || !item.has_rank() || list.rank() == 0 || item.rank() != list.rank() ||
      item.dtype() != list.dtype() || item->type().dim(0) != 1) {
    return {};
  }
  const int rank = list.rank();
  if (!repeats(n, before->input(1), rank, 0) || !repeats(n, after->input(2), rank, -1)) return {};
  const Tensor index = leading_index(n, before->input(2), rank, -1);
  const Tensor next = leading_index(n, after->input(1), rank, 0);
  const ir::Node* sum = index && next ? made_by(next, "ADD", 2) : nullptr;
  if (!sum || sum->input(0) != index || !repeats(n, sum->input(1), 1, 1)) return {};

  const Tensor place = n.lowerer().lowered(index);
  ops::require(list, (place >= 0) & (place < ops::dim_of(list, 0)), "the index lies outside the list");
  return ops::put(list, place, ops::squeeze(item, {0}), 0, ops::Combine::replace);
}

}  // namespace regraft::tflite
