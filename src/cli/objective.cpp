#include "cli/objective.h"

#include <algorithm>

#include "cli/terminal.h"
#include "core/activation.h"
#include "core/elementwise.h"
#include "core/shape.h"
#include "regraft/graph.h"

namespace regraft::cli {
namespace {

using namespace ops;

/// The tensor that a lowered one only repeats.
Tensor original(Tensor x) {
  while (true) {
    const ir::Node& node = x->producer();
    const bool repeats = node.is(identity_op) || node.is(reshape_op) || node.is(cast_op);
    if (!repeats || !alike(node.input(x->index())->type(), x->type())) return x;
    x = node.input(x->index());
  }
}

/// Many classifiers end in the very function that the loss applies, and applying it twice would barely train. Only
/// lowering shows that, since it may be inside a function of the model's.
Tensor logits_of(Tensor output, const OpDef& last, int64_t axis = -1) {
  return defer(graph_of(output), "logits", {output}, output->type(), [&last, axis](ir::Graph&, const Tensors& in) {
    const ir::Node* node = original(in[0])->produced_by(last);
    const bool is_same =
        node && (!node->is(softmax_op) || node->params.as<OnAxis>().axis == wrap_axis(axis, in[0].rank()));
    return is_same ? node->input(0) : in[0];
  });
}

}  // namespace

bool is_known_loss(const std::string& name) {
  return name == "mse" || name == "l1" || name == "huber" || name == "cross-entropy" || name == "sigmoid-cross-entropy";
}

Objective::Objective(const TrainArguments& arguments, Tensor output, const Examples& examples)
    : output_(output), classes_(examples.classes) {
  const std::string& name = *arguments.loss;
  if (name == "cross-entropy") class_axis_ = arguments.class_axis.value_or(-1);
  if (!classes_.empty() && !name.ends_with("cross-entropy"))
    fail("--loss {} needs plain numbers as labels, but they are words such as {}", name, quote(classes_[0]));
  if (name == "sigmoid-cross-entropy" && classes_.size() > 2)
    fail("--loss {} tells two classes apart, but there are {}; use cross-entropy", name, classes_.size());
  if (!classes_.empty())
    print_note(text("the {} classes are numbered from 0: {}", classes_.size(), quote_all(classes_)));
  const Array labels = conformed(examples.labels);
  Graph graph = output.graph();
  Dims dims(labels.shape().begin(), labels.shape().end());
  dims[0] = Dim::unknown();
  labels_ = graph.input(graph->unique_name("labels"), dims, labels.dtype());

  if (name == "mse") loss_ = losses::mean_squared_error(labels_, output);
  if (name == "l1") loss_ = losses::mean_absolute_error(labels_, output);
  if (name == "huber") loss_ = losses::huber(labels_, output);
  if (name == "sigmoid-cross-entropy") {
    const Tensor logits = logits_of(output, sigmoid_op);
    loss_ = losses::sigmoid_cross_entropy(labels_, logits);
    metrics_ = {{"accuracy", mean(cast(equal(logits > 0, labels_ > 0.5), DType::float32))}};
  }
  if (!class_axis_) return;
  loss_ = losses::softmax_cross_entropy(labels_, logits_of(output, softmax_op, *class_axis_),
                                        {*class_axis_, arguments.ignore_index, arguments.label_smoothing.value_or(0)});
  const Tensor truth = is_float(labels.dtype()) ? argmax(labels_, *class_axis_) : labels_;
  const Tensor counts = arguments.ignore_index ? not_equal(truth, *arguments.ignore_index) : equal(truth, truth);
  metrics_ = {{"accuracy", sum(equal(argmax(output, *class_axis_), truth) & counts) / maximum(sum(counts), 1)}};
}

Array Objective::conformed(const Array& labels) const {
  if (labels.rank() == 0) fail("the labels must have a row for each example, but are a scalar");
  PartialShape shape = output_.shape();
  if (!class_axis_)
    return shaped_like(labels, shape).cast(is_float(output_.dtype()) ? output_.dtype() : DType::float32);

  if (!shape) shape = Dims(2, Dim::unknown());
  const int axis = wrap_axis(*class_axis_, static_cast<int>(shape->size()));
  const Dim classes = (*shape)[axis];
  if (classes == 1) fail("{} has one class; use --loss sigmoid-cross-entropy, or --class-axis", output_);
  if (classes.is_static() && classes.size() < std::ssize(classes_))
    fail("the data has {} classes, but {} has only {}", classes_.size(), output_, classes);
  const bool has_class_axis = labels.rank() == std::ssize(*shape);
  if (has_class_axis && labels.shape()[axis] > 1) return labels.cast(DType::float32);

  Shape indices = labels.shape();
  if (has_class_axis) indices.erase(indices.begin() + axis);
  const Array whole = labels.cast(DType::int64);
  if (whole.to_doubles() != labels.to_doubles())
    fail("cross-entropy needs whole numbers as labels, or one probability for each class");
  return whole.reshaped(indices);
}

void Objective::feed_labels(Examples& examples) const {
  if (examples.classes != classes_)
    fail("the classes for validation are {}, but those for training are {}", quote_all(examples.classes),
         quote_all(classes_));
  examples.arrays.emplace_back(labels_, conformed(examples.labels));
}

}  // namespace regraft::cli
