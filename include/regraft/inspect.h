#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "regraft/error.h"
#include "regraft/graph.h"

#pragma GCC visibility push(default)

// What tools such as `diff` and the data loaders ask of a graph.
namespace regraft {

enum class TensorRole { computed, input, constant, weight, state };

TensorRole role_of(Tensor tensor);
/// Whether it has a `value()`.
inline bool is_stored(Tensor tensor) { return role_of(tensor) > TensorRole::input; }

/// The weights and the state, in the graph's order.
NamedTensors variables_of(const Graph& graph);

/// The inputs that the fetches need and `feeds` lack, in the graph's order and under the names of its interface.
NamedTensors missing_inputs(const Graph& graph, const std::vector<Fetch>& fetches, const Feeds& feeds = {});

/// What `roots` are computed from, themselves included, each after its operands. It leaves out what is inside a loop or
/// a branch, and what lies behind the tensors that are fed.
Tensors upstream(const Graph& graph, const Tensors& roots, const Feeds& feeds);

/// Those that have one value in every run, and one that an array can hold: not lists or strings.
Tensors fetchable(const Graph& graph, const Tensors& candidates, const Feeds& feeds);

/// Whether a run of the tensors assigns to a variable.
bool changes_variables(const Graph& graph, const Tensors& tensors, const Feeds& feeds);

/// What the rules of a graph's ops say of shapes for its inputs.
struct ShapeTrial {
  bool is_refused = false;
  /// How far they got.
  int64_t nodes_passed = 0;
  /// The shapes that the refusing op was given, as those of its operands or as their values.
  std::vector<Shape> clues = {};
  /// The named sizes that an op takes to have one value, as a convolution does its channels.
  std::map<std::string, int64_t> demanded = {};
};

/// Computes nothing. `shapes` are for the inputs that `feeds` lack.
ShapeTrial try_shapes(const Graph& graph, const Tensors& outputs, const Feeds& feeds,
                      const std::vector<std::pair<Tensor, Dims>>& shapes);

struct DryRunOptions {
  int calls = 1;
  /// More iterations of loops than this are an error.
  std::optional<int64_t> max_iterations = {};
  std::string device = "cpu";
};

/// Runs the graph, and puts back any variable that this assigns. Returns what the last call gives.
std::vector<Array> dry_run(const Graph& graph, const Tensors& tensors, const Feeds& feeds,
                           const DryRunOptions& options = {});

/// The names of the table's columns that an input was trained on, which only an ONNX file keeps.
std::vector<std::string> column_names(Tensor input);
void set_column_names(Tensor input, const std::vector<std::string>& names);

/// Graph::simplify without its check.
int64_t simplify_unchecked(Graph& graph);

/// Runs the edited graph on a batch of this size. Returns why it does not run, and throws to undo the edit.
using BatchTrial = std::function<std::optional<Error>(int64_t size)>;
/// What to throw for an output that mixes the examples of a batch.
Error mixing_error(const std::string& output, const std::string& where = {});
/// Graph::set_batch_size with a trial of your own, which `prepare` makes before the graph is edited.
void resize_batch(Graph& graph, const Dim& size, const Tensors& inputs,
                  const std::function<BatchTrial(const Tensors& batched, int64_t old_size)>& prepare);

}  // namespace regraft

#pragma GCC visibility pop
