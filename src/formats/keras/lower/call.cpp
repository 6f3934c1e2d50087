#include "formats/keras/lower/call.h"

#include <algorithm>

#include "ops/operands.h"

namespace regraft::keras {

Call Call::part(std::string_view name) const {
  Call inner = *this;
  static_cast<Config&>(inner) = Config::part(name);
  return inner;
}

Call Call::on(Tensor x) const {
  Call other = *this;
  other.x_ = x;
  return other;
}

Tensor Call::x(size_t item) const {
  const Tensors items = xs();
  if (item >= items.size()) fail("expected at least {} inputs, got {}", item + 1, items.size());
  return items[item];
}

Tensors Call::xs() const {
  Tensors items = x_ ? Tensors{x_} : tensors("x");
  if (items.empty()) items = {ops::to_tensor(graph(), array("x"), default_dtype(array("x")))};
  for (Tensor& item : items) {
    if (!item) fail("one of its inputs is None");
    item = to_compute_dtype(item);
  }
  return items;
}

Tensor Call::to_compute_dtype(Tensor x) const {
  if (!is_float(x.dtype()) || signature_->is_function || !has("dtype") || !flag("autocast", true)) return x;
  const DType dtype = dtype_of_policy(word("dtype"));
  return is_float(dtype) ? ops::to_tensor(graph(), x, dtype) : x;
}

Tensors Call::tensors(std::string_view slot) const {
  const std::vector<std::string>& slots = signature_->slots;
  Tensors found;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] == slot) found.push_back((*inputs_)[i]);
  }
  return found;
}

Tensor Call::tensor(std::string_view slot) const {
  const Tensors found = tensors(slot);
  return found.empty() ? Tensor() : found[0];
}

ops::Operand Call::operand(std::string_view name) const {
  const Tensors items = tensors(name);
  if (items.empty()) return array(name);
  if (std::ranges::count(items, Tensor()) > 0) fail("the argument {} holds None", quote(name));
  return items.size() == 1 ? items[0] : ops::stack({items.begin(), items.end()});
}

Tensor Call::mask(size_t item) const {
  const Tensors masks = tensors("mask");
  return item < masks.size() && masks[item] ? ops::to_tensor(graph(), masks[item], DType::boolean) : Tensor();
}

Tensor Call::weight(std::string_view name) const { return to_compute_dtype(adapted(name)); }

Tensor Call::adapted(std::string_view name) const {
  const Tensor found = stored(name);
  if (!found) fail("it has no weight {}", quote(prefix() + std::string(name)));
  const Tensor first = flag("lora_rank") ? stored(factor_name(name, 'a')) : Tensor();
  if (!first) return found;
  return found + ops::as(adapter_scale(*this) * ops::matmul(first, stored(factor_name(name, 'b'))), found.dtype());
}

DType dtype_of_policy(std::string_view policy) {
  if (policy.find("_from_") != std::string_view::npos)
    unsupported("the dtype policy {} is quantised; save the model that it was made from", quote(policy));
  constexpr std::string_view kMixed = "mixed_";
  return policy == "string" ? DType::string
                            : parse_dtype(policy.substr(policy.starts_with(kMixed) ? kMixed.size() : 0));
}

DType default_dtype(const Array& literal) {
  return is_float(literal.dtype()) ? DType::float32 : is_integer(literal.dtype()) ? DType::int32 : literal.dtype();
}

}  // namespace regraft::keras
