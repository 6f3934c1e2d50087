#pragma once

#include <span>

#include "ir/emit.h"
#include "passes/layout.h"
#include "runtime/backend.h"

// The tables of CPU kernels, one for each family, and the rewrites that tune them. backend.cpp joins them.
namespace regraft::cpu {

struct KernelEntry {
  const OpDef* op;
  Kernel (*make)(const KernelRequest&);
  /// Whether it never computes on its floats, and so takes 16-bit ones. Other kernels get those as float32.
  bool only_moves = false;
  /// Whether output 0 may be given the memory of operand 0.
  bool in_place = false;
};

using KernelTable = std::span<const KernelEntry>;

KernelTable movement_kernels();
KernelTable indexing_kernels();
KernelTable tree_kernels();
KernelTable reduction_kernels();
KernelTable cumulative_kernels();
KernelTable matmul_kernels();
KernelTable convolution_kernels();
KernelTable pooling_kernels();
KernelTable resampling_kernels();
KernelTable attention_kernels();
KernelTable cross_entropy_kernels();
KernelTable complex_kernels();
KernelTable user_kernels();

/// For any elementwise op, and for `fused_op`.
Kernel make_elementwise(const KernelRequest& request);
/// One op for the float32 activation or requantisation that the node ends, or null.
Tensor fuse_formula(const ir::Node& node);
/// The Rewrite that moves a comparison into the `where` that reads it.
Tensors fuse_comparison(const ir::Node& node);

/// A convolution in the layouts of its ConvolutionProblem, on packed weights.
extern const OpDef tuned_conv_op;
/// The LayoutRule that turns float32 convolutions of static shapes into tuned ones.
bool place_convolution(const ir::Node& node, Layouts& layouts);
/// The Rewrite that moves an op into the epilogue of the tuned convolution before it.
Tensors fuse_epilogue(const ir::Node& node);

/// The Rewrite that gives a float32 matmul what is added to it as its starting value, and an activation as its
/// epilogue. Inside a region it packs the right operand in a node of its own, which can then leave the loop.
Tensors tune_matmul(const ir::Node& node);
/// 0 unless the node is a matmul.
double matmul_flops(const ir::Node& node);
/// 0 unless the node is an attention or its gradient.
double attention_flops(const ir::Node& node);

/// Adds one of the back end's own ops. They have no type rule, and give a static shape in their first operand's dtype.
inline Tensor emit_static(const OpDef& op, const Params& params, const Tensors& inputs, const Shape& shape) {
  const Type type = Type::of(inputs[0].dtype(), shape);
  return emit_typed(graph_of(inputs[0]), {.def = &op, .params = params}, inputs, {{type}}).output();
}

}  // namespace regraft::cpu
