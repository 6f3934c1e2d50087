#include "formats/keras/site.h"

#include <algorithm>

#include "formats/keras/dialect.h"

namespace regraft::keras {
namespace {

/// By the policy of the layer that computes the value, since no types have been inferred yet.
DType dtype_if_masked(const Masked& value) {
  if (!value.mask || !value.tensor || !is_keras(value.tensor->producer())) return DType::unknown;
  const Config config = config_of(value.tensor->producer());
  return config.has("dtype") ? dtype_of_policy(config.word("dtype")) : DType::unknown;
}

void take_mask(const Value& value) {
  for (std::vector<std::pair<Value, bool>> pending{{value, true}}; !pending.empty();) {
    const auto [next, is_sure] = pending.back();
    pending.pop_back();
    if (!next || !next->mask || (!is_sure && std::exchange(next->is_for_training, true))) continue;
    if (is_sure) next->mask = {};
    for (const auto& [alias, when] : next->aliases)
      pending.emplace_back(alias.lock(), is_sure && when == MaskFlow::Idle::always);
  }
}

}  // namespace

Site inside(const Site& outer, const std::string& name, Attributes attrs) {
  if (const auto mode = outer.attrs.find("training"); mode != outer.attrs.end()) attrs.insert(*mode);
  return {.name = outer.name.empty() ? name : outer.name + "/" + name,
          .operands = {},
          .attrs = std::move(attrs),
          .trainable = outer.trainable,
          .sequence = outer.sequence,
          .runs_twice = outer.runs_twice};
}

void attach_given_masks(Site& site) {
  std::vector<Site::Operand> given = site.operands;
  std::vector<Site::Operand> kept;
  for (Site::Operand& operand : site.operands) {
    const auto mask = std::ranges::find(given, mask_slot(operand.slot), &Site::Operand::slot);
    if (mask != given.end()) {
      operand.value = std::make_shared<Masked>(Masked{operand.value->tensor, mask->value->tensor, false});
      site.has_given_masks = true;
      given.erase(mask);
    }
    const auto is_for = [&](const Site::Operand& other) { return mask_slot(other.slot) == operand.slot; };
    if (std::ranges::none_of(site.operands, is_for)) kept.push_back(operand);
  }
  site.operands = std::move(kept);
}

Masks masks_at(const Site& site) {
  const auto is_masked = [](const Site::Operand& operand) { return static_cast<bool>(operand.value->mask); };
  return {.any = std::ranges::any_of(site.operands, is_masked),
          .all = std::ranges::all_of(site.operands, is_masked),
          .are_given = site.has_given_masks,
          .tensor_count = site.operands.size(),
          .dtype = site.operands.empty() ? DType::unknown : dtype_if_masked(*site.operands[0].value)};
}

void take_masks(const Site& site, DType dtype) {
  for (const Site::Operand& operand : site.operands) {
    // Of an argument in another dtype, the layer sees only a copy.
    const DType own = dtype_if_masked(*operand.original);
    if (own == dtype || own == DType::unknown) take_mask(operand.original);
  }
}

}  // namespace regraft::keras
