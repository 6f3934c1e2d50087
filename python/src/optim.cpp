// regraft.losses and regraft.optim.
#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "regraft/message.h"
#include "regraft/train.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using namespace optim;
using LearningRate = As<"LearningRate">;

losses::Reduction to_reduction(const std::string& name) {
  if (name == "mean") return losses::Reduction::mean;
  if (name == "sum") return losses::Reduction::sum;
  if (name != "none") fail("reduction must be 'mean', 'sum' or 'none', got {}", quote(name));
  return losses::Reduction::none;
}

Rate to_rate(nb::handle source) {
  if (nb::isinstance<Rate>(source)) return nb::cast<Rate>(source);
  if (is_tensor(source)) return from_python<Tensor>(source);
  if (!PyCallable_Check(source.ptr())) return from_python<double>(source);
  return Rate([function = nb::borrow(source)](Tensor updates) {
    const nb::object rate = function(to_python(updates));
    return is_tensor(rate) ? from_python<Tensor>(rate) : Rate(from_python<double>(rate))(updates);
  });
}

std::vector<Selector> to_selectors(const std::vector<nb::object>& items) {
  std::vector<Selector> selectors;
  for (const nb::object& item : items) {
    if (!is_tensor(item) && !nb::isinstance<nb::str>(item)) reject(item, "a regraft Tensor, a name or a pattern");
    selectors.push_back(is_tensor(item) ? Selector(from_python<Tensor>(item)) : from_python<std::string>(item));
  }
  return selectors;
}

StepOptions to_options(bool training, nb::handle clip_value, nb::handle clip_norm, int64_t accumulate) {
  return {.training = training,
          .clip_value = unless_none<double>(clip_value),
          .clip_norm = unless_none<double>(clip_norm),
          .accumulate = accumulate};
}

Node minimize(const Optimizer& optimizer, Tensor loss, Keys weights, bool training, Keys freeze, Float clip_value,
              Float clip_norm, int64_t accumulate) {
  // What a generator yields may be all that keeps its graph alive.
  const std::vector<nb::object> chosen = one_or_many(weights);
  const std::vector<nb::object> frozen = one_or_many(freeze);
  StepOptions options = to_options(training, clip_value, clip_norm, accumulate);
  if (!weights.is_none()) options.weights = to_selectors(chosen);
  if (!freeze.is_none()) options.freeze = to_selectors(frozen);
  return optimizer.minimize(loss, options);
}

Node apply(const Optimizer& optimizer, As<"Tensor | Iterable[Tensor | None]"> gradients, Keys weights, bool training,
           Float clip_value, Float clip_norm, int64_t accumulate) {
  const auto to_tensors = [](const std::vector<nb::object>& items, bool allows_none) {
    Tensors tensors;
    for (const nb::object& item : items)
      tensors.push_back(allows_none && item.is_none() ? Tensor() : from_python<Tensor>(item));
    return tensors;
  };
  return optimizer.apply(to_tensors(one_or_many(gradients), true), to_tensors(one_or_many(weights), false),
                         to_options(training, clip_value, clip_norm, accumulate));
}

void bind_schedules(nb::module_& module) {
  nb::class_<Rate>(module, "Rate", "A learning rate, as a function of how many updates have been made.")
      .def("__call__", &Rate::operator(), "updates"_a);
  const auto stepwise = [](LearningRate lr, int64_t every, double factor) {
    return step_decay(to_rate(lr), every, factor);
  };
  const auto exponential = [](LearningRate lr, double factor) { return exponential_decay(to_rate(lr), factor); };
  const auto warming = [](LearningRate lr, int64_t steps) { return warm_up(to_rate(lr), steps); };
  module
      .def("step_decay", stepwise, "lr"_a, "every"_a, "factor"_a = 0.1,
           "Multiplies by `factor` after each `every` updates.")
      .def("exponential_decay", exponential, "lr"_a, "factor"_a, "Multiplies by `factor` after each update.")
      .def("warm_up", warming, "lr"_a, "steps"_a, "Rises to where `lr` starts, and only then starts it.");
  for (const auto& entry : {std::pair("linear_decay", &linear_decay), std::pair("cosine_decay", &cosine_decay)}) {
    const auto call = [decay = entry.second](LearningRate lr, int64_t steps, double final_factor) {
      return decay(to_rate(lr), steps, final_factor);
    };
    module.def(entry.first, call, "lr"_a, "steps"_a, "final_factor"_a = 0.0,
               "Falls to `final_factor` times `lr` over `steps` updates, and stays there.");
  }
}

template <class T>
void bind_adam(nb::module_& module, const char* name, double default_decay, const char* doc) {
  const AdamOptions usual;
  const auto create = [](T* self, LearningRate lr, std::pair<double, double> betas, double eps, double weight_decay,
                         bool amsgrad) {
    new (self) T(to_rate(lr), {betas.first, betas.second, eps, weight_decay, amsgrad});
  };
  nb::class_<T, Optimizer>(module, name, doc)
      .def("__init__", create, "lr"_a = 0.001, nb::kw_only(), "betas"_a = std::pair(usual.beta1, usual.beta2),
           "eps"_a = usual.eps, "weight_decay"_a = default_decay, "amsgrad"_a = false);
}

}  // namespace

void bind_losses(nb::module_& module) {
  const auto bind = [&](const char* name, decltype(&losses::mean_squared_error) loss, const char* second,
                        const char* doc) {
    const auto call = [loss](const ops::Operand& labels, Tensor predictions, const std::string& reduction) {
      return loss(labels, predictions, to_reduction(reduction));
    };
    module.def(name, call, "labels"_a, nb::arg(second), nb::kw_only(), "reduction"_a = "mean", doc);
  };
  bind("mean_squared_error", losses::mean_squared_error, "predictions", "The L2 loss.");
  bind("mean_absolute_error", losses::mean_absolute_error, "predictions", "The L1 loss.");
  bind("sigmoid_cross_entropy", losses::sigmoid_cross_entropy, "logits", "Each label is the probability of true.");

  const auto huber = [](const ops::Operand& labels, Tensor predictions, double delta, const std::string& reduction) {
    return losses::huber(labels, predictions, delta, to_reduction(reduction));
  };
  module.def("huber", huber, "labels"_a, "predictions"_a, "delta"_a = 1.0, nb::kw_only(), "reduction"_a = "mean",
             "Half the squared error up to `delta`, and linear beyond.");

  const auto softmax = [](const ops::Operand& labels, Tensor logits, Int axis, Int ignore_index, double label_smoothing,
                          const std::string& reduction) {
    return losses::softmax_cross_entropy(
        labels, logits,
        {unless_none<int64_t>(axis), unless_none<int64_t>(ignore_index), label_smoothing, to_reduction(reduction)});
  };
  module.def("softmax_cross_entropy", softmax, "labels"_a, "logits"_a, nb::kw_only(), optional("axis"),
             optional("ignore_index"), "label_smoothing"_a = 0.0, "reduction"_a = "mean",
             "The labels are integer classes, or distributions.");

  const auto next_token = [](const Graph& graph, Key mask, Key ids, Key attention_mask, Key logits,
                             double label_smoothing, const std::string& reduction) {
    const auto given = [&](nb::handle key) { return key.is_none() ? Tensor() : to_tensor(graph, key); };
    return losses::next_token(graph, {given(mask), given(ids), given(attention_mask), given(logits), label_smoothing,
                                      to_reduction(reduction)});
  };
  module.def("next_token", next_token, "graph"_a, optional("mask"), nb::kw_only(), optional("ids"),
             optional("attention_mask"), optional("logits"), "label_smoothing"_a = 0.0, "reduction"_a = "mean",
             "A decoder's cross-entropy of each token, given those before it. Only the ids need feeding. `mask` is not "
             "zero at the tokens to learn.");

  const auto accuracy = [](Tensor labels, Tensor scores, int64_t axis, Int ignore_index) {
    return losses::accuracy(labels, scores, axis, unless_none<int64_t>(ignore_index));
  };
  module
      .def("accuracy", accuracy, "labels"_a, "scores"_a, "axis"_a = -1, optional("ignore_index"),
           "The share of the counted labels whose class has the highest score.")
      .def("binary_accuracy", losses::binary_accuracy, "labels"_a, "logits"_a,
           "The same for the arguments of `sigmoid_cross_entropy`.")
      .def("with_ratio_exposed", losses::with_ratio_exposed, "loss"_a,
           "The same loss. If a file's node divides one sum by another, `fit` can now add each up over batches and "
           "processes.");
}

void bind_optim(nb::module_& module) {
  bind_schedules(module);
  nb::class_<Optimizer>(module, "Optimizer", "A recipe for steps, which keep their state in the graph.")
      .def("minimize", minimize, "loss"_a, optional("weights"), "training"_a = false, nb::kw_only(), optional("freeze"),
           optional("clip_value"), optional("clip_norm"), "accumulate"_a = 1,
           "A step to fetch. `weights` and `freeze` are tensors, names or patterns such as `head/*`.")
      .def("apply", apply, "gradients"_a, "weights"_a, "training"_a = false, nb::kw_only(), optional("clip_value"),
           optional("clip_norm"), "accumulate"_a = 1, "A step for gradients of your own. None is skipped.");

  const auto sgd = [](SGD* self, LearningRate lr, double momentum, double dampening, double weight_decay,
                      bool nesterov) {
    new (self) SGD(to_rate(lr), {momentum, dampening, weight_decay, nesterov});
  };
  nb::class_<SGD, Optimizer>(module, "SGD", "As torch.optim.SGD.")
      .def("__init__", sgd, "lr"_a, "momentum"_a = 0.0, nb::kw_only(), "dampening"_a = 0.0, "weight_decay"_a = 0.0,
           "nesterov"_a = false);

  const auto adagrad = [](Adagrad* self, LearningRate lr, double lr_decay, double weight_decay, double initial,
                          double eps) {
    new (self) Adagrad(to_rate(lr), {lr_decay, weight_decay, initial, eps});
  };
  nb::class_<Adagrad, Optimizer>(module, "Adagrad", "As torch.optim.Adagrad.")
      .def("__init__", adagrad, "lr"_a = 0.01, nb::kw_only(), "lr_decay"_a = 0.0, "weight_decay"_a = 0.0,
           "initial_accumulator_value"_a = 0.0, "eps"_a = AdagradOptions().eps);

  const auto rmsprop = [](RMSProp* self, LearningRate lr, double alpha, double eps, double weight_decay,
                          double momentum, bool centered) {
    new (self) RMSProp(to_rate(lr), {alpha, eps, weight_decay, momentum, centered});
  };
  nb::class_<RMSProp, Optimizer>(module, "RMSProp", "As torch.optim.RMSprop.")
      .def("__init__", rmsprop, "lr"_a = 0.01, nb::kw_only(), "alpha"_a = RMSPropOptions().alpha,
           "eps"_a = RMSPropOptions().eps, "weight_decay"_a = 0.0, "momentum"_a = 0.0, "centered"_a = false);

  bind_adam<Adam>(module, "Adam", 0, "As torch.optim.Adam.");
  bind_adam<AdamW>(module, "AdamW", 0.01, "As torch.optim.AdamW.");
}

}  // namespace regraft::python
