#pragma once

#include <functional>
#include <memory>

#include "ir/graph.h"
#include "passes/simplify.h"
#include "regraft/graph.h"

// The part of saving that all formats share.
namespace regraft {

struct ExportTarget {
  /// Whether a node from a file can be written as it is. It is not asked about inputs, weights and constants.
  std::function<bool(const ir::Node&)> keeps;
  /// Replaces a node that is there only for its derivative, if the format can hold that. The weights of a file that
  /// loses one are marked, so that training can say so.
  Rewrite keep_derivative = {};
  /// Rewrites the lowered part, which has been simplified, into the ops and layouts that the format can raise.
  std::function<void(ir::Graph& lowered)> optimize;
  /// Has the last word on the lowered part, once its constants are folded and its weights rearranged.
  std::function<void(ir::Graph& lowered)> raise = {};
  /// Whether the format has no inputs of unknown rank. `keeps` is then also asked about those that have none.
  bool needs_ranks = false;
  /// Whether the format can branch on ranks and axes that only a run knows; see ops/cases.h. An input whose rank the
  /// model leaves open is then no error.
  bool has_cases = false;
  /// Whether the format computes on complex numbers. If not, they are written as pairs; see complex_pairs.h.
  bool has_complex = true;
  /// Whether other programs write checkpoints of the saved model. Those lose the note of an arrangement, so only its
  /// shape can keep a rearranged weight from loading into the original.
  bool has_checkpoints = false;
  /// Whether nodes that no output needs stay even if the options choose the interface.
  bool keeps_unneeded = false;
  /// Whether a node assigns to a variable. Needed only if nodes of its kind may be kept.
  std::function<bool(const ir::Node&)> assigns = [](const ir::Node&) { return false; };
};

/// A private graph with all that a file is to hold, for a writer to walk in the order of `ir::ancestors(nodes())`.
///
/// Its nodes are those that the target keeps, core nodes lowered from all others with symbolic sizes, and leaves.
/// A leaf may be of any dialect, so write it by its role unless it is your own. Every node and tensor outside regions
/// has facts and a unique name, the user's wherever the value survived. `inputs` and `outputs` are the file's
/// interface: giving their keys to the tensors, and renaming what clashes with them, is left to the writer. A variable
/// that the lowered nodes change is an input, and its new value an output; see carried_state.h. An output that has no
/// rank only because of coincidences is `declared` with the type that it otherwise has.
///
/// Nodes that no output needs, such as a saver, stay if they can be kept, unless the options choose the interface.
std::shared_ptr<ir::Graph> prepare_export(ir::Graph& graph, const SaveOptions& options, const ExportTarget& target);

}  // namespace regraft
