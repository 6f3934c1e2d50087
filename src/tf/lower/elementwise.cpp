#include "core/core.h"
#include "tf/lower/table.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor add_tensors(const TfNode& n) { return n.input(0) + n.input(1); }

constexpr Lowering kElementwise[] = {
    {"Add", add_tensors},
    {"AddV2", add_tensors},
    {"Identity", [](const TfNode& n) { return identity(n.input(0)); }},
};

}  // namespace

Lowerings elementwise_lowerings() { return kElementwise; }

}  // namespace regraft::tf
