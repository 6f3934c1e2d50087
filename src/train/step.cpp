// From gradients to a step: accumulation, clipping, and the variables that an optimizer keeps.
#include <algorithm>
#include <cmath>

#include "api/named.h"
#include "api/training.h"
#include "core/state.h"
#include "core/training.h"
#include "graph/lookup.h"
#include "train/update.h"
#include "train/weights.h"

namespace regraft::optim {
namespace {

using namespace ops;

void check(const StepOptions& options) {
  if (options.accumulate < 1) fail("accumulate must be at least 1, got {}", options.accumulate);
  if (options.clip_value && !(*options.clip_value > 0)) fail("clip_value must be above 0, got {}", *options.clip_value);
  if (options.clip_norm && !(*options.clip_norm > 0)) fail("clip_norm must be above 0, got {}", *options.clip_norm);
}

Tensor widened(Tensor x) { return to_tensor(graph_of(x), x, promote(x.dtype(), DType::float32)); }

void clip_gradients(Tensors& gradients, const StepOptions& options) {
  if (options.clip_value) {
    for (Tensor& gradient : gradients) gradient = clip(gradient, -*options.clip_value, *options.clip_value);
  }
  if (!options.clip_norm) return;
  Tensor squares;
  for (const Tensor gradient : gradients) squares = squares ? squares + sum(square(gradient)) : sum(square(gradient));
  const Tensor factor = minimum(*options.clip_norm / (sqrt(squares) + 1e-6), 1);
  for (Tensor& gradient : gradients) gradient = gradient * cast(factor, gradient.dtype());
}

/// The optimizer's name, with a number if the graph has had such a step before.
std::string free_scope(const Graph& graph, const std::string& name) {
  std::string scope = name;
  for (int copy = 1; graph.contains(scope + "/count"); ++copy) scope = text("{}_{}", name, copy);
  return scope + "/";
}

class StepBuilder final : public Update {
 public:
  StepBuilder(const Graph& graph, const std::string& name, const Rate& schedule, int64_t accumulate)
      : graph_(graph), scope_(free_scope(graph, name)), accumulate_(accumulate) {
    const Tensor count = graph_.variable(scope_ + "count", Array::scalar<int64_t>(0), false);
    assignments_.push_back(&assign(count, count + 1));
    if (accumulate > 1) is_due_ = equal((count + 1) % accumulate, 0);
    updates = cast(accumulate > 1 ? floor_divide(count, accumulate) : count, DType::float64);
    rate = identity(schedule(updates));
    graph_->name_after(rate->producer(), scope_ + "learning_rate");
  }

  void turn_to(const std::string& name, Tensor stored) {
    weight_name_ = name;
    shape_ = stored->producer().cell->read().shape();
    weight = widened(stored);
  }

  /// The mean of this run's gradient and those since the last update.
  Tensor accumulated(Tensor latest) {
    if (!is_due_) return latest;
    const Tensor old = state("gradient", 0);
    const Tensor total = old + latest / accumulate_;
    assignments_.push_back(&assign(old, where(is_due_, 0, total)));
    return total;
  }

  Tensor state(const std::string& name, double initial) override {
    const Array value = initial == 0 ? Array::zeros(weight.dtype(), shape_)
                                     : Array(std::vector(element_count(shape_), initial), shape_).cast(weight.dtype());
    return graph_.variable(text("{}{}/{}", scope_, weight_name_, name), value, false);
  }

  Tensor store(Tensor variable, Tensor value) override {
    const Tensor next = to_tensor(graph_of(variable), value, variable.dtype());
    assignments_.push_back(&assign(variable, is_due_ ? where(is_due_, next, variable) : next));
    return value;
  }

  Node finish(Tensors gradients, bool training) {
    gradients.insert(gradients.begin(), rate);
    ir::Node& node = step(graph_of(rate), gradients, assignments_, {.training = training});
    graph_->name_after(node, scope_ + "step");
    return Node(&node);
  }

 private:
  Graph graph_;
  std::string scope_;
  int64_t accumulate_;
  /// Whether this run updates. Null if every run does.
  Tensor is_due_;
  ir::Nodes assignments_;
  std::string weight_name_;
  Shape shape_;
};

}  // namespace

Optimizer::Optimizer(std::string name, Rate rate, Rule rule)
    : name_(std::move(name)), rate_(std::move(rate)), rule_(std::move(rule)) {}

Node Optimizer::minimize(Tensor loss, const StepOptions& options) const {
  check(options);
  check_operand(loss);
  if (!is_float(loss.dtype())) fail(Error::Kind::dtype, "the loss must be a float, but is {}", loss);
  if (loss.has_rank() && !std::ranges::all_of(loss->type().dims(), [](const Dim& size) { return size == 1; }))
    fail("the loss must be one number, but is {}; take its mean or its sum", loss);
  Graph graph = loss.graph();
  const Choice choice = choose_weights(graph, options);
  const Tensors weights = values_of(choice.weights);
  const Tensors gradients = graph.gradients({loss}, weights);
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!gradients[i] && choice.required.contains(weights[i]))
      fail("cannot train {}: no differentiable path leads from it to the loss", weights[i]);
  }
  StepOptions rest = options;
  rest.weights.reset();
  rest.freeze.clear();
  return apply(gradients, weights, rest);
}

Node Optimizer::apply(const Tensors& gradients, const Tensors& weights, const StepOptions& options) const {
  check(options);
  if (options.weights || !options.freeze.empty())
    fail("`apply` is given its weights, so the options cannot choose them");
  if (gradients.size() != weights.size())
    fail("there are {} gradients for {} weights", gradients.size(), weights.size());
  StepOptions chosen{.weights = std::vector<Selector>()};
  Tensors given;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!gradients[i]) continue;
    ir::check_member(graph_of(weights[i]), gradients[i]);
    if (!compatible(gradients[i]->type(), weights[i]->type()))
      fail("{} cannot be the gradient of {}", gradients[i], weights[i]);
    chosen.weights->emplace_back(weights[i]);
    given.push_back(gradients[i]);
  }
  if (given.empty()) fail("there is nothing to train: no differentiable path leads from a weight to the loss");
  const Graph graph = given[0].graph();
  const NamedTensors trained = choose_weights(graph, chosen).weights;
  if (trained.size() != given.size()) fail("a weight is given twice");
  if (graph->cursor.region) fail("a step cannot be made inside a loop or a branch");

  for (const auto& [name, weight] : trained) make_variable(weight->producer(), ir::Role::weight);
  if (options.training) hand_mode_to_runs(*graph.operator->());

  StepBuilder builder(graph, name_, rate_, options.accumulate);
  Tensors prepared;
  for (size_t i = 0; i < given.size(); ++i) {
    // A tensor of the step's own, which can be fed without cutting anything else off.
    given[i] = identity(given[i]);
    builder.turn_to(trained[i].first, trained[i].second);
    prepared.push_back(builder.accumulated(widened(given[i])));
  }
  clip_gradients(prepared, options);
  for (size_t i = 0; i < given.size(); ++i) {
    builder.turn_to(trained[i].first, trained[i].second);
    builder.gradient = prepared[i];
    builder.store(trained[i].second, rule_(builder));
  }
  return builder.finish(given, options.training);
}

}  // namespace regraft::optim
