#pragma once

#include "ir/graph.h"

// Joins elementwise ops of one shape, and sums and maxima of floats along its last axis, into single nodes, which a
// back end evaluates without leaving the cache. A softmax or a layer norm becomes one node, however the file spelt it.
namespace regraft {

extern const OpDef fused_op;

/// The sums of each `kChunkOfRow` elements of longer rows, which then need not fit the cache. It is only ever an
/// instruction.
extern const OpDef sum_chunks_op;
inline constexpr int64_t kChunkOfRow = 1024;

/// Shares all rows among as many bands as its result has rows, and adds up those of each. It too is only an
/// instruction.
extern const OpDef sum_bands_op;

/// The most instructions in one node. Beyond it, their intermediate blocks no longer fit the first-level cache.
inline constexpr size_t kLargestFusion = 48;

/// Values are numbered: first the inputs, then the result of each instruction.
struct Fused {
  struct Instruction {
    const OpDef* op;
    DType dtype;
    std::vector<int> operands;
    /// Whether it gives one element for each row, as a reduction does, or is one of the partial sums.
    bool is_per_row = false;
    bool operator==(const Instruction&) const = default;
  };

  /// The block of an input that is read, so that a slice needs no copy.
  struct Window {
    Shape shape;
    /// In elements.
    int64_t offset = 0;
    bool operator==(const Window&) const = default;
  };

  /// What all windows broadcast to.
  Shape shape;
  std::vector<Window> windows;
  std::vector<Instruction> instructions;
  std::vector<int> outputs;

  bool operator==(const Fused&) const = default;
  Attributes describe() const;
};

/// Whether an elementwise op costs less per element than a trip to memory.
using IsCheap = bool (*)(const OpDef&);

/// The last pass: it rematerialises cheap values where that saves keeping them, so no CSE may follow it.
void fuse_elementwise(ir::Graph& graph, IsCheap is_cheap);

}  // namespace regraft
