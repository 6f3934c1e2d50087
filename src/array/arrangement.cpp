#include "array/arrangement.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "regraft/text.h"

namespace regraft {
namespace {

Shape identity_order(size_t rank) {
  Shape order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Shape permuted(const Shape& items, const Shape& order) {
  Shape result;
  for (const int64_t axis : order) result.push_back(items[axis]);
  return result;
}

/// Takes the numbers before `end` off the text. What is no number becomes negative.
Shape take_numbers(std::string_view& rest, char end) {
  const std::string_view list = rest.substr(0, rest.find(end));
  rest.remove_prefix(std::min(list.size() + 1, rest.size()));
  Shape numbers;
  for (const std::string& item : split_list(list)) numbers.push_back(parse_integer(item).value_or(-1));
  return numbers;
}

std::string with_commas(const Shape& numbers) {
  std::string list;
  for (const int64_t number : numbers) list += text("{}{}", list.empty() ? "" : ",", number);
  return list;
}

}  // namespace

Array transposed(const Array& array, const Shape& order) {
  if (std::ranges::is_sorted(order)) return array;
  const auto width = static_cast<int64_t>(size_of(array.dtype()));
  Shape strides(order.size());
  std::exclusive_scan(array.shape().rbegin(), array.shape().rend(), strides.rbegin(), width, std::multiplies());
  strides = permuted(strides, order);
  Array result = Array::empty(array.dtype(), permuted(array.shape(), order));
  auto* target = static_cast<char*>(result.mutable_data());
  Shape index(order.size());
  for (int64_t i = 0, offset = 0; i < array.size(); ++i) {
    std::memcpy(target + i * width, static_cast<const char*>(array.data()) + offset, width);
    for (size_t axis = order.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < result.shape()[axis]) break;
      offset -= strides[axis] * index[axis];
      index[axis] = 0;
    }
  }
  return result;
}

Arrangement::Arrangement(std::string_view steps) {
  for (std::string_view rest = steps; !rest.empty();) {
    Step step{take_numbers(rest, ':'), take_numbers(rest, ';')};
    if (std::ranges::any_of(step.shape, [](int64_t size) { return size < 0; }) ||
        !std::ranges::is_permutation(step.order, identity_order(step.shape.size())))
      fail(Error::Kind::file, "the arrangement {} of a weight is damaged", quote(steps));
    steps_.push_back(std::move(step));
  }
}

Arrangement Arrangement::of(const Attributes& leaf_attrs) {
  const auto found = leaf_attrs.find(kArrangementAttribute);
  const auto* steps = found == leaf_attrs.end() ? nullptr : std::get_if<std::string>(&found->second);
  return steps ? Arrangement(*steps) : Arrangement();
}

std::string Arrangement::str() const {
  std::string all;
  for (const auto& [shape, order] : steps_)
    all += text("{}{}:{}", all.empty() ? "" : ";", with_commas(shape), with_commas(order));
  return all;
}

void Arrangement::append(const Shape& from, Shape order, const Shape& to) {
  if (order.empty()) order = identity_order(from.size());
  if (!fits(element_count(from))) steps_.clear();
  if (!steps_.empty() && permuted(steps_.back().shape, steps_.back().order) == from) {
    steps_.back().order = permuted(steps_.back().order, order);
  } else if (steps_.empty() || !std::ranges::is_sorted(order)) {
    steps_.push_back({from, order});
  }
  // A conversion back ends where the first one began.
  const auto keeps_order = [](const Step& step) { return std::ranges::is_sorted(step.order); };
  if (steps_[0].shape == to && std::ranges::all_of(steps_, keeps_order)) steps_.clear();
}

Array Arrangement::apply(Array original, const Shape& stored) const {
  if (!fits(original.size())) return original;
  for (const auto& [shape, order] : steps_) original = transposed(original.reshaped(shape), order);
  return original.reshaped(stored);
}

Array Arrangement::undo(Array stored) const {
  if (!fits(stored.size())) return stored;
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    Shape inverse(step->order.size());
    for (int64_t position = 0; const int64_t axis : step->order) inverse[axis] = position++;
    stored = transposed(stored.reshaped(permuted(step->shape, step->order)), inverse);
  }
  return stored;
}

bool Arrangement::fits(int64_t size) const {
  return !steps_.empty() &&
         std::ranges::all_of(steps_, [&](const Step& step) { return element_count(step.shape) == size; });
}

}  // namespace regraft
