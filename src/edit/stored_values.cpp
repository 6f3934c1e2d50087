#include "edit/stored_values.h"

#include <algorithm>

#include "array/packed_integers.h"
#include "edit/core_view.h"
#include "ops/elementwise.h"
#include "ops/state.h"
#include "ops/surrogate.h"

namespace regraft {
namespace {

/// A constant may be this much larger than what it is computed from.
constexpr size_t kMostAddedBytes = size_t{1} << 20U;
/// Larger integer tensors are not sizes.
constexpr int64_t kMostSizes = 8;

size_t bytes_of(const Type& type) {
  return type.is_static() ? element_count(type.static_shape()) * size_of(type.dtype) : 0;
}

/// Runtimes find a quantised layer by the nodes that turn its integers into floats.
bool dequantizes(Tensor tensor) {
  const Tensors& inputs = tensor->producer().inputs();
  const auto holds_levels = [&](Tensor input) {
    return input && input->producer().cell && is_integer(input.dtype()) && input.shape() == tensor.shape() &&
           (size_of(input.dtype()) == 1 || bytes_of(input->type()) > kMostSizes * size_of(input.dtype()) ||
            inputs.size() > 1);
  };
  return is_float(tensor.dtype()) && !inputs.empty() && holds_levels(inputs[0]);
}

}  // namespace

StoredValues::StoredValues(const ir::Nodes& nodes, const ir::TensorMap& values,
                           const std::function<bool(Tensor)>& is_wanted)
    : values_(values) {
  for (const ir::Node* node : nodes) {
    const auto is_stored = [&](Tensor input) { return !input || roles_.contains(input); };
    const bool reads_stored = std::ranges::all_of(node->inputs(), is_stored);
    for (const Tensor output : node->outputs()) {
      const auto value = values.find(output);
      if (value == values.end()) continue;
      const ir::Role role = classify(value->second);
      // Sizes are known whatever they are read from.
      const bool is_known = value->second->known() && (!is_float(output.dtype()) || value->second->known().size() == 1);
      if (role != ir::Role::computed && (reads_stored || is_known) && (node->cell || is_worth_storing(output)))
        roles_[output] = role;
    }
  }
  keep_shared_weights(nodes, is_wanted);
}

/// The operands of a node of the graph have been classified before it, so this goes no deeper than one node's parts.
ir::Role StoredValues::classify(Tensor value) {
  if (const auto found = core_roles_.find(value); found != core_roles_.end()) return found->second;
  const ir::Node& part = value->producer();
  if (value->known()) return core_roles_[value] = ir::Role::constant;
  if (part.cell) return core_roles_[value] = packed_bytes_of(part.cell->read()) ? ir::Role::computed : part.role;
  if (part.def->kind == OpKind::structural || part.def->decompose || !value->type().is_static())
    return ir::Role::computed;
  ir::Role role = ir::Role::constant;
  for (const Tensor operand : part.inputs()) {
    const ir::Role own = classify(operand);
    if (own == ir::Role::computed) return core_roles_[value] = own;
    role = std::max(role, own);
  }
  const bool stays_a_weight = is_float(value.dtype()) && (only_moves(part) || part.def->kind == OpKind::elementwise);
  return core_roles_[value] = role == ir::Role::constant || stays_a_weight ? role : ir::Role::computed;
}

bool StoredValues::is_worth_storing(Tensor tensor) const {
  const Tensor value = values_.at(tensor);
  size_t bytes = core_roles_.at(value) == ir::Role::constant ? kMostAddedBytes : 0;
  for (const Tensor input : tensor->producer().inputs()) bytes += input ? bytes_of(input->type()) : 0;
  return bytes_of(value->type()) <= bytes && size_of(value.dtype()) > 0 && !dequantizes(tensor);
}

void StoredValues::keep_shared_weights(const ir::Nodes& nodes, const std::function<bool(Tensor)>& is_wanted) {
  const auto is_folded = [&](const ir::Node* node) {
    return node->output_count() > 0 &&
           std::ranges::all_of(node->outputs(), [&](Tensor x) { return roles_.contains(x); });
  };
  const auto holds_weights = [&](Tensor x) { return x && roles_.contains(x) && roles_.at(x) != ir::Role::constant; };
  Tensors kept;
  for (const ir::Node* node : nodes) {
    if (node->cell && (is_wanted(node->output()) || !std::ranges::all_of(node->output()->users(), is_folded)))
      kept.push_back(node->output());
  }
  while (!kept.empty()) {
    const Tensor tensor = kept.back();
    kept.pop_back();
    if (!holds_weights(tensor)) continue;
    roles_.erase(tensor);
    for (const ir::Node* user : tensor->users()) {
      if (std::ranges::none_of(user->outputs(), holds_weights)) continue;
      std::ranges::copy(user->outputs(), std::back_inserter(kept));
      // The other weights that it reads now have a reader that stays.
      std::ranges::copy_if(user->inputs(), std::back_inserter(kept), [](Tensor x) { return x && x->producer().cell; });
    }
  }
}

Array StoredValues::value_of(Tensor tensor) { return roles_.contains(tensor) ? evaluate(values_.at(tensor)) : Array(); }

Array StoredValues::evaluate(Tensor value) {
  const auto is_ready = [&](Tensor x) { return x->known() || x->producer().cell || arrays_.contains(x); };
  const auto array_of = [&](Tensor x) {
    return x->known() ? x->known() : x->producer().cell ? x->producer().cell->read() : arrays_.at(x);
  };
  for (Tensors pending{value}; !is_ready(value);) {
    const ir::Node& part = pending.back()->producer();
    if (const auto open = std::ranges::find_if_not(part.inputs(), is_ready); open != part.inputs().end()) {
      pending.push_back(*open);
      continue;
    }
    pending.pop_back();
    std::vector<Facts> facts;
    std::vector<const Facts*> operands;
    Types types;
    for (const Tensor operand : part.inputs()) facts.push_back(Facts::of(array_of(operand)));
    for (const Facts& each : facts) operands.push_back(&each);
    for (const Tensor output : part.outputs()) types.push_back(output->type());
    const std::vector<Array> results =
        part.def->kind == OpKind::view ? std::vector{facts[0].known.reshaped(types[0].static_shape())}
                                       : part.graph().evaluator()->evaluate(*part.def, part.params, operands, types);
    if (results.empty()) return {};
    for (const Tensor output : part.outputs()) arrays_[output] = results[output->index()];
  }
  return array_of(value);
}

}  // namespace regraft
