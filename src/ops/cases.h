#pragma once

#include <functional>

#include "ops/builder.h"

// A run is compiled for the axes and ranks at hand, but a file must serve them all. So for a file, a node that needs to
// know one is built once for each case, in the branches of an If.
namespace regraft::ops {

/// Whether the cases of `coincidence_of` are built, or taken not to occur.
enum class Coincidences : bool { built, ignored };

using NodeBuilder = std::function<Tensors(const Tensors& inputs)>;

/// `build(inputs)`, in as many cases as it takes: for the ranks of inputs that have none, and for whatever it asks of
/// the functions below. Ill-typed cases are left out. A result whose rank depends on the case has none.
Tensors build_by_cases(ir::Graph& graph, const Tensors& inputs, const NodeBuilder& build, Coincidences coincidences);

/// Whether all tensors that the node reads and gives have a rank. Rewrites that are optional leave any other alone.
bool has_ranks(const ir::Node& node);

/// Whether the operand is only known in the run, and is being built for a file.
bool is_open(Tensor operand);

// Outside `build_by_cases`, these are as `constant_integers`.

/// An integer or boolean of one element, from 0 to `count - 1`.
int64_t case_of(Tensor operand, int64_t count, std::string_view what);
/// The same where all but 0 are coincidences, such as a batch that happens to be of one.
int64_t coincidence_of(Tensor operand, int64_t count, std::string_view what);
/// Axes of a tensor of this rank. They may be negative.
int64_t axis_of(Tensor operand, int rank);
Axes axes_of(Tensor operand, int rank);

/// Gives a vector of sizes, whose length is a rank and so must be known.
Tensor of_known_length(Tensor sizes);
/// Axes as an int64 vector of a known length, counted from the start.
Tensor axis_vector(Tensor operand, int rank);

}  // namespace regraft::ops
