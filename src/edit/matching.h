#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/copy.h"
#include "regraft/graph.h"

// Finding a formula among core ops, however its sums and products are ordered and grouped, its composites spelt out,
// and its operands reshaped.
namespace regraft {

/// A user's function in core ops, for operands of some types.
struct Pattern {
  /// Throws if the function does not take such operands.
  Pattern(const TensorFunction& function, const Types& types);

  /// Its parameters are the function's arguments, and it has one result.
  std::shared_ptr<ir::Graph> graph;
};

/// The value without the copies, and the reshapes, casts and transposes that change nothing, in front of it.
Tensor plain(Tensor value, const std::unordered_set<Tensor>& walls = {});

struct Transposed {
  Tensor value;
  std::vector<int64_t> order;
};

/// For a few elementwise ops after a convolution whose format has the channels last: the same ops before the
/// transpose, which are added to the graph. Null for any other value.
Transposed channels_first(Tensor value, const std::unordered_set<Tensor>& walls, int depth = 0);

class Matcher {
 public:
  /// Takes a value for each argument of the pattern. Returns true to end the search.
  using Found = std::function<bool(const Tensors&)>;

  /// Proposes the values that the arguments could stand for if `root` is the pattern's result. It goes by the ops
  /// alone, since the pattern is for other types.
  bool propose(const Pattern& pattern, Tensor root, const Found& found);
  /// Whether `root` is the result of a pattern for the types of these arguments.
  bool confirm(const Pattern& pattern, Tensor root, const Tensors& arguments);

  /// No match looks at what these values are computed from.
  std::unordered_set<Tensor> walls;

 private:
  class Search;

  /// The same value in simpler ops, which are added to its graph.
  const Tensors& spellings_of(Tensor value);

  std::unordered_map<Tensor, Tensors> spellings_;
};

}  // namespace regraft
