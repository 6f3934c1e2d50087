// A loss that is chosen by name, with an input that suits a dataset's labels.
#include <algorithm>
#include <map>

#include "io/examples.h"
#include "io/records.h"
#include "ir/graph.h"
#include "nn/regularization.h"
#include "regraft/inspect.h"
#include "regraft/linear.h"
#include "regraft/named.h"
#include "regraft/text.h"
#include "train/classes.h"
#include "train/logits.h"
#include "train/token_objective.h"

namespace regraft::train {
namespace {

using data::shaped_like;

/// Nothing for a model that has no head to replace.
const char* advice_on_head(Tensor output) {
  const bool has_head = std::ranges::any_of(output.graph().linear_layers(), &Linear::is_head);
  return has_head ? "; --new-head gives the model a head that fits" : "";
}

/// `a` and `A` may well be two classes, but `cat` and `Cat.` hardly are.
void note_lookalikes(const std::vector<std::string>& classes) {
  std::map<std::string, std::string> first_spelling;
  for (const std::string& name : classes) {
    const auto [other, is_new] = first_spelling.emplace(data::folded(name), name);
    if (!is_new && name.size() > 1)
      print_note(text("{} and {} are spelt differently, so they are two classes", quote(other->second), quote(name)));
  }
}

/// Whether the labels have a value for each class, as opposed to the number of one.
bool are_distributions(const Array& labels, const Dims& output, int axis) {
  return labels.rank() == std::ssize(output) && labels.shape()[axis] > 1;
}

/// The axes of the output along which the labels may count or spread. A batch may be of any size.
std::vector<int> axes_that_fit(const Array& labels, Dims output) {
  const int last = static_cast<int>(output.size()) - 1;
  Dims dims(labels.shape().begin(), labels.shape().end());
  dims[0] = output[0];
  if (dims.size() != output.size()) return losses::axes_indexed_by(dims, output);
  std::vector<int> axes;
  for (const int axis : {last, 1}) {
    Dims one = output;
    one[axis] = 1;
    if (output[axis] != 1 && compatible(Type{DType::int64, dims}, Type{DType::int64, one})) axes.push_back(axis);
  }
  if (!axes.empty()) return axes;

  Graph graph;
  const Tensor input = graph.input("labels", Dims(labels.shape().begin(), labels.shape().end()));
  const auto fit_of = [&](int axis) {
    if (labels.shape()[axis] == 1) return int64_t{-1};
    return graph.run(losses::distribution_fit(input, axis), {{input, labels}}).to_integers()[0];
  };
  const int64_t lead = fit_of(1) - fit_of(last);
  if (lead <= 0) axes.push_back(last);
  if (lead >= 0) axes.push_back(1);
  return axes;
}

/// How many outputs a head needs for these labels.
int64_t head_size(const std::string& loss, Tensor output, const data::Examples& examples,
                  const std::vector<std::string>& order, const ObjectiveOptions& options) {
  const Array& labels = examples.labels;
  const bool is_softmax = loss == "cross-entropy";
  if (!examples.classes.empty()) return is_softmax ? std::ssize(order.empty() ? examples.classes : order) : 1;
  const Dims dims = output.shape().value_or(Dims(2, Dim::unknown()));
  int64_t width = 1;
  if (labels.rank() > 1 && labels.rank() == std::ssize(dims)) {
    // The axis on which the old head and the labels disagree.
    int axis = 1;
    while (axis + 1 < labels.rank() && (!dims[axis].is_static() || dims[axis] == labels.shape()[axis])) ++axis;
    width = labels.shape()[options.class_axis ? wrap_axis(*options.class_axis, labels.rank()) : axis];
  }
  if (!is_softmax || width > 1) return width;
  int64_t last = 1;
  for (const int64_t label : labels.cast(DType::int64).to_integers())
    last = label == options.ignore_index ? last : std::max(last, std::min(label, INT64_MAX - 1));
  return last + 1;
}

class SupervisedLoss {
 public:
  /// Adds an input for the labels, to suit those of `examples`, and the loss of `output` against it.
  SupervisedLoss(std::string name, Tensor output, const data::Examples& examples, std::vector<std::string> order,
                 const ObjectiveOptions& options);

  Tensor loss() const { return loss_; }
  const NamedTensors& metrics() const { return metrics_; }
  void feed_labels(data::Examples& examples) const { examples.arrays.emplace_back(labels_, conformed(examples)); }

 private:
  /// Of the output, with a rank for one that has none.
  Dims output_dims() const { return output_.shape().value_or(Dims(2, Dim::unknown())); }
  int choose_class_axis(const Array& labels) const;
  void number_classes(std::vector<std::string> classes);
  Array conformed(const data::Examples& examples) const;
  Array as_classes(const Array& labels) const;
  void check_range(const Array& labels) const;

  std::string name_;
  Tensor output_;
  /// Set for softmax cross-entropy.
  std::optional<int> class_axis_;
  std::optional<int64_t> ignore_index_;
  /// Of the words or folders, unless they are the numbers themselves.
  std::vector<std::string> order_;
  Tensor labels_;
  Tensor loss_;
  NamedTensors metrics_;
};

SupervisedLoss::SupervisedLoss(std::string name, Tensor output, const data::Examples& examples,
                               std::vector<std::string> order, const ObjectiveOptions& options)
    : name_(std::move(name)), output_(output), ignore_index_(options.ignore_index), order_(std::move(order)) {
  if (examples.labels.rank() == 0) fail("the labels must have a row for each example, but are a scalar");
  if (name_ == "cross-entropy") {
    const std::optional<int64_t> given = options.class_axis;
    class_axis_ =
        given ? wrap_axis(*given, static_cast<int>(output_dims().size())) : choose_class_axis(examples.labels);
    if (output_dims()[*class_axis_] == 1)
      fail("{} has one class; use --loss sigmoid-cross-entropy, --new-head, or --class-axis", output_);
  }
  if (!examples.classes.empty() && order_.empty()) number_classes(examples.classes);
  const Array labels = conformed(examples);
  if (class_axis_ && is_float(labels.dtype())) {
    const int64_t count = labels.shape()[*class_axis_];
    if (const Dim outputs = output_dims()[*class_axis_]; outputs.is_static() && outputs != count)
      fail("the labels have {} classes, but {} has {}{}", count, output_, outputs, advice_on_head(output_));
  }
  Graph graph = output.graph();
  Dims dims(labels.shape().begin(), labels.shape().end());
  dims[0] = Dim::unknown();
  labels_ = graph.input(graph->unique_name("labels"), dims, labels.dtype());

  if (name_ == "mse") loss_ = losses::mean_squared_error(labels_, output);
  if (name_ == "l1") loss_ = losses::mean_absolute_error(labels_, output);
  if (name_ == "huber") loss_ = losses::huber(labels_, output);
  if (name_ == "sigmoid-cross-entropy") {
    loss_ = losses::sigmoid_cross_entropy(labels_, output);
    metrics_ = {{"accuracy", losses::binary_accuracy(labels_, output)}};
  }
  if (!class_axis_) return;
  const int64_t axis = output.has_rank() ? *class_axis_ : options.class_axis.value_or(-1);
  loss_ = losses::softmax_cross_entropy(labels_, output, {axis, ignore_index_, options.label_smoothing.value_or(0)});
  const Tensor truth = is_float(labels.dtype()) ? ops::argmax(labels_, axis) : labels_;
  metrics_ = {{"accuracy", losses::accuracy(truth, output, axis, ignore_index_)}};
}

int SupervisedLoss::choose_class_axis(const Array& labels) const {
  const Dims dims = output_dims();
  const int last = wrap_axis(-1, static_cast<int>(dims.size()));
  if (dims.size() < 3) return last;
  if (const std::optional<int> own = losses::final_activation_of(output_).axis) return *own;
  // One label for each example, as for [batch, classes, 1, 1].
  if (labels.rank() < last) return dims[last] == 1 ? 1 : last;
  std::vector<int> axes = axes_that_fit(labels, dims);
  // The number of classes is never left open.
  const auto is_open = [&](int axis) { return !dims[axis].is_static(); };
  if (!std::ranges::all_of(axes, is_open)) std::erase_if(axes, is_open);
  if (axes.size() > 1) {
    fail("cannot tell from the labels, {}, which axis of {} holds the classes; pass --class-axis 1 or --class-axis -1",
         labels, output_);
  }
  return axes.empty() ? last : axes[0];
}

/// Folders that are named by numbers keep them, if the model has such classes.
void SupervisedLoss::number_classes(std::vector<std::string> classes) {
  const bool are_numbers = data::are_numbers(classes);
  const bool classifies = name_.ends_with("cross-entropy");
  if (!classifies && !are_numbers)
    fail("--loss {} needs plain numbers as labels, but they are words such as {}", name_, quote(classes[0]));
  note_lookalikes(classes);
  if (name_ == "sigmoid-cross-entropy" && classes.size() > 2)
    fail("--loss {} tells two classes apart, but there are {}; use cross-entropy", name_, classes.size());
  const Dim outputs = class_axis_ ? output_dims()[*class_axis_] : Dim(2);
  const int64_t limit = outputs.is_static() ? outputs.size() : INT64_MAX;
  if (are_numbers) std::ranges::stable_sort(classes, {}, parse_integer);
  if (are_numbers && (!classifies || (parse_integer(classes[0]) >= 0 && parse_integer(classes.back()) < limit))) {
    print_note(text("the {} classes are numbered as they are named: {}", classes.size(), quote_all(classes)));
    return;
  }
  if (limit < std::ssize(classes) || (class_axis_ && outputs.is_static() && limit > std::ssize(classes))) {
    fail("the data has {} classes ({}), but {} has {}{}{}", classes.size(), quote_all(classes), output_,
         limit < std::ssize(classes) ? "only " : "", limit, advice_on_head(output_));
  }
  print_note(text("the {} classes are numbered from 0: {}", classes.size(), quote_all(classes)));
  order_ = std::move(classes);
}

Array SupervisedLoss::conformed(const data::Examples& examples) const {
  if (examples.labels.rank() == 0) fail("the labels must have a row for each example, but are a scalar");
  Array labels = numbered_labels(examples, order_);
  const DType wide = output_.dtype() == DType::float64 ? DType::float64 : DType::float32;
  if (!class_axis_) {
    labels = shaped_like(labels, output_.shape()).cast(wide);
  } else {
    labels = are_distributions(labels, output_dims(), *class_axis_) ? labels.cast(wide) : as_classes(labels);
  }
  if (name_.ends_with("cross-entropy")) check_range(labels);
  return labels;
}

Array SupervisedLoss::as_classes(const Array& labels) const {
  const Array whole = labels.cast(DType::int64);
  if (whole.to_doubles() != labels.to_doubles())
    fail("cross-entropy needs whole numbers as labels, or one probability for each class");
  Dims dims = output_dims();
  Shape shape = labels.shape();
  if (shape.size() == dims.size()) shape.erase(shape.begin() + *class_axis_);
  dims.erase(dims.begin() + *class_axis_);
  return shaped_like(whole.reshaped(shape), dims);
}

/// The loss checks them too, but only when their batch comes, which may be hours later.
void SupervisedLoss::check_range(const Array& labels) const {
  // The labels of masked steps may be anything.
  if (ops::mask_of(output_)) return;
  const auto refuse_outside = [&](const auto& values, const auto& is_allowed, const std::string& expected) {
    const auto bad = std::ranges::find_if_not(values, is_allowed);
    if (bad == values.end()) return;
    fail("example {} has the label {}, but --loss {} needs {}",
         (bad - values.begin()) / (labels.size() / labels.shape()[0]) + 1, *bad, name_, expected);
  };
  if (is_float(labels.dtype())) {
    const Array narrow = labels.cast(DType::float32);
    refuse_outside(
        narrow.values<float>(),
        [](float x) { return x >= -losses::kRangeTolerance && x <= 1 + losses::kRangeTolerance; },
        "probabilities from 0 to 1");
    return;
  }
  const Dim outputs = output_dims()[*class_axis_];
  const int64_t last = outputs.is_static() ? outputs.size() - 1 : INT64_MAX;
  const auto is_allowed = [&](int64_t x) { return (x >= 0 && x <= last) || x == ignore_index_; };
  // The advice takes a walk through the graph.
  if (std::ranges::all_of(labels.values<int64_t>(), is_allowed)) return;
  refuse_outside(
      labels.values<int64_t>(), is_allowed,
      text("classes from 0 to {}; --ignore-index leaves a label out{}", outputs - 1, advice_on_head(output_)));
}

}  // namespace

bool is_loss_name(const std::string& name) {
  return name == "mse" || name == "l1" || name == "huber" || name == "cross-entropy" ||
         name == "sigmoid-cross-entropy" || name == "next-token";
}

Objective attach_loss(const std::string& name, Tensor output, const data::Source& source,
                      const ObjectiveOptions& options) {
  if (!is_loss_name(name))
    throw UsageError(
        text("expected mse, l1, huber, cross-entropy, sigmoid-cross-entropy or next-token, got {}", quote(name)));
  if (name == "next-token") return attach_next_token(output, source, options);
  if (name != "cross-entropy" && (options.class_axis || options.ignore_index || options.label_smoothing))
    throw UsageError("--class-axis, --ignore-index and --label-smoothing apply to --loss cross-entropy");
  Graph graph = output.graph();
  const data::Wanted wanted{missing_inputs(graph, {output}, options.feeds), name_among(graph.outputs(), output)};
  std::optional<SupervisedLoss> made;
  data::Datasets datasets = bind_examples(source, options.validation, wanted, [&](data::Examples& examples) {
    if (!made && options.new_head) {
      const int64_t size = head_size(name, output, examples, chosen_classes(source), options);
      const NamedTensors weights = graph.replace_head(size, options.seed);
      print_note(text("the new head has {} outputs, and the weights {}", size, quote_names(weights)));
      output = graph[wanted.labelled.value()];
    }
    if (!made) made.emplace(name, output, examples, chosen_classes(source), options);
    made->feed_labels(examples);
  });
  return {made.value().loss(), made.value().metrics(), std::move(datasets)};
}

}  // namespace regraft::train
