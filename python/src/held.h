#pragma once

#include <memory_resource>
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

  static nb::object object_for(const Handle& handle, const Graph& owner) {
    const auto entry = objects().find(handle.operator->());
    // A weak reference's callback may ask for an object that is already being destroyed.
    if (entry != objects().end() && Py_REFCNT(entry->second.ptr()) > 0) return nb::borrow(entry->second);
    static const nb::handle type = nb::type<Held>();
    nb::object self = nb::inst_alloc(type);
    new (nb::inst_ptr<Held>(self)) Held(handle, owner, self);
    nb::inst_mark_ready(self);
    return self;
  }

  /// For many handles of one graph.
  static nb::object list_for(const std::vector<Handle>& handles, const Graph& owner) {
    if (objects().bucket_count() < handles.size()) objects().reserve(handles.size());
    nb::list list;
    for (const Handle& handle : handles) list.append(object_for(handle, owner));
    return list;
  }

 private:
  using Table = std::pmr::unordered_map<const void*, nb::handle>;

  /// Guarded by the GIL, and never destroyed, since Python objects can outlive C++ statics. A pool keeps the entries
  /// together, where the heap would scatter them among the nodes.
  static Table& objects() {
    static auto* const table = new Table(new std::pmr::unsynchronized_pool_resource);
    return *table;
  }

  Graph owner_;
  nb::handle self_;
};

}  // namespace regraft::python
