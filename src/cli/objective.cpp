#include "cli/objective.h"

#include <algorithm>

#include "cli/files/records.h"
#include "cli/parsing.h"
#include "cli/terminal.h"
#include "nn/regularization.h"
#include "regraft/graph.h"
#include "train/classes.h"
#include "train/logits.h"

namespace regraft::cli {
namespace {

bool is_whole(const std::string& name) { return parse_integer(name).has_value(); }

/// `a` and `A` may well be two classes, but `cat` and `Cat.` hardly are.
void note_lookalikes(const std::vector<std::string>& classes) {
  std::map<std::string, std::string> first_spelling;
  for (const std::string& name : classes) {
    const auto [other, is_new] = first_spelling.emplace(files::folded(name), name);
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

}  // namespace

bool is_known_loss(const std::string& name) {
  return name == "mse" || name == "l1" || name == "huber" || name == "cross-entropy" || name == "sigmoid-cross-entropy";
}

Objective::Objective(const TrainArguments& arguments, Tensor output, const Examples& examples)
    : name_(*arguments.loss), output_(output), ignore_index_(arguments.ignore_index) {
  if (examples.labels.rank() == 0) fail("the labels must have a row for each example, but are a scalar");
  if (name_ == "cross-entropy") {
    const std::optional<int64_t> given = arguments.class_axis;
    class_axis_ =
        given ? wrap_axis(*given, static_cast<int>(output_dims().size())) : choose_class_axis(examples.labels);
    if (output_dims()[*class_axis_] == 1)
      fail("{} has one class; use --loss sigmoid-cross-entropy, or --class-axis", output_);
  }
  if (!examples.classes.empty()) number_classes(examples.classes);
  const Array labels = conformed(examples);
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
  const int64_t axis = output.has_rank() ? *class_axis_ : arguments.class_axis.value_or(-1);
  loss_ = losses::softmax_cross_entropy(labels_, output, {axis, ignore_index_, arguments.label_smoothing.value_or(0)});
  const Tensor truth = is_float(labels.dtype()) ? ops::argmax(labels_, axis) : labels_;
  metrics_ = {{"accuracy", losses::accuracy(truth, output, axis, ignore_index_)}};
}

Dims Objective::output_dims() const { return output_.shape().value_or(Dims(2, Dim::unknown())); }

int Objective::choose_class_axis(const Array& labels) const {
  const Dims dims = output_dims();
  const int last = wrap_axis(-1, static_cast<int>(dims.size()));
  if (dims.size() < 3) return last;
  if (const std::optional<int> own = losses::ending_of(output_).axis) return *own;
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
void Objective::number_classes(std::vector<std::string> classes) {
  const bool are_numbers = std::ranges::all_of(classes, is_whole);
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
  if (limit < std::ssize(classes))
    fail("the data has {} classes ({}), but {} has only {}", classes.size(), quote_all(classes), output_, limit);
  print_note(text("the {} classes are numbered from 0: {}", classes.size(), quote_all(classes)));
  for (const std::string& name : classes) numbers_.emplace(name, numbers_.size());
}

Array Objective::conformed(const Examples& examples) const {
  Array labels = examples.labels;
  if (labels.rank() == 0) fail("the labels must have a row for each example, but are a scalar");
  if (examples.classes.empty() && !numbers_.empty())
    fail("the labels for validation are numbers, but those for training are words");
  if (!examples.classes.empty()) {
    Shape numbers = labels.to_integers();
    for (int64_t& number : numbers) {
      const std::string& name = examples.classes[number];
      if (numbers_.empty() ? !is_whole(name) : !numbers_.contains(name))
        fail("the class {} of the data for validation is none of those for training", quote(name));
      number = numbers_.empty() ? *parse_integer(name) : numbers_.at(name);
    }
    labels = Array(numbers, labels.shape());
  }
  const DType wide = output_.dtype() == DType::float64 ? DType::float64 : DType::float32;
  if (!class_axis_) {
    labels = shaped_like(labels, output_.shape()).cast(wide);
  } else {
    labels = are_distributions(labels, output_dims(), *class_axis_) ? labels.cast(wide) : as_classes(labels);
  }
  if (name_.ends_with("cross-entropy")) check_range(labels);
  return labels;
}

Array Objective::as_classes(const Array& labels) const {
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
void Objective::check_range(const Array& labels) const {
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
  refuse_outside(
      labels.values<int64_t>(), [&](int64_t x) { return (x >= 0 && x <= last) || x == ignore_index_; },
      text("classes from 0 to {}; --ignore-index leaves a label out", outputs - 1));
}

void Objective::feed_labels(Examples& examples) const { examples.arrays.emplace_back(labels_, conformed(examples)); }

}  // namespace regraft::cli
