// From a model and its inputs to attributions, with the choices that a user would otherwise have to make.
#include "regraft/report.h"

#include <algorithm>
#include <numeric>

#include "io/image.h"
#include "nn/qdq.h"
#include "regraft/explain.h"
#include "regraft/inspect.h"
#include "regraft/named.h"
#include "report/predictions.h"
#include "train/logits.h"

namespace regraft::explain {
namespace {

using namespace ops;

/// What a method is applied to.
struct Subject {
  Tensor score;
  /// With the examples along its first axis.
  Tensor x;
  Array value;
  /// Rows like those of `x`.
  Tensor baselines;
  Tensor layer;
  /// If `x` is a batch of pictures.
  std::optional<data::Layout> layout;

  Tensor baseline() const { return mean(baselines, {0}, keep_dims); }
};

Tensor occlude(const Subject& subject, const ReportOptions& options) {
  Shape window(subject.value.shape().begin() + 1, subject.value.shape().end());
  Shape strides = window;
  const size_t first = subject.layout == data::Layout::channels_first ? 1 : 0;
  const int64_t side = options.window.value_or(
      subject.layout ? std::max<int64_t>(std::min(window[first], window[first + 1]) / 7, 1) : 1);
  for (size_t axis = first; axis < first + (subject.layout ? 2 : 1); ++axis) {
    window[axis] = side;
    strides[axis] = std::max<int64_t>(side / 2, 1);
  }
  return occlusion(subject.score, subject.x, window, strides, cast(subject.baseline(), subject.x.dtype()));
}

Tensor smooth(const Subject& subject, const ReportOptions& options) {
  const auto [low, high] = std::ranges::minmax(subject.value.to_doubles());
  return smooth_grad(subject.score, subject.x, options.samples, options.noise.value_or(0.15 * (high - low)));
}

struct Method {
  const char* name;
  Tensor (*build)(const Subject&, const ReportOptions&);
  /// Whether its attributions add up to the change of the score.
  bool is_complete = false;
};

constexpr Method kMethods[] = {
    {"grad-cam", [](const Subject& s, const ReportOptions& o) { return grad_cam(s.score, s.layer, o.channel_axis); }},
    {"integrated-gradients",
     [](const Subject& s, const ReportOptions& o) { return integrated_gradients(s.score, s.x, s.baseline(), o.steps); },
     true},
    {"deep-lift", [](const Subject& s, const ReportOptions&) { return deep_lift(s.score, s.x, s.baseline()); }, true},
    {"gradient-shap",
     [](const Subject& s, const ReportOptions& o) { return gradient_shap(s.score, s.x, s.baselines, o.samples); }},
    {"saliency", [](const Subject& s, const ReportOptions&) { return saliency(s.score, s.x); }},
    {"guided-backprop", [](const Subject& s, const ReportOptions&) { return guided_backprop(s.score, s.x); }},
    {"smooth-grad", smooth},
    {"occlusion", occlude},
};

const Method& find_method(std::string name) {
  std::ranges::replace(name, '_', '-');
  std::vector<std::string> names;
  for (const Method& method : kMethods) {
    if (name == method.name) return method;
    names.emplace_back(method.name);
  }
  throw UsageError(text("there is no method {}; they are {}", quote(name), quote_all(names)));
}

/// The floats that a quantised tensor stands for. An input has no quantiser before it, but its reader names them.
Tensor floats_of(Tensor x) {
  const std::string name = x.name() + "/dequantized";
  return is_integer(x.dtype()) && x.graph().contains(name) ? x.graph()[name] : dequantized(x);
}

bool lacks_floats(const NamedTensors::value_type& named) { return !is_float(floats_of(named.second).dtype()); }

Tensor only_output(const Graph& graph) {
  NamedTensors outputs = graph.outputs();
  if (outputs.size() > 1) std::erase_if(outputs, lacks_floats);
  if (outputs.size() == 1) return outputs[0].second;
  throw UsageError(text("choose an output with --of; the model's are: {}", quote_names(graph.outputs())));
}

Tensors explained_inputs(const Graph& graph, Tensor output, const data::Inputs& inputs) {
  if (inputs.pictures.size() == 1) return {inputs.pictures.begin()->first};
  NamedTensors needed = missing_inputs(graph, {output});
  if (needed.size() > 1) std::erase_if(needed, lacks_floats);
  if (needed.empty())
    throw UsageError("no input holds floats; choose a tensor with --wrt, such as the embeddings, or tokens to occlude");
  return values_of(needed);
}

/// The pictures that are fed, with their levels stretched to [0, 1].
Array as_pictures(const Array& value, data::Layout layout) {
  Graph graph;
  const Tensor x = cast(graph.constant(value), DType::float32);
  const Tensor levels = x - min(x, {1, 2, 3}, keep_dims);
  const Tensor scaled = levels / maximum(max(levels, {1, 2, 3}, keep_dims), 1e-30);
  return graph.run(layout == data::Layout::channels_first ? transpose(scaled, {0, 2, 3, 1}) : scaled);
}

/// It works on a graft of the model, which may be cut up and added to.
class Reporter {
 public:
  Reporter(const Graph& model, const data::Inputs& inputs, const ReportOptions& options)
      : model_(model), inputs_(inputs), options_(options), copy_(graph_.graft(model)) {
    for (const auto& [tensor, value] : inputs.feeds) feeds_.emplace_back(copy_[tensor], value);
    run_ = options.run;
    for (Tensor& kept : run_.keep) kept = copy_[kept];
  }

  Report run() {
    std::vector<std::string> methods = options_.methods;
    for (const std::string& name : methods) find_method(name);
    const Tensor of = floats_of(options_.of ? options_.of : only_output(model_));
    chosen_ = options_.wrt ? Tensors{options_.wrt} : explained_inputs(model_, of, inputs_);
    std::ranges::transform(chosen_, std::back_inserter(sources_), floats_of);

    std::vector<Fetch> fetches = {copy_[of]};
    for (const Tensor source : sources_) fetches.emplace_back(copy_[source]);
    const std::vector<Array> results = graph_.run(fetches, feeds_, run_);
    values_.assign(results.begin() + 1, results.end());
    const Array rows = as_class_rows(of, results[0], batch_size());
    examples_ = rows.shape()[0];

    Report report = predict(of, rows);
    Subject subject = subject_for(score_of(copy_[of], report.targets, rows.shape()[1]));
    describe(subject, report);
    if (methods.empty()) methods = {subject.layout || subject.layer ? "grad-cam" : "integrated-gradients"};
    for (const std::string& name : methods) report.attributions.push_back(apply(find_method(name), subject));
    return report;
  }

 private:
  /// A vector is one example, unless its length is open.
  int64_t batch_size() const {
    for (size_t i = 0; i < values_.size(); ++i) {
      const PartialShape declared = sources_[i].shape();
      const bool is_open = declared && declared->size() == 1 && !declared->front().is_static();
      if (values_[i].rank() > 1 || is_open) return values_[i].shape()[0];
    }
    return 1;
  }

  Report predict(Tensor output, const Array& rows) const {
    const int64_t classes = rows.shape()[1];
    Report report{
        top_classes(output, rows, options_.target ? std::max(classes, options_.top) : options_.top, options_.labels)};
    const int64_t chosen = options_.target ? find_class(*options_.target, classes, options_.labels) : -1;
    for (std::vector<Prediction>& all : report.predictions) {
      report.targets.push_back(chosen < 0 ? all[0] : *std::ranges::find(all, chosen, &Prediction::index));
      all.resize(std::clamp<int64_t>(options_.top, 1, classes));
    }
    return report;
  }

  /// A sure answer saturates a softmax, which would leave next to no gradient.
  Tensor score_of(Tensor output, const std::vector<Prediction>& targets, int64_t classes) const {
    if (const losses::FinalActivation last = losses::final_activation_of(output);
        last.activation != losses::Activation::none)
      output = losses::logits_of(output, last, last.activation, last.axis.value_or(-1));
    if (!is_float(output.dtype())) output = cast(output, DType::float32);
    Shape indices(targets.size());
    std::ranges::transform(targets, indices.begin(), &Prediction::index);
    return class_score(reshape(output, {-1, classes}), Array(indices));
  }

  /// What one example holds of a source.
  Shape row_shape(size_t source) const {
    const Shape& shape = values_[source].shape();
    const bool is_batch = !shape.empty() && shape[0] == examples_;
    if (values_[source].size() == 0 || (!is_batch && examples_ > 1))
      fail("{} is {}, and has no row for each of {} examples; choose with --wrt", quote(sources_[source].name()),
           values_[source], examples_);
    const Shape row(shape.begin() + (is_batch ? 1 : 0), shape.end());
    return sources_.size() > 1 || row.empty() ? Shape{element_count(row)} : row;
  }

  Tensor as_rows(Tensor x, size_t source) const {
    Shape shape = row_shape(source);
    shape.insert(shape.begin(), -1);
    return reshape(x, shape);
  }

  Tensor baselines_of(size_t source) {
    const Shape row = row_shape(source);
    const auto* feeds = std::get_if<Feeds>(&options_.baseline);
    if (!feeds) {
      const Tensor level = graph_.constant(Array::scalar(std::get<double>(options_.baseline)));
      return as_rows(broadcast_to(level, row), source);
    }
    const auto given = std::ranges::find(*feeds, chosen_[source], &Feeds::value_type::first);
    if (given == feeds->end()) fail("the baseline has no value for {}", sources_[source]);
    const Shape& shape = given->second.shape();
    const bool fits = sources_.size() > 1 || row.size() == 1 ||
                      (shape.size() >= row.size() && std::equal(row.rbegin(), row.rend(), shape.rbegin()));
    if (!fits || given->second.size() == 0 || given->second.size() % element_count(row) != 0)
      fail("the baseline is {}, but an example of {} is {}", given->second, quote(sources_[source].name()), row);
    const Array value = chosen_[source] == sources_[source] ? given->second : model_.run(sources_[source], {*given});
    return as_rows(graph_.constant(value.cast(DType::float64)), source);
  }

  /// Inputs that are several, or are no batch, are first made into one batch, so that a method moves them together.
  Subject subject_for(Tensor score) {
    std::vector<Operand> parts;
    std::vector<Operand> baselines;
    for (size_t i = 0; i < sources_.size(); ++i) {
      parts.emplace_back(as_rows(copy_[sources_[i]], i));
      baselines.emplace_back(baselines_of(i));
    }
    Subject subject{score, copy_[sources_[0]], values_[0], {}, options_.layer ? copy_[options_.layer] : Tensor(), {}};
    if (sources_.size() > 1 || std::ssize(row_shape(0)) + 1 != values_[0].rank()) {
      subject.x = concatenate(parts, 1);
      subject.value = graph_.run(subject.x, feeds_);
      std::vector<std::pair<Tensor, Tensor>> replacements;
      for (int64_t start = 0; const Array& value : values_) {
        const Tensor source = copy_[sources_[replacements.size()]];
        const int64_t width = row_shape(replacements.size())[0];
        const Tensor part = index(subject.x, {Slice{}, Slice{start, start + width}});
        replacements.emplace_back(source, cast(reshape(part, value.shape()), source.dtype()));
        start += width;
      }
      const Tensors copies =
          graph_.copy_with(subject.layer ? Tensors{score, subject.layer} : Tensors{score}, replacements);
      subject.score = copies[0];
      if (subject.layer) subject.layer = copies[1];
    }
    subject.baselines =
        cast(concatenate(baselines, 1), is_float(subject.x.dtype()) ? subject.x.dtype() : DType::float64);
    return subject;
  }

  /// Finds out whether the examples are pictures, rows of a table, or neither.
  void describe(Subject& subject, Report& report) const {
    report.inputs = subject.value;
    const Shape& shape = subject.value.shape();
    if (const auto found = inputs_.pictures.find(chosen_[0]); found != inputs_.pictures.end() && sources_.size() == 1) {
      const Shape& sizes = found->second.shape();
      report.pictures = found->second.reshaped({1, sizes[0], sizes[1], sizes[2]});
      if (shape.size() == 4)
        subject.layout = shape == report.pictures.shape() ? data::Layout::channels_last : data::Layout::channels_first;
    } else if (shape.size() == 4) {
      subject.layout = data::layout_of(Dims(shape.begin(), shape.end()), data::Layout::detect);
      if (subject.layout) report.pictures = as_pictures(subject.value, *subject.layout);
    } else if (shape.size() == 2) {
      for (size_t i = 0; i < sources_.size(); ++i) add_features(i, report.features);
    }
  }

  void add_features(size_t source, std::vector<std::string>& features) const {
    const Tensor input = chosen_[source];
    const auto read = inputs_.column_names.find(input);
    std::vector<std::string> names = read == inputs_.column_names.end() ? std::vector<std::string>() : read->second;
    if (names.empty()) names = column_names(input);
    const int64_t count = row_shape(source)[0];
    const std::string own = name_among(model_.inputs(), input);
    for (int64_t i = 0; i < count; ++i)
      features.push_back(std::ssize(names) == count ? names[i] : count == 1 ? own : text("{}[{}]", own, i));
  }

  Attribution apply(const Method& method, const Subject& subject) const {
    try {
      const Tensor values = method.build(subject, options_);
      if (!method.is_complete) return {method.name, graph_.run(values, feeds_, run_)};
      const Tensor delta = convergence_delta(subject.score, subject.x, values, subject.baseline());
      const Tensor change = sum(reshape(values, {examples_, -1}), {1}) - delta;
      const std::vector<Array> results = graph_.run({values, change, delta}, feeds_, run_);
      return {method.name, results[0], results[1].to_doubles(), results[2].to_doubles()};
    } catch (const Error& error) {
      throw error.within(method.name);
    }
  }

  const Graph& model_;
  const data::Inputs& inputs_;
  const ReportOptions& options_;
  Graph graph_;
  Graft copy_;
  Feeds feeds_;
  RunOptions run_;
  /// The model's own tensors that are explained; the same, but floats in place of levels; and the values of those.
  Tensors chosen_;
  Tensors sources_;
  std::vector<Array> values_;
  int64_t examples_ = 0;
};

}  // namespace

Report report(const Graph& graph, const data::Inputs& inputs, const ReportOptions& options) {
  return Reporter(graph, inputs, options).run();
}

}  // namespace regraft::explain
