#pragma once

#include "ops/cases.h"
#include "passes/lower.h"

namespace regraft {

/// Builds each node by `ops::build_by_cases`.
class CaseLowering : public Lowering {
 public:
  CaseLowering(ir::Graph& target, const LowerOptions& options, ops::Coincidences coincidences)
      : Lowering(target, options), coincidences_(coincidences) {}

 private:
  Tensors build(const ir::Node& node, const Tensors& inputs) override;

  ops::Coincidences coincidences_;
  /// Within a node whose inputs are the same in every run, so that there is only one case.
  bool is_plain_ = false;
};

/// As `lower`, for a file that can branch and can have tensors of unknown rank.
std::shared_ptr<ir::Graph> lower_by_cases(const ir::Graph& snapshot, const std::vector<Facts>& feeds,
                                          const LowerOptions& options, ops::Coincidences coincidences);

}  // namespace regraft
