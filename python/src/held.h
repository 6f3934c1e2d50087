#pragma once

#include <unordered_map>

#include "convert.h"

namespace regraft::python {

/// The contents of a Python Tensor, Node or Graph: a handle, and the graph that keeps it valid.
/// A handle has at most one Python object at a time, so `is`, `==` and `hash` agree.
template <class Handle>
class Held : public Handle {
 public:
  Held(const Handle& handle, Graph owner, nb::handle self) : Handle(handle), owner_(std::move(owner)), self_(self) {
    objects()[handle.operator->()] = self;
  }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  ~Held() {
    const auto entry = objects().find(this->operator->());
    if (entry != objects().end() && entry->second.is(self_)) objects().erase(entry);
  }

  static nb::object object_for(const Handle& handle, Graph owner) {
    const auto entry = objects().find(handle.operator->());
    // A weak reference's callback may ask for an object that is already being destroyed.
    if (entry != objects().end() && Py_REFCNT(entry->second.ptr()) > 0) return nb::borrow(entry->second);
    nb::object self = nb::inst_alloc(nb::type<Held>());
    new (nb::inst_ptr<Held>(self)) Held(handle, std::move(owner), self);
    nb::inst_mark_ready(self);
    return self;
  }

 private:
  /// Guarded by the GIL, and never destroyed, since Python objects can outlive C++ statics.
  static std::unordered_map<const void*, nb::handle>& objects() {
    static auto* const table = new std::unordered_map<const void*, nb::handle>;
    return *table;
  }

  Graph owner_;
  nb::handle self_;
};

}  // namespace regraft::python
