// regraft.train.
#include "regraft/train.h"

#include <nanobind/stl/optional.h>

#include <algorithm>
#include <set>

#include "bindings.h"
#include "costs.h"
#include "data.h"
#include "device.h"
#include "gil.h"
#include "regraft/message.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using namespace train;

/// Examples that a Python function loads. Its inputs may be names, so it becomes a Dataset only once it meets a graph.
struct LazyDataset {
  std::vector<nb::object> inputs;
  int64_t size;
  nb::object load;
  std::optional<std::string> fingerprint;
};

/// With the graph that keeps its tensors valid.
template <class T>
struct WithGraph : T {
  Graph graph;
};
using BoundDataset = WithGraph<Dataset>;

std::optional<data::Source> to_source(nb::handle source) {
  return nb::isinstance<data::Source>(source) ? std::optional(nb::cast<data::Source>(source)) : std::nullopt;
}

/// Whether it lists examples that are not all of one length.
bool is_ragged(nb::handle rows) {
  const bool holds_objects =
      nb::hasattr(rows, "dtype") && nb::getattr(rows.attr("dtype"), "hasobject", nb::none()).is(nb::bool_(true));
  if (!holds_objects && !nb::isinstance<nb::list>(rows) && !nb::isinstance<nb::tuple>(rows)) return false;
  std::set<size_t> lengths;
  for (const nb::handle row : rows) lengths.insert(nb::len_hint(row));
  return lengths.size() > 1;
}

/// Makes the library's arguments, and keeps alive the arrays that they view.
class Converter {
 public:
  explicit Converter(Graph graph) : graph_(std::move(graph)) {}

  Feeds feeds(nb::handle mapping, const char* what) {
    Feeds result;
    for (const auto& [key, value] : items_of(mapping, what))
      result.emplace_back(to_tensor(graph_, key), arrays_.emplace_back(value).view);
    return result;
  }

  Dataset arrays_or_sequences(nb::handle mapping, const char* what, Tensor loss, const Feeds& padding) {
    const auto items = items_of(mapping, what);
    const std::optional<losses::TokenInputs> tokens = losses::token_inputs_of(loss);
    const auto has_lengths = [&](const auto& item) {
      return is_ragged(item.second) || (tokens && to_tensor(graph_, item.first) == tokens->ids);
    };
    if (std::ranges::none_of(items, has_lengths)) return Dataset(feeds(mapping, what));
    Sequences sequences;
    for (const auto& [key, rows] : items) {
      sequences.emplace_back(to_tensor(graph_, key), std::vector<Array>());
      for (const nb::handle row : rows) sequences.back().second.push_back(from_python<Array>(row));
    }
    return batch_sequences(sequences, loss, padding);
  }

  Dataset dataset(nb::handle source, const char* what, Tensor loss, const Feeds& padding) {
    if (nb::isinstance<BoundDataset>(source)) return nb::cast<const BoundDataset&>(source);
    if (!nb::isinstance<LazyDataset>(source)) return arrays_or_sequences(source, what, loss, padding);
    const auto& lazy = nb::cast<const LazyDataset&>(source);
    Tensors inputs;
    for (const nb::object& input : lazy.inputs) inputs.push_back(to_tensor(graph_, input));
    Dataset dataset(inputs, lazy.size, [&lazy](const std::vector<int64_t>& examples) {
      const WithGil gil;
      std::vector<Array> batch;
      for (const nb::object& array : one_or_many(lazy.load(to_python(Array(examples)))))
        batch.push_back(from_python<Array>(array));
      return batch;
    });
    if (lazy.fingerprint) dataset.fingerprint = [&lazy] { return *lazy.fingerprint; };
    return dataset;
  }

 private:
  Graph graph_;
  std::vector<BorrowedArray> arrays_;
};

std::optional<std::string> to_optional_path(nb::handle source) {
  return source.is_none() ? std::nullopt : std::optional(to_path(source));
}

History fit_from_python(Node step, Key loss, As<"Feeds | Dataset | BoundDataset | regraft.data.Source"> data, Int steps,
                        Int epochs, Int batch_size, bool shuffle, uint64_t seed,
                        As<"float | Feeds | Dataset | BoundDataset | regraft.data.Source"> validation,
                        Int validate_every, As<"Mapping[str, Key]"> metrics, Str keep_best,
                        std::optional<bool> maximize, Int patience, FeedDict feeds, bool training,
                        ByteCount memory_budget, PrecisionName precision, DeviceName device, FeedDict padding,
                        Path checkpoint, Int checkpoint_every, bool resume, Path logdir, bool progress,
                        bool data_parallel, As<"Callable[[Report], bool | None]"> on_step) {
  const Graph graph = step.graph();
  Converter convert(graph);
  FitOptions options{.steps = unless_none<int64_t>(steps),
                     .epochs = unless_none<int64_t>(epochs),
                     .batch_size = unless_none<int64_t>(batch_size),
                     .shuffle = shuffle,
                     .seed = seed,
                     .validate_every = unless_none<int64_t>(validate_every),
                     .keep_best = unless_none<std::string>(keep_best),
                     .maximize = maximize,
                     .patience = unless_none<int64_t>(patience),
                     .feeds = convert.feeds(feeds, "feeds"),
                     .run = {.training = training,
                             .memory_budget = to_bytes(memory_budget),
                             .precision = to_precision(precision),
                             .device = to_device_name(device)},
                     .padding = convert.feeds(padding, "padding"),
                     .checkpoint = to_optional_path(checkpoint),
                     .checkpoint_every = unless_none<int64_t>(checkpoint_every),
                     .resume = resume,
                     .logdir = to_optional_path(logdir),
                     .progress = progress,
                     .data_parallel = data_parallel};
  const Tensor objective = to_tensor(graph, loss);
  const std::optional<data::Source> held_out = to_source(validation);
  if (!validation.is_none() && !held_out && !nb::try_cast(validation, std::get<double>(options.validation)))
    options.validation = convert.dataset(validation, "validation", objective, options.padding);
  options.metrics = to_named_tensors(graph, metrics, "metrics");

  options.on_step = [on_step](const Report& report) {
    const WithGil gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const nb::object answer = on_step.is_none() ? nb::none() : on_step(Report(report));
    return answer.is_none() || static_cast<bool>(nb::bool_(answer));
  };
  const std::optional<data::Source> source = to_source(data);
  data::Datasets datasets = source ? data::bind(*source, objective, options, held_out)
                                   : data::Datasets{convert.dataset(data, "data", objective, options.padding)};
  if (held_out && !source) datasets.validation = data::bind(*held_out, objective, options).training;
  if (datasets.validation) options.validation = *datasets.validation;
  const WithoutGil released;
  return fit(step, objective, datasets.training, options);
}

void bind_objective(nb::module_& module) {
  using Self = const WithGraph<Objective>&;
  const auto attach = [](const std::string& name, Tensor output, const data::Source& source,
                         const std::optional<data::Source>& validation, FeedDict feeds, Int class_axis,
                         Int ignore_index, Float label_smoothing) {
    Converter convert(output.graph());
    const ObjectiveOptions options{unless_none<int64_t>(class_axis), unless_none<int64_t>(ignore_index),
                                   unless_none<double>(label_smoothing), convert.feeds(feeds, "feeds"), validation};
    return WithGraph<Objective>{attach_loss(name, output, source, options), output.graph()};
  };
  const auto validation = [](Self self) {
    return self.data.validation ? std::optional(BoundDataset{*self.data.validation, self.graph}) : std::nullopt;
  };
  nb::class_<BoundDataset>(module, "BoundDataset", "Examples for the inputs of one graph.")
      .def("__len__", [](const BoundDataset& self) { return self.size; });
  nb::class_<WithGraph<Objective>>(module, "Objective", "A loss, with the metrics and the data to give to `fit`.")
      .def_prop_ro("loss", [](Self self) { return self.loss; })
      .def_prop_ro("metrics", [](Self self) { return self.metrics; })
      .def_prop_ro("data",
                   [](Self self) {
                     return BoundDataset{self.data.training, self.graph};
                   })
      .def_prop_ro("validation", validation);
  module.def("attach_loss", attach, "name"_a, "output"_a, "data"_a, optional("validation"), nb::kw_only(),
             optional("feeds"), optional("class_axis"), optional("ignore_index"), optional("label_smoothing"),
             "Adds an input that suits the labels, and 'mse', 'l1', 'huber', 'cross-entropy' or "
             "'sigmoid-cross-entropy' against it; or 'next-token', whose labels are the ids.");
}

Returns<"dict[str, float]"> to_dict(const Scores& scores) {
  nb::dict dict;
  for (const auto& [name, value] : scores) dict[to_python(name)] = value;
  return dict;
}

void bind_results(nb::module_& module) {
  nb::class_<Report>(module, "Report", "What one step did.")
      .def_ro("step", &Report::step, "How many have been made, with this one and those before a resumption.")
      .def_ro("epoch", &Report::epoch, "How many whole passes over the data have been made.")
      .def_ro("learning_rate", &Report::learning_rate)
      .def_prop_ro(
          "training", [](const Report& self) { return to_dict(self.training); },
          "The loss and the metrics on this step's batch, before its update.")
      .def_prop_ro(
          "validation", [](const Report& self) { return to_dict(self.validation); },
          "The same on the validation data, if that was measured after this step.")
      .def("__repr__", [](const Report& self) {
        return text("<Report of step {}: loss {:.6g}>", self.step, self.training[0].second);
      });
  const auto steps = [](const History& self) -> Returns<"list[Report]"> {
    nb::list reports;
    for (const Report& report : self.steps) reports.append(Report(report));
    return reports;
  };
  nb::class_<ParameterCounts>(module, "ParameterCounts", "Elements of the float variables that lead to a loss.")
      .def_ro("trained", &ParameterCounts::trained)
      .def_ro("frozen", &ParameterCounts::frozen,
              "Those that nothing changes. Statistics that follow the batches are neither.")
      .def_ro("tied", &ParameterCounts::tied, "Those that several layers read, if that is known before a run.");
  nb::class_<Best>(module, "Best", "The best validation.").def_ro("step", &Best::step).def_ro("score", &Best::score);
  nb::class_<History>(module, "History", "What a call of `fit` did.")
      .def_prop_ro("steps", steps, "A report of each step that this call made.")
      .def_ro("finished", &History::finished, "False if `on_step` stopped it early.")
      .def_prop_ro(
          "best", [](const History& self) { return self.best; },
          "With `keep_best` or `patience`, the validation whose weights the graph now has.");
}

}  // namespace

std::optional<Dataset> to_dataset(const Graph& graph, nb::handle source) {
  if (!nb::isinstance<BoundDataset>(source) && !nb::isinstance<LazyDataset>(source)) return std::nullopt;
  return Converter(graph).dataset(source, "data", {}, {});
}

void bind_train(nb::module_& module) {
  bind_results(module);
  bind_objective(module);
  const auto create = [](LazyDataset* self, Keys inputs, int64_t size, const nb::callable& load, Str fingerprint) {
    new (self) LazyDataset{one_or_many(inputs), size, load, unless_none<std::string>(fingerprint)};
  };
  nb::class_<LazyDataset>(module, "Dataset",
                          "`load(indices)` gives an array for each input, with a row for each index.")
      .def("__init__", create, "inputs"_a, "size"_a, "load"_a, nb::kw_only(), optional("fingerprint"));

  const auto save = [](const Graph& graph, Path path) { save_checkpoint(graph, to_path(path)); };
  const auto load = [](const Graph& graph, Path path) { load_checkpoint(graph, to_path(path)); };
  const auto untie = [](const Graph& graph, Path path) { untie_as_in_checkpoint(graph, to_path(path)); };
  module
      .def("fit", fit_from_python, "step"_a.none(), "loss"_a, "data"_a, nb::kw_only(), optional("steps"),
           optional("epochs"), optional("batch_size"), "shuffle"_a = true, "seed"_a = 0, optional("validation"),
           optional("validate_every"), optional("metrics"), optional("keep_best"), optional("maximize"),
           optional("patience"), optional("feeds"), "training"_a = false, optional("memory_budget"),
           "precision"_a.none() = "float32", "device"_a.none() = "cpu", optional("padding"), optional("checkpoint"),
           optional("checkpoint_every"), "resume"_a = false, optional("logdir"), "progress"_a = false,
           "data_parallel"_a = false, optional("on_step"),
           "Runs `step` on batch after batch of `data`, which maps inputs to arrays or to lists of sequences, or is "
           "a Dataset or what `data.load` gives.")
      .def("save_checkpoint", save, "graph"_a, "path"_a,
           "Writes the variables, but for frozen weights that are as they were loaded.")
      .def("load_checkpoint", load, "graph"_a, "path"_a, "Sets every variable, or else none.")
      .def("untie_as_in_checkpoint", untie, "graph"_a, "path"_a,
           "Parts the tied weights that an old checkpoint holds apart. Call it before making the step.")
      .def("count_parameters", count_parameters, "step"_a, "loss"_a, "training"_a = false)
      .def("rank", rank, "This process's number among those that mpirun started.")
      .def("world_size", world_size, "How many processes mpirun started; 1 without it.");
}

}  // namespace regraft::python
