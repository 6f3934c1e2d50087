// From gradients to a step: accumulation, clipping, and the variables that an optimizer keeps.
#include "train/step.h"

#include <algorithm>
#include <cmath>

#include "api/training.h"
#include "autodiff/widen.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "nn/added_losses.h"
#include "nn/regularization.h"
#include "ops/complex.h"
#include "ops/state.h"
#include "ops/training.h"
#include "regraft/named.h"
#include "train/weights.h"

namespace regraft::optim {
namespace {

using namespace ops;

void check(const StepOptions& options) {
  if (options.accumulate < 1) fail("accumulate must be at least 1, got {}", options.accumulate);
  if (options.clip_value && !(*options.clip_value > 0)) fail("clip_value must be above 0, got {}", *options.clip_value);
  if (options.clip_norm && !(*options.clip_norm > 0)) fail("clip_norm must be above 0, got {}", *options.clip_norm);
}

/// As the rules see a weight or a gradient. A complex one is a pair of real ones, as in PyTorch.
Tensor widened(Tensor x) {
  return is_complex(x.dtype()) ? view_as_real(x) : to_tensor(graph_of(x), x, promote(x.dtype(), DType::float32));
}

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

/// Whether all gradients are finite, which an overflow of float16 is apt to spoil. Null if none depends on a float16.
Tensor check_for_overflow(const Tensors& gradients) {
  ir::Nodes roots;
  for (const Tensor gradient : gradients) roots.push_back(&gradient->producer());
  const auto makes_float16 = [](const ir::Node* node) {
    return std::ranges::any_of(node->outputs(), [](Tensor x) { return x.dtype() == DType::float16; });
  };
  if (std::ranges::none_of(ir::ancestors(roots), makes_float16)) return {};
  Tensor is_finite;
  for (const Tensor gradient : gradients)
    is_finite = is_finite ? is_finite & all(isfinite(gradient)) : all(isfinite(gradient));
  return is_finite;
}

/// The chosen weights that a differentiable path leads from.
Tensors weights_behind(Tensor loss, const Choice& choice) {
  Graph graph = loss.graph();
  const Tensors chosen = values_of(choice.weights);
  Tensors terms{loss};
  for (const ir::Node* added : ops::added_losses(loss)) terms.push_back(added->input(0));
  const Tensors gradients = graph.gradients(terms, chosen);
  Tensors weights;
  ir::Node* trial = nullptr;
  for (size_t i = 0; i < chosen.size(); ++i) {
    if (gradients[i]) {
      weights.push_back(chosen[i]);
      trial = &gradients[i]->producer();
    } else if (choice.required.contains(chosen[i])) {
      fail("cannot train {}: no differentiable path leads from it to the loss", chosen[i]);
    }
  }
  if (trial) graph->remove(*trial);
  return weights;
}

/// In float32 at least, all the way back, so that they need no loss scaling.
Tensors wide_gradients(Tensor loss, const Tensors& weights) {
  Tensors targets = weights;
  Tensors narrow;
  Tensors wide;
  for (Tensor& target : targets) {
    if (!is_half(target.dtype())) continue;
    narrow.push_back(target);
    wide.push_back(target = widened(target));
  }
  return loss.graph().gradients({with_float32_derivatives(loss, narrow, wide)}, targets);
}

/// The name of another node of the optimizer that made `step`.
std::string beside(Node step, const std::string& name) {
  return step.name().substr(0, step.name().rfind('/') + 1) + name;
}

/// The optimizer's name, with a number if the graph has had such a step before.
std::string free_scope(const Graph& graph, const std::string& name) {
  std::string scope = name;
  for (int copy = 1; graph.contains(scope + "/count"); ++copy) scope = text("{}_{}", name, copy);
  return scope + "/";
}

class StepBuilder final : public Update {
 public:
  /// A run for which `counts` is false changes nothing. It is null if all count.
  StepBuilder(const Graph& graph, const std::string& name, const Rate& schedule, int64_t accumulate, Tensor counts)
      : graph_(graph), scope_(free_scope(graph, name)), accumulate_(accumulate), counts_(counts) {
    const Tensor count = graph_.variable(scope_ + "count", Array::scalar<int64_t>(0), false);
    record(count, count + 1);
    if (accumulate > 1) is_due_ = equal((count + 1) % accumulate, 0);
    updates = cast(accumulate > 1 ? floor_divide(count, accumulate) : count, DType::float64);
    rate = identity(schedule(updates));
    graph_->name_after(rate->producer(), scope_ + "learning_rate");
  }

  void turn_to(const std::string& name, Tensor stored) {
    weight_name_ = name;
    stored_ = stored;
    weight = widened(stored);
  }

  /// The mean of this run's gradient and those since the last update.
  Tensor accumulated(Tensor latest) {
    if (!is_due_) return latest;
    const Tensor old = state("gradient", 0);
    const Tensor total = old + latest / accumulate_;
    record(old, where(is_due_, 0, total));
    return total;
  }

  Tensor state(const std::string& name, double initial) override {
    const Shape shape = stored_->producer().cell->read().view_as_real().shape();
    return add_state(name, initial == 0 ? Array::zeros(weight.dtype(), shape)
                                        : Array(std::vector(element_count(shape), initial), shape));
  }

  /// A 16-bit weight would round most updates away, so they go to a master copy in float32. Where that no longer
  /// rounds to the weight, something else has set the weight: an assignment, another step or an older checkpoint.
  void update(const std::function<Tensor(Update&)>& rule) {
    if (!is_half(stored_.dtype())) {
      store(stored_, is_complex(stored_.dtype()) ? view_as_complex(rule(*this)) : rule(*this));
      return;
    }
    const Tensor master = add_state("master", stored_->producer().cell->read());
    weight = where(equal(cast(master, stored_.dtype()), stored_), master, weight);
    store(stored_, store(master, rule(*this)));
  }

  Tensor store(Tensor variable, Tensor value) override {
    const Tensor next = to_tensor(graph_of(variable), value, variable.dtype());
    record(variable, is_due_ ? where(is_due_, next, variable) : next);
    return value;
  }

  Node finish(Tensors gradients, bool training) {
    gradients.insert(gradients.begin(), rate);
    ir::Node& node = step(graph_of(rate), gradients, assignments_, {.training = training});
    graph_->name_after(node, scope_ + "step");
    return Node(&node);
  }

 private:
  Tensor add_state(const std::string& name, const Array& value) {
    return graph_.variable(text("{}{}/{}", scope_, weight_name_, name), value.cast(weight.dtype()), false);
  }

  void record(Tensor variable, Tensor next) {
    assignments_.push_back(&emit_assign(variable, counts_ ? where(counts_, next, variable) : next));
  }

  Graph graph_;
  std::string scope_;
  int64_t accumulate_;
  Tensor counts_;
  /// Whether this run updates. Null if every run does.
  Tensor is_due_;
  ir::Nodes assignments_;
  std::string weight_name_;
  Tensor stored_;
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
  const Tensors weights = weights_behind(loss, choose_weights(graph, options));
  const Tensor penalty = ops::penalty_of(loss, weights);
  StepOptions rest = options;
  rest.weights.reset();
  rest.freeze.clear();
  const Node step = apply(wide_gradients(penalty ? loss + penalty : loss, weights), weights, rest);
  if (penalty) graph->name_after(identity(penalty)->producer(), beside(step, "penalty"));
  return hold_statistics(step, options);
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
    Type type = gradients[i]->type();
    if (type.dtype == DType::float32 && is_half(weights[i].dtype())) type.dtype = weights[i].dtype();
    if (!compatible(type, weights[i]->type())) fail("{} cannot be the gradient of {}", gradients[i], weights[i]);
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

  // Tensors of the step's own, which can be fed without cutting anything else off.
  for (Tensor& gradient : given) gradient = identity(gradient);
  StepBuilder builder(graph, name_, rate_, options.accumulate, check_for_overflow(given));
  Tensors prepared;
  for (size_t i = 0; i < given.size(); ++i) {
    builder.turn_to(trained[i].first, trained[i].second);
    prepared.push_back(builder.accumulated(widened(given[i])));
  }
  clip_gradients(prepared, options);
  const auto constraints = constraints_in(*graph.operator->());
  for (size_t i = 0; i < given.size(); ++i) {
    builder.turn_to(trained[i].first, trained[i].second);
    builder.gradient = prepared[i];
    const auto constraint = constraints.find(trained[i].second);
    builder.update(
        [&](Update& u) { return constraint == constraints.end() ? rule_(u) : constraint->second(rule_(u)); });
  }
  return builder.finish(given, options.training);
}

Tensor penalty_of(Node step) {
  return step.name().ends_with("/step") ? step.graph()->find_tensor(beside(step, "penalty")) : Tensor();
}

}  // namespace regraft::optim
