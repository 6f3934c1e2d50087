#include "backends/cpu/backend.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cstdlib>
#include <unordered_map>

#include "autodiff/widen.h"
#include "backends/cpu/conv/method.h"
#include "backends/cpu/elementwise/element_loops.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/matmul/tuned.h"
#include "ops/complex.h"
#include "ops/elementwise.h"
#include "passes/convolutions.h"
#include "passes/fuse.h"
#include "passes/logits.h"
#include "passes/loops.h"
#include "passes/precision.h"
#include "passes/prune.h"
#include "passes/recompute.h"
#include "passes/simplify.h"

namespace regraft::cpu {
namespace {

using namespace ops;

/// Null if the op has no kernel.
const KernelEntry* entry_for(const OpDef& op) {
  static const auto entries = [] {
    std::unordered_map<const OpDef*, KernelEntry> all;
    for (const KernelTable table :
         {movement_kernels(), indexing_kernels(), tree_kernels(), reduction_kernels(), cumulative_kernels(),
          matmul_kernels(), convolution_kernels(), pooling_kernels(), resampling_kernels(), attention_kernels(),
          cross_entropy_kernels(), complex_kernels(), user_kernels()}) {
      for (const KernelEntry& entry : table) all.emplace(entry.op, entry);
    }
    for (const OpDef* takes_any_dtype : {&cast_op, &where_op, &fused_op})
      all[takes_any_dtype] = {takes_any_dtype, make_elementwise, true};
    return all;
  }();
  static constexpr KernelEntry kArithmetic{nullptr, make_elementwise};
  if (const auto found = entries.find(&op); found != entries.end()) return &found->second;
  return op.kind == OpKind::elementwise ? &kArithmetic : nullptr;
}

/// Computes on 16-bit floats in float32. A composite is widened whole, and so rounds only once.
Tensors widen_halves(const ir::Node& node) {
  const KernelEntry* entry = entry_for(*node.def);
  const bool computes = entry ? !entry->only_moves : node.def->decompose != nullptr;
  return computes ? in_float32(node) : Tensors{};
}

Tensors legalize(const ir::Node& node) {
  Tensors widened = widen_halves(node);
  return !widened.empty() || entry_for(*node.def) ? widened : decompose(node);
}

Tensors canonicalize(const ir::Node& node) {
  const Tensor whole = fuse_formula(node);
  return whole ? Tensors{whole} : legalize(node);
}

Tensors fuse_epilogues(const ir::Node& node) {
  for (const auto rewrite : {fuse_epilogue, tune_matmul, fuse_comparison}) {
    if (Tensors fused = rewrite(node); !fused.empty()) return fused;
  }
  return {};
}

/// For telling a fault in a model from one in an optimisation.
bool is_optimization_off() {
  const char* setting = std::getenv("REGRAFT_OPTIMIZE");
  return setting && std::string_view(setting) == "0";
}

/// REGRAFT_MAX_ISA is to Highway's kernels what ONEDNN_MAX_CPU_ISA is to oneDNN's.
void limit_instruction_sets() {
  const char* setting = std::getenv("REGRAFT_MAX_ISA");
  const std::string_view name = setting ? setting : "";
  if (name.empty()) return;
  if (name != "avx2" && name != "baseline") fail("REGRAFT_MAX_ISA must be avx2 or baseline, but is {}", quote(name));
  // Better targets have lower bits.
  hwy::DisableTargets((name == "avx2" ? HWY_AVX2 : HWY_STATIC_TARGET) - 1);
}

/// Whether no instruction reads the input after the one that writes the output.
bool is_dead_after_write(const ir::Node& node, size_t input, size_t output) {
  const auto& [shape, windows, instructions, outputs] = node.params.as<Fused>();
  if (windows[input].shape != node.input(input)->type().static_shape()) return false;
  const auto writer = instructions.begin() + (outputs[output] - std::ssize(node.inputs()));
  return std::none_of(writer + 1, instructions.end(), [&](const Fused::Instruction& later) {
    return std::ranges::count(later.operands, static_cast<int>(input)) > 0;
  });
}

double count_flops(const ir::Node& node) {
  return node.is(tuned_conv_op) ? node.params.as<ConvolutionProblem>().flops()
                                : matmul_flops(node) + attention_flops(node);
}

class Cpu final : public Backend {
 public:
  explicit Cpu(Precision precision) : precision_(precision) { limit_instruction_sets(); }

  Pipeline passes(std::optional<int64_t> /*budget*/) const override {
    if (is_optimization_off()) return {rewriting("legalize", cpu::legalize)};
    return {
        rewriting("legalize", cpu::legalize),
        {"chunk-logits", [](ir::Graph& graph) { chunk_logits(graph); }},
        {"batch-outer-products", batch_outer_products},
        {"mark-precision", precision_ == Precision::bfloat16 ? mark_precision : [](ir::Graph&) {}},
        {"absorb-into-matmul", absorb_into_matmuls},
        rewriting("absorb-into-conv", absorb_into_convolution),
        {"hoist-invariants", hoist_invariants},
        {"sink-variables", read_variables_in_regions},
        {"assign-layouts", [](ir::Graph& graph) { assign_layouts(graph, place_convolution); }},
        rewriting("canonicalize", canonicalize),
        {"pack-weights", pack_small_weights},
        rewriting("fuse-epilogues", fuse_epilogues),
        {"hoist-invariants", hoist_invariants},
        {"prune", prune},
        {"recompute-cheap", [](ir::Graph& graph) { recompute_cheap_values(graph, count_flops); }},
        {"fuse-elementwise", [](ir::Graph& graph) { fuse_elementwise(graph, is_cheap); }},
    };
  }

  Tensors legalize(const ir::Node& node) const override { return cpu::legalize(node); }

  bool has_kernel(const KernelRequest& request) const override {
    const auto holds_complex = [](const Facts* input) { return is_complex(input->type.dtype); };
    if (!takes_complex(request.op) && std::ranges::any_of(request.inputs, holds_complex)) return false;
    const KernelEntry* entry = entry_for(request.op);
    const auto holds_halves = [](const Facts* input) { return is_half(input->type.dtype); };
    return entry && (entry->only_moves || std::ranges::none_of(request.inputs, holds_halves));
  }

  Kernel make_kernel(const KernelRequest& request) const override {
    if (!has_kernel(request)) unsupported("the CPU has no kernel for {} on {}", request.op.name, request.dtype());
    return entry_for(request.op)->make(request);
  }

  bool may_overwrite(const ir::Node& node, size_t input, size_t output) const override {
    if (node.is(fused_op)) return is_dead_after_write(node, input, output);
    if (node.is(tuned_conv_op)) {
      const auto& problem = node.params.as<ConvolutionProblem>();
      return problem.method->may_overwrite_epilogue && input >= 2 && input < 2 + problem.epilogue.operand_count();
    }
    const KernelEntry* entry = entry_for(*node.def);
    return node.def->kind == OpKind::elementwise || (entry && entry->in_place && input == 0 && output == 0);
  }

  Cost cost_of(const ir::Node& node) const override {
    constexpr double kFlopsPerSecond = 1e11;
    constexpr double kElementsPerSecond = 4e9;
    constexpr double kCall = 1e-7;
    double elements = 0;
    for (const Tensors& tensors : {node.inputs(), node.outputs()}) {
      for (const Tensor tensor : tensors) elements += static_cast<double>(tensor->type().element_count().size());
    }
    const double flops = count_flops(node);
    return {flops, flops / kFlopsPerSecond + elements / kElementsPerSecond + kCall};
  }

 private:
  Precision precision_;
};

}  // namespace

const Backend& backend(Precision precision) {
  static const Cpu exact(Precision::float32);
  static const Cpu mixed(Precision::bfloat16);
  return precision == Precision::bfloat16 ? mixed : exact;
}

}  // namespace regraft::cpu
