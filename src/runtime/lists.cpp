
#include <algorithm>
#include <cstring>
#include <utility>

#include "array/memory_quota.h"
#include "ops/elementwise.h"
#include "ops/list.h"
#include "runtime/frame.h"

namespace regraft {
namespace {

/// Far above real use, and refused before the memory is touched.
constexpr int64_t kLongestList = int64_t{1} << 28;

int64_t integer(const Datum& datum) { return datum.array.values<int64_t>()[0]; }

size_t checked_length(int64_t length) {
  if (length < 0 || length > kLongestList) fail("a list cannot have {} elements", length);
  return length;
}

/// The start of `count` elements, of which the first may be counted from the end.
size_t checked_range(const List& list, int64_t position, int64_t count = 1) {
  const int64_t start = position < 0 ? position + std::ssize(list) : position;
  if (start < 0 || count < 0 || count > std::ssize(list) - start) {
    fail("position {} is out of range for a list of {} elements", position, list.size());
  }
  return start;
}

List& writable(Datum& datum) {
  if (datum.list.use_count() > 1) datum.list = std::make_shared<List>(*datum.list);
  return *datum.list;
}

class ListOp {
 public:
  ListOp(const ir::Node& node, std::vector<Datum>& inputs, const Backend& backend, DynamicCall& adder)
      : node_(node), inputs_(inputs), backend_(backend), adder_(adder) {}

  Datum run() {
    if (node_.is(ops::list_get_op)) return {checked(get())};
    if (node_.is(ops::list_size_op)) return {Array::scalar<int64_t>(std::ssize(list()))};
    if (node_.is(ops::list_new_op)) return {.list = std::make_shared<List>(checked_length(integer(inputs_[0])))};
    if (node_.is(ops::list_stack_op)) return {checked(stack())};
    if (node_.is(ops::list_unstack_op)) return {.list = unstack(inputs_[0].array)};

    List& target = writable(inputs_[0]);
    if (node_.is(ops::list_set_op)) {
      write(target[checked_range(target, integer(inputs_[1]))], std::move(inputs_[2]).owned().array);
    } else if (node_.is(ops::list_grow_op)) {
      target.resize(checked_length(std::ssize(target) + std::min(integer(inputs_[1]), kLongestList + 1)));
    } else if (node_.is(ops::list_splice_op)) {
      const List& source = *inputs_[2].list;
      const int64_t count = integer(inputs_[4]);
      const size_t at = checked_range(target, integer(inputs_[1]), count);
      const size_t from = checked_range(source, integer(inputs_[3]), count);
      for (int64_t i = 0; i < count; ++i) write(target[at + i], source[from + i]);
    } else {
      unsupported("the op {} cannot be run", node_.op);
    }
    return std::move(inputs_[0]);
  }

 private:
  const List& list() const { return *inputs_[0].list; }
  const Type& result_type() const { return node_.output()->type(); }

  /// Kernels downstream trust the static sizes, and a shape operand is only a claim.
  Array checked(Array result) const {
    const auto fits = [](const Dim& expected, int64_t size) { return compatible(expected, size); };
    if (!std::ranges::equal(result_type().dims(), result.shape(), fits))
      fail("a list gives {}, not the expected {}", result, result_type());
    return result;
  }

  /// What a hole reads as: the shape operand, or the static shape, or that of the other elements.
  std::optional<Shape> element_shape(size_t shape_input) const {
    if (inputs_.size() > shape_input) return inputs_[shape_input].array.to_integers();
    const Type element{result_type().dtype, node_.input(0).shape()};
    if (element.is_static()) return element.static_shape();
    const auto written = std::ranges::find_if(list(), [](const Array& array) { return static_cast<bool>(array); });
    return written == list().end() ? std::nullopt : std::optional(written->shape());
  }

  Array get() const {
    const size_t position = checked_range(list(), integer(inputs_[1]));
    if (list()[position]) return list()[position];
    if (list().rematerialize) return list().rematerialize(static_cast<int64_t>(position));
    const std::optional<Shape> shape = element_shape(2);
    if (!shape) fail("element {} of a list is read before it is written, and its shape is unknown", position);
    return (MemoryQuota::DryRun::applies() ? Array::empty : Array::zeros)(result_type().dtype, *shape);
  }

  Array stack() const {
    std::optional<Shape> element = element_shape(1);
    if (!element) {
      if (!list().empty())
        fail("a list is stacked before anything is written to it, and the shape of its elements is unknown");
      element.emplace();
      for (const Dim& size : node_.input(0)->type().dims()) element->push_back(size.is_static() ? size.size() : 0);
    }
    Shape shape = *element;
    shape.insert(shape.begin(), std::ssize(list()));
    Array result = Array::empty(result_type().dtype, shape);
    if (MemoryQuota::DryRun::applies()) return result;
    const size_t bytes = element_count(*element) * size_of(result.dtype());
    auto* row = static_cast<std::byte*>(result.mutable_data());
    for (const Array& array : list()) {
      if (!array) {
        std::memset(row, 0, bytes);
      } else if (array.shape() == *element) {
        std::memcpy(row, array.data(), bytes);
      } else {
        fail("cannot stack a list with elements of the shapes {} and {}", *element, array.shape());
      }
      row += bytes;
    }
    return result;
  }

  static std::shared_ptr<List> unstack(const Array& x) {
    const Shape shape(x.shape().begin() + 1, x.shape().end());
    const size_t bytes = element_count(shape) * size_of(x.dtype());
    auto rows = std::make_shared<List>(checked_length(x.shape()[0]));
    for (size_t i = 0; i < rows->size(); ++i) {
      Array& row = (*rows)[i] = Array::empty(x.dtype(), shape);
      if (!MemoryQuota::DryRun::applies())
        std::memcpy(row.mutable_data(), static_cast<const std::byte*>(x.data()) + i * bytes, bytes);
    }
    return rows;
  }

  void write(Array& element, Array value) const {
    if (!node_.params.as<ops::ListWrite>().accumulate || !element) {
      element = std::move(value);
    } else if (value) {
      std::vector<Array> terms(2);
      terms[0] = std::exchange(element, {}).view_as_real();
      terms[1] = value.view_as_real();
      element = std::move(adder_(backend_, ops::add_op, {}, terms, 0)[0]);
      if (is_complex(value.dtype())) element = element.view_as_complex();
    }
  }

  const ir::Node& node_;
  std::vector<Datum>& inputs_;
  const Backend& backend_;
  DynamicCall& adder_;
};

}  // namespace

Datum run_list_op(const ir::Node& node, std::vector<Datum>& inputs, const Backend& backend, DynamicCall& adder) {
  return ListOp(node, inputs, backend, adder).run();
}

}  // namespace regraft
