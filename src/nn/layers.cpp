// The layers of regraft/nn.h. Each is one node, which is built anew for the sizes and the mode of each run.
#include <algorithm>
#include <cfloat>

#include "nn/all.h"
#include "nn/regularization.h"
#include "ops/training.h"

namespace regraft::ops {
namespace {

/// Omitted inputs are null, and so is the lowerer while only the result's type is wanted.
using BuildLayer = std::function<Tensor(const Tensors&, const Lowerer*)>;

struct LayerParams {
  std::shared_ptr<const BuildLayer> build;
  bool operator==(const LayerParams&) const = default;
  static Attributes describe() { return {}; }
};

Tensors expand_layer(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  return {(*node.params.as<LayerParams>().build)(inputs, &lowerer)};
}

constinit const OpDef layer_op{.name = "layer", .kind = OpKind::structural, .expand = expand_layer};
constinit const OpDef batch_norm_op{
    .name = "batch_norm", .kind = OpKind::structural, .expand = expand_layer, .differentiable = {0, 3, 4}};

/// The result has the dtype of the first operand, and so do arrays of floats among the others.
Tensor add_layer(const char* name, Tensor first, const std::vector<OptionalOperand>& others, const BuildLayer& build,
                 const OpDef& op = layer_op) {
  check_operand(first);
  ir::Graph& graph = graph_of(first);
  Tensors inputs{to_float(first)};
  std::vector<size_t> positions{0};
  for (size_t i = 0; i < others.size(); ++i) {
    if (!others[i]) continue;
    const Array& array = others[i]->literal();
    if (!array) check_operand(others[i]->tensor());
    inputs.push_back(!array ? others[i]->tensor()
                            : constant(graph, is_float(array.dtype()) ? array.cast(inputs[0].dtype()) : array));
    positions.push_back(i + 1);
  }
  auto whole = [=, count = others.size() + 1](const Tensors& given, const Lowerer* lowerer) {
    Tensors all(count);
    for (size_t i = 0; i < given.size(); ++i) all[positions[i]] = given[i];
    return as(build(all, lowerer), all[0].dtype());
  };
  if (graph.stage() == ir::Graph::Stage::lowered) return whole(inputs, nullptr);
  Type type{inputs[0].dtype()};
  if (std::ranges::all_of(inputs, &Tensor::has_rank)) {
    ir::Graph scratch(graph.evaluator(), ir::Graph::Stage::lowered);
    Tensors placeholders;
    for (const Tensor input : inputs) placeholders.push_back(scratch.add_parameter({input->type()}));
    try {
      type = whole(placeholders, nullptr)->type();
    } catch (const Error& error) {
      throw error.within(name);
    }
  }
  const LayerParams params{std::make_shared<const BuildLayer>(whole)};
  return emit_typed(graph, {.op = name, .def = &op, .params = params}, inputs, {facts_for(type)}).output();
}

/// A parameter, if there is one, checked and in the dtype of `x`.
Tensor parameter_for(Tensor x, Tensor parameter, const char* name, const Dims& shape) {
  if (parameter && !compatible(parameter->type(), {parameter.dtype(), shape}))
    fail("the input {} needs {} of shape {}, got {}", x->type(), name, shape, parameter->type().dims());
  return parameter ? as(parameter, x.dtype()) : parameter;
}

Norm norm_over_last_axes(Tensor x, const Shape& shape, double eps, Tensor weight, Tensor bias) {
  const Dims sizes(shape.begin(), shape.end());
  const Dims& dims = x->type().dims();
  if (sizes.empty() || sizes.size() > dims.size() ||
      !compatible(Type{x.dtype(), sizes}, {x.dtype(), Dims(dims.end() - std::ssize(sizes), dims.end())}))
    fail("normalized_shape must be the last sizes of the input {}, got {}", x->type(), shape);
  return {axis_range(x.rank() - std::ssize(sizes), x.rank()), eps, parameter_for(x, weight, "a weight", sizes),
          parameter_for(x, bias, "a bias", sizes)};
}

Norm norm_of_channels(Tensor x, double eps, Tensor weight, Tensor bias) {
  if (x.rank() < 2) fail("expected an input of [batch, channels, ...], got {}", x->type());
  const Dims channels{x->type().dim(1)};
  return {{1}, eps, parameter_for(x, weight, "a weight", channels), parameter_for(x, bias, "a bias", channels)};
}

void check_groups(const Dim& channels, int64_t groups) {
  if (groups < 1 || (channels.is_static() && channels.size() % groups != 0))
    fail("the {} channels cannot be divided into {} groups", channels, groups);
}

void check_mask(Tensor mask, Tensor scores) {
  if (mask.dtype() != DType::boolean && !is_float(mask.dtype()))
    fail(Error::Kind::dtype, "the mask must be boolean, or floats to add, got {}; compare it with 0", mask.dtype());
  bool fits = mask.rank() <= scores.rank();
  for (int axis = -mask.rank(); fits && axis < 0; ++axis)
    fits = compatible(mask->type().dim(axis), 1) || compatible(mask->type().dim(axis), scores->type().dim(axis));
  if (!fits) fail("the mask {} does not broadcast to the scores {}", mask->type().dims(), scores->type().dims());
}

/// Queries with one head serve all those of the keys, also where only the run tells their number.
Tensor broadcast_one_head(Tensor q, Tensor k) {
  if (q.rank() < 4 || k.rank() < 4 || !compatible(q->type().dim(-3), 1) || q->type().dim(-3) == k->type().dim(-3))
    return q;
  const Tensor heads = where(equal(dim_of(q, -3), 1), dim_of(k, -3), dim_of(q, -3));
  return broadcast_to(q, {dims_between(q, 0, q.rank() - 3), heads, dims_of(q, {-2, -1})});
}

}  // namespace

Tensor layer_norm(Tensor input, const Shape& normalized_shape, const OptionalOperand& weight,
                  const OptionalOperand& bias, double eps) {
  return add_layer("layer_norm", input, {weight, bias}, [=](const Tensors& in, const Lowerer*) {
    return layer_norm(in[0], norm_over_last_axes(in[0], normalized_shape, eps, in[1], in[2]));
  });
}

Tensor rms_norm(Tensor input, const Shape& normalized_shape, const OptionalOperand& weight, std::optional<double> eps) {
  return add_layer("rms_norm", input, {weight}, [=](const Tensors& in, const Lowerer*) {
    const double epsilon = eps.value_or(in[0].dtype() == DType::float64 ? DBL_EPSILON : FLT_EPSILON);
    return rms_norm(in[0], norm_over_last_axes(in[0], normalized_shape, epsilon, in[1], {}));
  });
}

Tensor group_norm(Tensor input, int64_t num_groups, const OptionalOperand& weight, const OptionalOperand& bias,
                  double eps) {
  return add_layer("group_norm", input, {weight, bias}, [=](const Tensors& in, const Lowerer*) {
    const Norm norm = norm_of_channels(in[0], eps, in[1], in[2]);
    check_groups(in[0]->type().dim(1), num_groups);
    return group_norm(in[0], num_groups, norm);
  });
}

Tensor batch_norm(Tensor input, const OptionalOperand& running_mean, const OptionalOperand& running_var,
                  const OptionalOperand& weight, const OptionalOperand& bias, std::optional<bool> training,
                  double momentum, double eps) {
  if (running_mean.has_value() != running_var.has_value() || (!running_mean && training == false))
    fail("batch_norm: it needs both running_mean and running_var, or in training neither");
  const auto build = [=](const Tensors& in, const Lowerer* lowerer) {
    const Norm norm = norm_of_channels(in[0], eps, in[3], in[4]);
    parameter_for(in[0], in[1], "a running_mean", {in[0]->type().dim(1)});
    parameter_for(in[0], in[2], "a running_var", {in[0]->type().dim(1)});
    if (!in[1]) return batch_norm_training(in[0], norm).y;
    if (!training.value_or(lowerer && lowerer->training() && !is_frozen_norm(*lowerer, {in[3], in[4]}, in[1])))
      return batch_norm_inference(in[0], norm, in[1], in[2]);
    const BatchNormed batch = batch_norm_training(in[0], norm);
    move_statistic(in[1], batch.mean, 1 - momentum);
    move_statistic(in[2], batch.unbiased_variance, 1 - momentum);
    return batch.y;
  };
  const Tensor y = add_layer("batch_norm", input, {running_mean, running_var, weight, bias}, build,
                             running_mean ? batch_norm_op : layer_op);
  // So that a saved model trains on as this one does. Recorded as 1, the momentum would freeze the norm.
  const Tensor mean = running_mean ? running_mean->tensor() : Tensor();
  if (mean && mean->produced_by(variable_op) && momentum > 0) mean->producer().attrs[kMomentumAttribute] = 1 - momentum;
  return y;
}

Tensor dropout(Tensor input, double p, std::optional<bool> training) {
  if (!(p >= 0 && p <= 1)) fail("dropout: p must be from 0 to 1, got {}", p);
  return add_layer("dropout", input, {}, [=](const Tensors& in, const Lowerer* lowerer) {
    return p > 0 && training.value_or(lowerer && lowerer->training()) ? apply_dropout(in[0], p).values
                                                                      : identity(in[0]);
  });
}

Tensor attention(const Operand& q, const Operand& k, const Operand& v, const OptionalOperand& mask, bool causal,
                 std::optional<double> scale) {
  const Tensors qkv = unify({q, k, v}, true);
  return add_layer("attention", qkv[0], {qkv[1], qkv[2], mask}, [=](const Tensors& in, const Lowerer*) {
    if (std::min({in[0].rank(), in[1].rank(), in[2].rank()}) < 2)
      fail("expected q, k and v of [..., steps, features], got {}, {} and {}", in[0]->type(), in[1]->type(),
           in[2]->type());
    merge_dims(in[0]->type().dim(-1), in[1]->type().dim(-1), "the numbers of features of q and of k");
    merge_dims(in[1]->type().dim(-2), in[2]->type().dim(-2), "the numbers of steps of k and of v");
    const Tensor scores = attention_scores(widened(broadcast_one_head(in[0], in[1])), in[1], scale);
    const Tensor visible = causal ? visible_keys(dim_of(scores, -2), dim_of(scores, -1), {.ahead = 0}) : Tensor();
    if (!in[3]) return attend(masked_softmax(scores, {visible}), in[2]);
    check_mask(in[3], scores);
    const Tensor bias = attention_bias(extend_to_rank(in[3], 1), visible, scores.dtype());
    return attend(safe_softmax(scores + bias, bias), in[2]);
  });
}

Tensor conv_transpose(const Operand& input, const Operand& weight, const OptionalOperand& bias, const Shape& stride,
                      const Shape& padding, const Shape& output_padding, int64_t groups, const Shape& dilation) {
  const Tensors pair = unify({input, weight}, true);
  return add_layer("conv_transpose", pair[0], {pair[1], bias}, [=](const Tensors& in, const Lowerer*) {
    const int rank = in[1].rank() - 2;
    const bool is_one_image = in[0].rank() == rank + 1;
    const Tensor x = is_one_image ? expand_dims(in[0], {0}) : in[0];
    if (rank < 1 || x.rank() != rank + 2 || !compatible(x->type().dim(1), in[1]->type().dim(0)))
      fail("the input {} needs a weight of [its channels, output channels / groups, kernel...], got {}", in[0]->type(),
           in[1]->type());
    const auto each = [&](const Shape& list) { return list.size() == 1 ? Shape(rank, list[0]) : list; };
    check_groups(in[1]->type().dim(0), groups);
    const Window window = Window{each(stride), each(dilation), each(padding), each(padding)}.completed(rank);
    const Shape extra = each(output_padding);
    for (int i = 0; i < rank; ++i) {
      if (std::ssize(extra) != rank || extra[i] < 0 || extra[i] >= std::max(window.strides[i], window.dilations[i]))
        fail("expected {} output paddings, each below the stride or the dilation, got {}", rank, extra);
    }
    Tensor y = conv_transpose(x, in[1], {window, groups}, extra);
    y = add_bias(y, per_channel(parameter_for(x, in[2], "a bias", {y->type().dim(1)}), y));
    return is_one_image ? squeeze(y, {0}) : y;
  });
}

}  // namespace regraft::ops
