#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "regraft/tensor.h"

namespace regraft::ir {
class Graph;
}  // namespace regraft::ir

#pragma GCC visibility push(default)

namespace regraft {

/// Tensors by name, in a meaningful order.
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// What a run is asked for: a tensor to compute, or a node to run for its effect on the variables.
using Fetch = std::variant<Tensor, Node>;
using Feeds = std::vector<std::pair<Tensor, Array>>;

/// A null Array is an ONNX optional that is empty. One that is not is given as what it holds.
using ArrayOrSequence = std::variant<Array, std::vector<Array>>;

/// Whether the tensor is an ONNX sequence, optional or not, or a TensorFlow list.
bool is_sequence(Tensor tensor);

enum class Precision : uint8_t {
  /// As the model has it.
  float32,
  /// The operands of float32 matmuls and convolutions may be rounded to 16 bits. Sums, and all else, stay float32.
  bfloat16,
};

struct RunOptions {
  /// Turns on dropout and batch statistics, and moves the running statistics.
  bool training = false;
  /// Bounds the working memory of a run, in bytes, by computing values again where it cannot keep them. That covers
  /// activations, gradients in flight, scratch and repacked weights, but not weights, feeds or results.
  std::optional<int64_t> memory_budget = {};
  /// Tensors that are not to be computed twice to meet the budget.
  Tensors keep = {};
  Precision precision = Precision::float32;
  /// See regraft/device.h. Results come to the host, unless an argument lies on the device.
  std::string device = "cpu";

  bool operator==(const RunOptions&) const = default;
};

/// What a run will need, as far as that is known before it.
struct MemoryPlan {
  /// The working memory, in bytes.
  int64_t peak = 0;
  /// The estimated time that meeting the budget adds, as a share of the time without one.
  double extra_work = 0;
  /// False if the two leave out sizes and iteration counts that only the run will tell, such as those of a loop's tape.
  bool is_complete = true;
};

/// Where the time of one run went.
struct OpProfile {
  /// The op that the back end ran, and the user's node that it came from.
  std::string op;
  std::string origin;
  /// The type of its first result.
  std::string result;
  int64_t calls = 0;
  double seconds = 0;
  /// Counted for products and convolutions.
  double flops = 0;
};

/// A run that has come as far as its `ops::suspend`, and has stored its assignments. It holds its working memory, and
/// views of its arguments, until it is resumed or destroyed.
struct Suspended {
  std::vector<Array> values;
  /// Gives the results, once. It takes a reply for each value, and a null one stands for zeros.
  std::function<std::vector<ArrayOrSequence>(const std::vector<Array>& replies)> resume;
};

/// A compiled part of a graph. It keeps the structure as it was when compiled, and shares the graph's weights.
/// Several threads may call one Function at once.
class Function {
 public:
  /// One array for each input, in order. Returns one for each fetch, and a null Array for a node.
  std::vector<Array> operator()(const std::vector<Array>& arguments) const;
  /// With random numbers that follow from `seed` alone, so that a call can be repeated exactly.
  std::vector<Array> operator()(const std::vector<Array>& arguments, uint64_t seed) const;
  /// As the above, for a function that also takes or gives sequences and optionals.
  std::vector<ArrayOrSequence> call(const std::vector<ArrayOrSequence>& arguments,
                                    std::optional<uint64_t> seed = {}) const;
  /// Asks for a seed only if the run draws random numbers, and then once.
  std::vector<ArrayOrSequence> call_seeded_by(const std::function<uint64_t()>& draw_seed,
                                              const std::vector<ArrayOrSequence>& arguments) const;
  /// The same up to the function's `ops::suspend`, on the CPU and without a budget.
  Suspended start(const std::function<uint64_t()>& draw_seed, const std::vector<ArrayOrSequence>& arguments) const;

  /// Compiles for these arguments, and runs nothing.
  MemoryPlan plan(const std::vector<Array>& arguments) const;
  /// Runs once, and times every op. The slowest comes first.
  std::vector<OpProfile> profile(const std::vector<Array>& arguments) const;

  /// The library's own state; not part of the stable interface.
  class Impl;
  explicit Function(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

 private:
  std::shared_ptr<Impl> impl_;
};

/// Where a graft put a model: indexed with the model's own names, it gives tensors of the host graph.
class Graft {
 public:
  Tensor operator[](const std::string& name) const;
  /// The copy of one of the model's tensors.
  Tensor operator[](Tensor original) const;
  bool contains(const std::string& name) const;

  NamedTensors inputs() const;
  NamedTensors outputs() const;
  NamedTensors weights() const;
  Graph graph() const;

  /// The library's own state; not part of the stable interface.
  struct Impl;
  explicit Graft(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

 private:
  friend class Graph;
  std::shared_ptr<const Impl> impl_;
};

struct GraftOptions {
  /// Tensors of the host, by the name of the model's tensor that each stands in for.
  NamedTensors inputs = {};
  /// Put before every name, with a slash.
  std::string scope = {};
  /// An earlier graft of the same model into the same graph, whose weights this one uses.
  std::optional<Graft> share_weights = {};
};

struct SaveOptions {
  /// "onnx", "graphdef" (frozen; text if the path ends in .pbtxt), "keras", "metagraph", "savedmodel",
  /// "stablehlo" or "tensorboard". By default it follows from the path.
  std::optional<std::string> format = {};
  /// The file's interface, under the names that it is to have there. By default the graph's own.
  std::optional<NamedTensors> inputs = {};
  std::optional<NamedTensors> outputs = {};
  /// For ONNX.
  std::optional<int> opset = {};
  /// Saves only the nodes under this scope, without its prefix.
  std::optional<std::string> scope = {};
};

/// Why a node cannot run or be differentiated.
struct Obstacle {
  Node node;
  std::string reason;
};

/// Nodes that meet every condition that is given.
struct SelectOptions {
  std::optional<std::vector<std::string>> ops = {};
  /// The node of this name, and those whose names go on with a slash.
  std::string scope = {};
  /// A regular expression (RE2's syntax) that occurs in the name.
  std::string pattern = {};
};

/// Which of its neighbours takes in a batch norm.
enum class FoldInto {
  previous,
  /// Only the scale is folded, if need be across a Relu.
  next,
};

enum class JacobianMode {
  /// A backward pass for each element of y.
  reverse,
  /// A forward pass for each element of x.
  forward,
};

enum class GradientOverride {
  stop,
  /// The first input gets the gradient of the first output, as if the node were an identity.
  straight_through,
};

/// Builds a gradient for each input of a node, null for none, from those of its outputs (null for any but floats).
/// It is called once, and may use any tensor that is not computed from the node.
using GradientRule = std::function<Tensors(const Tensors& inputs, const Tensors& outputs, const Tensors& grads)>;

/// One subgraph of a loop or a branch. Edits take its nodes and tensors like any others, and ops on those join it.
struct Body {
  /// The attribute that holds it, such as "body" or "then_branch".
  std::string name;
  std::vector<Node> nodes;
  /// What it captures comes last.
  Tensors inputs;
  Tensors outputs;
};

/// What is left out stays as the tensor has it. A dtype that is not known is float32.
struct InputOptions {
  PartialShape shape = {};
  std::optional<DType> dtype = {};
  std::string name = {};
};

/// A function of a fixed number of tensors, such as `[](Tensor x, Tensor w) { return ops::matmul(x, w); }`.
struct TensorFunction {
  TensorFunction(size_t count, std::function<Tensor(const Tensors&)> function)
      : arity(count), call(std::move(function)) {}

  template <class F>
  requires requires(F function) { std::function(function); }
  TensorFunction(F function) : TensorFunction(of(std::function(std::move(function)))) {}

  size_t arity;
  std::function<Tensor(const Tensors&)> call;

 private:
  template <class... Arguments>
  static TensorFunction of(std::function<Tensor(Arguments...)> function) {
    return spread(std::move(function), std::index_sequence_for<Arguments...>());
  }

  template <class F, size_t... I>
  static TensorFunction spread(F function, std::index_sequence<I...> /*positions*/) {
    return {sizeof...(I), [function = std::move(function)](const Tensors& all) { return function(all[I]...); }};
  }
};

struct SimplifyOptions {
  /// Compares the outputs before and after, as `convert` does. If they differ, or cannot be compared, that is an Error.
  bool verify = true;
  /// The inputs that are left out get generated values.
  Feeds feeds = {};
  /// As in DiffOptions.
  std::optional<double> rtol = {};
  std::optional<double> atol = {};
};

/// In regraft/linear.h.
struct Linear;

struct DotOptions {
  /// Nodes whose names share this many leading parts are drawn as one box. By default, as many as stay legible.
  std::optional<int> depth = {};
  std::vector<Node> highlight = {};
};

/// A computation. Copies of a Graph are handles to the same one.
/// Build and edit it from one thread at a time; `run` may be called from several.
class Graph {
 public:
  Graph();
  explicit Graph(std::shared_ptr<ir::Graph> graph) : graph_(std::move(graph)) {}

  bool operator==(const Graph&) const = default;

  /// By signature key, ONNX value name, `op:0`, bare `op` or variable name. A miss suggests near names.
  /// Look-ups, walks and edits open the calls that they must see into. That changes neither results nor saved files.
  Tensor operator[](const std::string& name) const;
  bool contains(const std::string& name) const;
  Node node(const std::string& name) const;
  /// Those outside loops, branches and the calls that have not been opened.
  std::vector<Node> nodes() const;
  /// In the graph's order, with the nodes of a body after their loop or branch.
  std::vector<Node> select(const SelectOptions& options) const;
  /// The subgraphs of a loop or a branch. Any other node has none.
  std::vector<Body> bodies(Node node) const;
  /// False for one that has been removed, or that lies inside a loop or a branch.
  bool contains(Node node) const;
  /// A picture in Graphviz's language. Weights and constants are left out unless they are highlighted.
  std::string to_dot(const DotOptions& options = {}) const;

  NamedTensors inputs() const;
  NamedTensors outputs() const;
  /// The trainable tensors: not batch-norm statistics, masks or scalar constants.
  NamedTensors weights() const;
  /// The stored tensors that may change but are not trained, such as batch-norm statistics.
  NamedTensors state() const;
  /// Every product with a weight, however its format spells or quantises it, in the graph's order.
  std::vector<Linear> linear_layers() const;
  /// The nodes that stop an output, or any node if there is none, found without running anything.
  std::vector<Obstacle> obstacles() const;

  Tensor input(const std::string& name, const PartialShape& shape, DType dtype = DType::float32);
  Tensor input(const std::string& name, std::initializer_list<Dim> shape, DType dtype = DType::float32);
  Tensor constant(const Array& value, const std::string& name = {});
  Tensor variable(const std::string& name, const Array& value, bool trainable = true);
  void set_output(const std::string& name, Tensor tensor);
  void remove_output(const std::string& name);

  /// Overwrites a weight or a constant with a copy of `value`, which must have its shape.
  void assign(Tensor tensor, const Array& value);

  /// Copies `model` in. Its unbound inputs become inputs of this graph.
  /// Inside the body of a loop or a branch all must be bound, and grafts under one scope share their weights.
  Graft graft(const Graph& model, const GraftOptions& options = {});

  /// The gradient of `sum(ys[i] * grad_ys[i])` for each x, or a null Tensor where no path leads from x to a y.
  /// A missing or null `grad_ys[i]` is all ones.
  Tensors gradients(const Tensors& ys, const Tensors& xs, const Tensors& grad_ys = {});
  /// Forward mode: how fast each y changes as the xs move along `tangents`, or a null Tensor where no path leads to it.
  /// A null tangent holds its x still.
  Tensors jvp(const Tensors& ys, const Tensors& xs, const Tensors& tangents);
  /// Every derivative of y against x, in the dtype of x, with the axes of y and then those of x. Null without a path.
  Tensor jacobian(Tensor y, Tensor x, JacobianMode mode = JacobianMode::reverse);
  /// The Hessian of the sum of `ys` times `vectors`, a part for each x: the `jvp` of the `gradients`.
  Tensors hvp(const Tensors& ys, const Tensors& xs, const Tensors& vectors);

  /// For each weight, the gradients that the rows of `over` give, each as a batch of one, stacked. Null without a path.
  Tensors per_example_gradients(Tensor loss, const Tensors& weights, const Tensors& over);

  // Edits. Each brings the types up to date, or throws and leaves the graph as it was.

  /// Makes the readers of `old`, and outputs declared as `old`, use `replacement`. Nodes that `replacement` is itself
  /// computed from keep reading `old`, so `replace(t, f(t))` inserts `f`.
  void replace(Tensor old, Tensor replacement);
  /// Puts `function(after)` between a tensor and its readers, and returns it.
  Tensor insert(Tensor after, const std::function<Tensor(Tensor)>& function);
  /// Changes one edge. A negative index counts from the end.
  void set_input(Node node, int64_t index, Tensor value);
  /// For a node from a file.
  void set_attr(Node node, const std::string& name, const Attribute& value);
  void remove_attr(Node node, const std::string& name);

  /// Outputs that are named after the node follow it.
  void rename(Node node, const std::string& name);
  /// Also among the inputs, outputs and weights. A node that the tensor is named after follows it.
  void rename(Tensor tensor, const std::string& name);

  /// Nothing but these nodes may read their outputs.
  void remove(const std::vector<Node>& nodes);
  /// Removes a node, and hands one of its inputs to the readers of its first output.
  void bypass(Node node, int64_t input = 0);
  /// Removes every node, inputs included, that neither the outputs nor `keep` need. Returns how many.
  int64_t prune(const std::vector<Fetch>& keep = {});
  /// Replaces calls of a file's functions by their bodies for good, scoped by the call's name. Returns how many.
  int64_t inline_calls();
  /// Replaces each branch whose condition is a constant by the side that it takes. Returns how many there were.
  int64_t fold_branches();
  /// Puts a new input in the place of any tensor, and removes what served only to compute that, inputs included.
  Tensor make_input(Tensor tensor, const InputOptions& options = {});

  /// Puts `replacement` wherever the graph computes `pattern`, however its format spells that, and returns how often.
  /// The replacement gets the tensors that the pattern's arguments stand for, and may decline with a null Tensor.
  int64_t rewrite(const TensorFunction& pattern, const TensorFunction& replacement);
  /// Makes the graph smaller for inference, with the same inputs and outputs. Returns how many nodes fewer it has.
  int64_t simplify(const SimplifyOptions& options = {});

  /// Sets the first size of `inputs`: by default, of those that start with the same size as the first.
  void set_batch_size(const Dim& size, const Tensors& inputs = {});
  /// Folds inference-mode batch norms, and other fixed scales of each channel, into new weights for the convolutions
  /// and matrix products beside them. Returns how many of those there were.
  int64_t fold_batch_norms(FoldInto into = FoldInto::previous);

  /// Puts a fresh layer with so many outputs in the place of the last linear one, and returns its weights. What follows
  /// it, such as a softmax, stays.
  NamedTensors replace_head(int64_t classes, uint64_t seed = 0);

  /// Changes how gradients, earlier ones too, pass through a node. Its op moves to a new node, `<name>/forward`.
  void override_gradient(Node node, GradientOverride how);
  void override_gradient(Node node, const GradientRule& rule);

  /// Computes `targets` a second time, with the second tensor of each pair standing in for the first. Only the nodes
  /// in between are copied, under `scope`, so the weights are shared. Returns the new targets.
  Tensors copy_with(const Tensors& targets, const std::vector<std::pair<Tensor, Tensor>>& replacements,
                    const std::string& scope = {});

  /// A new graph with what computes `outputs` from `inputs`, and copies of the weights.
  Graph extract(const Tensors& inputs, const Tensors& outputs) const;

  /// A new graph with the same inputs and outputs, in core ops alone and with every gradient spelt out.
  Graph lower() const;

  /// The step that an ONNX file holds in its `training_info`. Its inputs are what it reports, such as the loss.
  std::optional<Node> training_step() const;
  /// Makes `step` the one that is saved there.
  void set_training_step(const std::optional<Node>& step, const Tensors& reported = {});

  /// A new graph that makes a step and keeps no state, for any runtime to train with. Each variable that the step
  /// changes is an input under its own name, and an output under that name with `next/` before it.
  Graph extract_step(Node step, const NamedTensors& outputs = {}) const;

  /// Writes a model file or folder. Whatever was at `path` stays intact unless all of it could be written.
  void save(const std::string& path, const SaveOptions& options = {}) const;
  /// What `save` would write, for a format of one file: "onnx", "graphdef" or "stablehlo".
  std::vector<std::byte> to_bytes(const std::string& format, const SaveOptions& options = {}) const;

  /// Assigns the weights and the state from safetensors, .npz, a TensorFlow checkpoint or a weights file of Keras.
  /// Names and shapes must match, or nothing changes and the error lists those that do not. Unless `strict`, a name
  /// that only one side has is passed over.
  void load_weights(const std::string& path, bool strict = true);
  /// Writes the weights and the state, in the one of those formats that the path implies.
  void save_weights(const std::string& path) const;

  Function compile(const std::vector<Fetch>& fetches, const Tensors& inputs, const RunOptions& options = {}) const;

  /// As `compile`, but remembered until the graph is edited. `run` uses this.
  Function cached(const std::vector<Fetch>& fetches, const Tensors& inputs, const RunOptions& options = {}) const;

  /// Any tensor outside a loop may be fed. Arrays are converted to its dtype, but never from floats to integers.
  std::vector<Array> run(const std::vector<Fetch>& fetches, const Feeds& feeds = {},
                         const RunOptions& options = {}) const;
  Array run(Tensor fetch, const Feeds& feeds = {}, const RunOptions& options = {}) const;

  /// The library's own view of the graph; not part of the stable interface.
  ir::Graph* operator->() const { return graph_.get(); }

 private:
  std::shared_ptr<ir::Graph> graph_;
};

struct LoadOptions {
  /// A TensorFlow checkpoint's prefix. By default it is looked for beside the model.
  std::optional<std::string> checkpoint = {};
  /// The signature and the tag set to take from a SavedModel or a MetaGraphDef.
  std::optional<std::string> signature = {};
  std::optional<std::vector<std::string>> tags = {};
  /// Shapes that replace those which the file declares for its inputs. Any other tensor here becomes an input.
  std::map<std::string, Dims> input_shapes = {};
  /// For those other tensors, where the file does not tell. By default float32.
  std::map<std::string, DType> input_dtypes = {};
};

/// Reads a model, and tells its format from its content.
Graph load(const std::string& path, const LoadOptions& options = {});
/// The same for the bytes of a file, which the graph does not keep. A checkpoint must be named in the options.
Graph load(std::span<const std::byte> bytes, const LoadOptions& options = {});

/// Where a model is saved, and as what.
struct Destination {
  /// For the `saved_model.pb` of a SavedModel, its folder.
  std::string path;
  std::string format;
};

/// What `save` makes of a path and of SaveOptions::format. Throws if it would refuse them, whatever the graph.
Destination destination_of(const std::string& path, const std::optional<std::string>& format = {});

/// The graph as text, with a line for each node.
std::string to_string(const Graph& graph);

struct WalkOptions {
  /// If given, only these nodes are visited.
  std::optional<std::vector<Node>> within = {};
  /// A tensor here is not crossed; a node here is listed, but not passed.
  std::vector<Fetch> stop_at = {};
  /// Whether the seeds are listed.
  bool inclusive = true;
  /// Whether control edges are followed too.
  bool control_edges = false;
  /// Whether the walk goes into the loops and branches that it meets.
  bool bodies = true;
};

/// The nodes downstream of the seeds, in the graph's order. A tensor stands for its consumers.
std::vector<Node> forward_walk(const std::vector<Fetch>& seeds, const WalkOptions& options = {});
/// The nodes upstream of the seeds, in the graph's order. A tensor stands for its producer.
std::vector<Node> backward_walk(const std::vector<Fetch>& seeds, const WalkOptions& options = {});

/// How many threads a run uses. The default is `REGRAFT_THREADS`, or else the cores that this process may use.
void set_threads(int count);
int get_threads();

/// Restarts the random numbers of every graph. Without it they start from seed 0.
void set_seed(uint64_t seed);

std::string version();

}  // namespace regraft

#pragma GCC visibility pop
