#pragma once

#include <optional>

#include "ir/node.h"

namespace regraft {

/// What folding and simplifying must know of a format. A dialect may implement this too.
class EditRules {
 public:
  static const EditRules* of(const ir::Node& node) { return dynamic_cast<const EditRules*>(node.dialect.get()); }

  virtual ~EditRules() = default;

  /// Whether the node's value is only a default, for runs that do not feed it.
  virtual bool is_default(const ir::Node& /*node*/) const { return false; }
  /// Whether a stored tensor takes a node of the file, which it need not.
  virtual bool is_needless_node(const ir::Node& /*leaf*/) const { return false; }
  /// Whether a file gives the node's result in another form than a run here does, as a map for a matrix.
  virtual bool has_own_form(const ir::Node& /*node*/) const { return false; }
  /// Whether the node only moves the pixels of its first input, whose channels come last.
  virtual bool moves_pixels(const ir::Node& /*node*/) const { return false; }
  /// The axis along which the node joins those of its inputs that are floats, if that is what it does.
  virtual std::optional<int64_t> concatenation_axis(const ir::Node& /*node*/) const { return {}; }
  /// For a product of two matrices, an op that also adds a third input to each row.
  virtual std::optional<ir::Operation> with_bias(const ir::Node& /*product*/) const { return {}; }
};

}  // namespace regraft
