#include "tree.h"

#include "regraft/message.h"

namespace regraft::python {

Tree::Kind Tree::kind_of(nb::handle source) {
  if (!is_collection(source)) return Kind::leaf;
  if (is_mapping(source)) return Kind::dict;
  return nb::isinstance<nb::tuple>(source) ? Kind::tuple : Kind::list;
}

Tree::Tree(nb::handle source, int depth) : kind_(kind_of(source)) {
  constexpr int kDeepest = 64;
  if (kind_ == Kind::leaf) return;
  if (depth == kDeepest) fail("lists and dicts are nested more than {} deep; does one contain itself?", kDeepest);
  // It is read twice, for its nesting and for its leaves.
  if (PyIter_Check(source.ptr())) reject(source, "a list, a tuple or a dict");
  for (const nb::object& child : one_or_many(source)) children_.push_back(Tree(child, depth + 1));
  if (kind_ == Kind::dict) {
    for (const nb::handle key : source) keys_.push_back(nb::borrow(key));
  } else if (kind_ == Kind::tuple && nb::hasattr(source, "_fields")) {
    named_ = nb::borrow(source.type());
  }
}

bool Tree::collect(nb::handle source, std::vector<nb::object>& leaves) const {
  const Kind kind = kind_of(source);
  if ((kind == Kind::leaf) != (kind_ == Kind::leaf) || (kind == Kind::dict) != (kind_ == Kind::dict)) return false;
  if (kind == Kind::leaf) {
    leaves.push_back(nb::borrow(source));
    return true;
  }
  std::vector<nb::object> members = one_or_many(source);
  if (members.size() != children_.size()) return false;
  for (size_t i = 0; i < members.size(); ++i) {
    if (kind == Kind::dict) {
      if (PySequence_Contains(source.ptr(), keys_[i].ptr()) != 1) return false;
      members[i] = source[keys_[i]];
    }
    if (!children_[i].collect(members[i], leaves)) return false;
  }
  return true;
}

std::vector<nb::object> Tree::flatten(nb::handle source, const char* mismatch) const {
  std::vector<nb::object> leaves;
  if (!collect(source, leaves)) fail("{}", mismatch);
  return leaves;
}

nb::object Tree::build(const std::vector<nb::object>& leaves, size_t& next) const {
  if (kind_ == Kind::leaf) return leaves.at(next++);
  if (kind_ == Kind::dict) {
    nb::dict dict;
    for (size_t i = 0; i < keys_.size(); ++i) dict[keys_[i]] = children_[i].build(leaves, next);
    return dict;
  }
  nb::list list;
  for (const Tree& child : children_) list.append(child.build(leaves, next));
  if (kind_ == Kind::list) return list;
  return named_.is_valid() ? named_(*list) : nb::tuple(list);
}

nb::object Tree::rebuild(const std::vector<nb::object>& leaves) const {
  size_t next = 0;
  return build(leaves, next);
}

}  // namespace regraft::python
