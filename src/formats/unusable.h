#pragma once

#include "ops/control_flow.h"

namespace regraft {

/// A value of a kind that regraft lacks. It may be passed around, and fails the run only if that needs it.
inline Tensor unusable(ir::Graph& graph, const Type& type, const std::string& reason) {
  const std::string context = graph.cursor.origin ? *graph.cursor.origin + ": " : "";
  const ops::Failure failure{Error::Kind::unsupported, context + reason};
  return emit_typed(graph, {.def = &ops::fail_op, .params = failure}, {}, {facts_for(type)}).output();
}

}  // namespace regraft
