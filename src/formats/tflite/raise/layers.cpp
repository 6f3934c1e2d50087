// Products, windows and their gradients, and what the runtime can do in the same op.
#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/formulas.h"
#include "formats/images.h"
#include "formats/tflite/raise/table.h"
#include "formats/tflite/record.h"
#include "passes/activations.h"
#include "passes/patterns.h"

namespace regraft::tflite {
namespace {

using namespace ops;

Dims spatial_dims(const Type& type) { return {type.dims().begin() + 2, type.dims().end()}; }

/// A signal has a height of 1.
void add_per_axis(Attributes& options, Shape values, std::initializer_list<const char*> names) {
  if (values.size() == 1) values.insert(values.begin(), 1);
  for (size_t i = 0; i < values.size(); ++i) options[(names.end() - values.size())[i]] = values[i];
}

/// Nothing unless the padding is SAME or none.
std::optional<Attributes> window_options(const Window& window, const Type& input, const Dims& kernel) {
  const bool is_valid = window.padding == Padding::given && are_all(window.before, 0) && are_all(window.after, 0);
  if (may_hang_over(window, input.dims(), kernel) || (!is_valid && !pads_as_same(window, input.dims(), kernel)))
    return std::nullopt;
  Attributes options{{"padding", std::string(is_valid ? "VALID" : "SAME")}};
  add_per_axis(options, window.strides, {"stride_d", "stride_h", "stride_w"});
  add_per_axis(options, window.dilations, {"dilation_d_factor", "dilation_h_factor", "dilation_w_factor"});
  return options;
}

/// The zeros that a later sum may be fused into.
Tensor no_bias(Tensor weights, int64_t axis) { return zeros({dim_of(weights, axis)}, weights); }

Tensor raise_conv(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Tensor weights = n.input(1);
  const auto& [window, groups] = n.params<Convolution>();
  if (x.rank() > 5) unsupported("TFLite has no convolution with more than three spatial axes");
  std::optional<Attributes> options = window_options(window, x->type(), spatial_dims(weights->type()));
  if (!options)
    return convolve(padded_exactly(window, x, spatial_size(weights), 0), weights, {unpadded(window), groups});
  if (x.rank() == 5 && groups > 1) {
    const Tensors images = split(x, groups, 1);
    const Tensors filters = split(weights, groups, 0);
    std::vector<Operand> parts;
    for (int64_t i = 0; i < groups; ++i) parts.emplace_back(convolve(images[i], filters[i], {window}));
    return concatenate(parts, 1);
  }
  const char* op = x.rank() == 5 ? "CONV_3D" : "CONV_2D";
  Tensor filter = x.rank() == 5 ? transpose(weights, {2, 3, 4, 1, 0}) : to_image(weights);
  if (groups > 1 && weights->type().dim(1) == 1 && weights->type().dim(0).is_static()) {
    op = "DEPTHWISE_CONV_2D";
    filter = swapaxes(filter, 0, 3);
    options->insert({{"depth_multiplier", weights->type().dim(0).size() / groups},
                     {kVersion, int64_t{are_all(window.dilations, 1) ? 1 : 2}}});
  } else if (groups > 1) {
    options->emplace(kVersion, int64_t{6});
  }
  return from_image(builtin(op, {to_image(x), filter, no_bias(weights, 0)}, image_type(n.type()), *options), x.rank());
}

/// Puts `gaps[k] - 1` zeros after each element along spatial axis k.
Tensor spread_out(Tensor x, const Shape& gaps) {
  for (int64_t axis = 2; axis < x.rank(); ++axis) {
    if (gaps[axis - 2] == 1) continue;
    const Tensor rows =
        reshape(x, {count_over(x, axis_range(0, axis + 1)), 1, count_over(x, axis_range(axis + 1, x.rank()))});
    x = reshape(pad(rows, {0, 0, 0}, {0, gaps[axis - 2] - 1, 0}),
                shape_with(x, axis, dim_of(x, axis) * gaps[axis - 2]));
  }
  return x;
}

Tensor raise_conv_input_grad(const CoreNode& n) {
  const Tensor grad = n.input(0);
  const Tensor weights = n.input(1);
  const auto& [window, groups] = n.params<Convolution>();
  const int rank = grad.rank();
  const Geometry geometry(window, slice(n.input(2), {2}, {rank}, {0}), spatial_size(weights));
  if (groups > 1 || rank > 4 || !are_all(window.dilations, 1)) {
    // A plain convolution of the gradient, with the filters of each group transposed and turned round.
    const Tensor grouped =
        reshape(weights, {groups, -1, dim_of(weights, 1), count_over(weights, spatial_axes(weights))});
    const Tensor turned =
        reshape(flip(swapaxes(grouped, 1, 2), {3}), {groups * dim_of(weights, 1), -1, spatial_size(weights)});
    const Tensor spread = spread_out(grad, window.strides);
    const Tensor padded = pad_spatial(spread, geometry.extent - 1 - geometry.before,
                                      geometry.image + geometry.before - spatial_size(spread));
    return convolve(padded, turned, {{.dilations = window.dilations}, groups});
  }
  // Without options for its padding, it gives all that its windows cover, which is then cropped.
  std::optional<Attributes> options = window_options(window, n.type(), spatial_dims(weights->type()));
  const Tensor sizes = options ? geometry.image : (spatial_size(grad) - 1) * Array(window.strides) + geometry.extent;
  const Tensor shape = to_vector(n.graph(), {dim_of(grad, 0), Array(Shape(4 - rank, 1)), sizes, dim_of(weights, 1)});
  const Type type{n.dtype(), shape->facts().symbolic_elements().value_or(Dims(4, Dim::unknown()))};
  const bool is_exact = options.has_value();
  if (!is_exact)
    options = window_options(unpadded(window).completed(rank - 2), n.type(), spatial_dims(weights->type()));
  options->emplace(kVersion, int64_t{3});
  const Tensors inputs{narrow(shape), to_image(swapaxes(weights, 0, 1)), to_image(grad), no_bias(weights, 1)};
  const Tensor image = from_image(builtin("TRANSPOSE_CONV", inputs, type, *options), rank);
  return is_exact ? image : pad_spatial(image, -geometry.before, geometry.image + geometry.before - sizes);
}

/// The batch is summed over as the channels are in a convolution, whose filter is the gradient.
Tensor raise_conv_weights_grad(const CoreNode& n) {
  const Tensor x = n.input(0);
  const auto& [window, groups] = n.params<Convolution>();
  const Tensor kernel = slice(n.input(2), {2}, {x.rank()}, {0});
  const Tensor padded = padded_exactly(window, x, kernel, 0);
  const Tensor grouped =
      reshape(padded, {dim_of(x, 0), groups, take(n.input(2), 1), count_over(padded, spatial_axes(x))});
  const Tensor images =
      reshape(swapaxes(grouped, 0, 2), {take(n.input(2), 1), groups * dim_of(x, 0), spatial_size(padded)});
  const Tensor sums = convolve(images, swapaxes(n.input(1), 0, 1), {{window.dilations, window.strides}, groups});
  return slice(swapaxes(sums, 0, 1), Shape(x.rank() - 2, 0), kernel, spatial_axes(x));
}

Geometry geometry_of(Tensor sizes, const Pooling& how) {
  return {how.window, sizes, to_vector(graph_of(sizes), how.kernel)};
}

bool has_pooling_kernel(Tensor x, const Pooling& how) {
  return x.rank() <= 4 && x.dtype() == DType::float32 && are_all(how.window.dilations, 1);
}

/// Null unless the op can do all of it.
Tensor pool_directly(const CoreNode& n, const char* op) {
  const Tensor x = n.input(0);
  const Pooling& how = n.params<Pooling>();
  std::optional<Attributes> options = window_options(how.window, x->type(), {how.kernel.begin(), how.kernel.end()});
  if (!options || !has_pooling_kernel(x, how) ||
      (how.count_padding && std::get<std::string>(options->at("padding")) != "VALID"))
    return {};
  add_per_axis(*options, how.kernel, {"filter_height", "filter_width"});
  return from_image(builtin(op, {to_image(x)}, image_type(n.type()), *options), x.rank());
}

/// [batch, channels, cells of the kernel, outputs...]
Tensor windows_of(Tensor x, const Pooling& how, const Operand& padding) {
  const Geometry geometry = geometry_of(spatial_size(x), how);
  const Tensor sizes = spatial_size(x);
  const Tensor offsets = geometry.windows(geometry.padded(reshape(iota(prod(sizes)), {1, 1, sizes}), prod(sizes)));
  return take(pad(merge_axes(x, 2, x.rank()), {0, 0, 0}, {0, 0, 1}, PadMode::constant, padding),
              squeeze(offsets, {0, 1}), 2);
}

Operand below_all(Tensor x) {
  return is_float(x.dtype()) ? Operand(-std::numeric_limits<double>::infinity()) : lowest_value(x.dtype());
}

Tensor raise_max_pool(const CoreNode& n) {
  if (const Tensor pooled = pool_directly(n, "MAX_POOL_2D")) return pooled;
  const Tensor x = n.input(0);
  const Pooling& how = n.params<Pooling>();
  if (!has_pooling_kernel(x, how)) return max(windows_of(x, how, below_all(x)), {2});
  // The runtime fuses only a padding of zeros, which will do after a ReLU.
  const Operand padding = x->produced_by(relu_op) ? 0 : below_all(x);
  return pool_max(padded_exactly(how.window, x, to_vector(n.graph(), how.kernel), padding),
                  {how.kernel, unpadded(how.window)});
}

Tensor raise_max_pool_indices(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Pooling& how = n.params<Pooling>();
  const Tensor count = prod(spatial_size(x));
  const Tensor values = windows_of(x, how, below_all(x));
  const Tensor offsets = windows_of(reshape(iota(count), {1, 1, spatial_size(x)}), how, count);
  return min(where(equal(values, max(values, {2}, keep_dims)), offsets, count - 1), {2});
}

Tensor raise_max_pool_grad(const CoreNode& n) {
  const Tensor x = n.input(0);
  const auto flat = [&](Tensor images) { return merge_axes(images, 2, x.rank()); };
  const Tensor indices = pool_max_indices(x, n.params<Pooling>());
  return reshape(put_along_axis(flat(zeros_like(x)), flat(indices), flat(n.input(1)), 2, Combine::add), shape_of(x));
}

/// Summing each window is a convolution of each channel with these.
Tensor kernel_of_ones(Tensor like, const Pooling& how) {
  return full(graph_of(like), {1, 1, Array(how.kernel)}, 1, like.dtype());
}

/// What each window of an image of these sizes is divided by.
Tensor cells_counted(Tensor sizes, Tensor like, const Pooling& how) {
  const Geometry geometry = geometry_of(sizes, how);
  const Tensor counted = pad_spatial(full(graph_of(like), {1, 1, sizes}, 1, like.dtype()), geometry.before,
                                     geometry.after, how.count_padding ? 1 : 0);
  return sum(windows_of(pad_spatial(counted, zeros_like(sizes), geometry.overhang()),
                        {how.kernel, unpadded(how.window).completed(static_cast<int>(how.kernel.size()))}, 0),
             {2});
}

Tensor raise_avg_pool(const CoreNode& n) {
  if (const Tensor pooled = pool_directly(n, "AVERAGE_POOL_2D")) return pooled;
  const Tensor x = n.input(0);
  const Pooling& how = n.params<Pooling>();
  if (!has_pooling_kernel(x, how)) return sum(windows_of(x, how, 0), {2}) / cells_counted(spatial_size(x), x, how);
  const Tensor diluted = pool_average(padded_exactly(how.window, x, to_vector(n.graph(), how.kernel), 0),
                                      {how.kernel, unpadded(how.window)});
  if (how.count_padding && !how.window.ceil_mode) return diluted;
  return diluted * (element_count(how.kernel) / cells_counted(spatial_size(x), x, how));
}

Tensor raise_avg_pool_grad(const CoreNode& n) {
  const Tensor grad = n.input(0);
  const Pooling& how = n.params<Pooling>();
  const Tensor sizes = slice(n.input(1), {2}, {grad.rank()}, {0});
  const Tensor shares = expand_dims(merge_axes(grad / cells_counted(sizes, grad, how), 0, 2), {1});
  return reshape(conv_input_grad(shares, kernel_of_ones(grad, how), {dim_of(shares, 0), 1, sizes}, {how.window}),
                 n.input(1));
}

Tensor raise_matmul(const CoreNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  const auto [transpose_a, transpose_b] = n.params<Matmul>();
  const auto upright = [](Tensor x, bool is_transposed) { return is_transposed ? swapaxes(x, -1, -2) : x; };
  if (!is_float(n.dtype()))
    return sum(expand_dims(upright(a, transpose_a), {-1}) * expand_dims(upright(b, transpose_b), {-3}), {-2});
  if (b.rank() == 2 && b->known()) {
    const Tensor weights = upright(b, !transpose_b);
    return builtin("FULLY_CONNECTED", {upright(a, transpose_a), weights, no_bias(weights, 0)}, n.type(),
                   {{"keep_num_dims", a.rank() > 2}, {kVersion, int64_t{a.rank() > 2 ? 5 : 1}}});
  }
  if (n.type().rank() <= 5)
    return builtin("BATCH_MATMUL", {a, b}, n.type(), {{"adj_x", transpose_a}, {"adj_y", transpose_b}});
  // Sizes of 1 give way to the other operand's.
  const auto batch_of = [&](Tensor x) {
    return to_vector(n.graph(), {Array(Shape(n.type().rank() - x.rank(), 1)), dims_between(x, 0, x.rank() - 2)});
  };
  const Tensor batch = where(equal(batch_of(a), 1), batch_of(b), batch_of(a));
  const auto stacked = [&](Tensor x) {
    return merge_axes(broadcast_to(x, {batch, dims_of(x, {-2, -1})}), 0, n.type().rank() - 2);
  };
  const Tensor products = matrix_product(stacked(a), stacked(b), n.params<Matmul>());
  return reshape(products, {batch, dims_of(products, {1, 2})});
}

Tensor along_last_axis(const CoreNode& n, const char* op, const Attributes& options = {}) {
  const int axis = n.params<OnAxis>().axis;
  if (n.type().rank() > kMostDelegatedAxes)
    return along_one_axis(n.input(0), axis, [&](Tensor rows) { return emit(*n.node().def, {rows}, OnAxis{1}); });
  const Tensor x = moveaxis(n.input(0), axis, -1);
  return moveaxis(builtin(op, {x}, x->type(), options), -1, axis);
}

Tensor raise_resize(const CoreNode& n) {
  return resize_as_image(n, [](bool is_nearest, const Tensors& inputs, const Type& type, const Attributes& flags) {
    Attributes options = flags;
    options[kVersion] = int64_t{flags.empty() ? 1 : 3};
    return builtin(is_nearest ? "RESIZE_NEAREST_NEIGHBOR" : "RESIZE_BILINEAR", inputs, type, options);
  });
}

constexpr Raising kLayerRaisings[] = {
    {&conv_op, raise_conv, kFloat},
    {&conv_input_grad_op, raise_conv_input_grad, kFloat},
    {&conv_weights_grad_op, raise_conv_weights_grad, kFloat},
    {&max_pool_op, raise_max_pool},
    {&max_pool_indices_op, raise_max_pool_indices},
    {&max_pool_grad_op, raise_max_pool_grad, kFloat},
    {&avg_pool_op, raise_avg_pool, kFloat},
    {&avg_pool_grad_op, raise_avg_pool_grad, kFloat},
    {&matmul_op, raise_matmul},
    {&softmax_op,
     [](const CoreNode& n) {
       return along_last_axis(n, "SOFTMAX", {{"beta", 1.0}});
     },
     kFloat},
    {&log_softmax_op, [](const CoreNode& n) { return along_last_axis(n, "LOG_SOFTMAX"); }, kFloat},
    {&resize_op, raise_resize, Dtypes::all()},
};

/// The filter is input 1, and the bias the last.
struct Layer {
  std::string_view op;
  /// Of the filter.
  int output_axis;
};

constexpr Layer kFusingLayers[] = {
    {"CONV_2D", 0}, {"DEPTHWISE_CONV_2D", 3}, {"CONV_3D", 4}, {"TRANSPOSE_CONV", 0}, {"FULLY_CONNECTED", 0}};

/// The axis of `x`, a view of `source`, that is the last axis of that. Negative if none is.
int64_t channel_axis(Tensor x, Tensor source) {
  const Dim channels = source->type().dim(-1);
  int64_t axis = x.rank() - 1;
  while (axis >= 0 && channels != 1 && x->type().dim(axis) == 1) --axis;
  return axis >= 0 && x->type().dim(axis) == channels ? axis : -1;
}

/// What `x` is a view of, if that keeps its channels. Such a view drops the row of a signal, or transposes one pixel.
Tensor before_view(Tensor x) {
  const ir::Node& node = x->producer();
  if (node.def->kind != OpKind::view || x->users().size() != 1 || node.input(0).rank() == 0) return x;
  return channel_axis(x, node.input(0)) >= 0 ? node.input(0) : x;
}

/// Null unless nothing else reads what the layer gives, and it has no activation yet.
const Layer* open_layer(Tensor result) {
  result = before_view(result);
  const ir::Node& node = result->producer();
  const Layer* layer = std::ranges::find(kFusingLayers, node.op, &Layer::op);
  const bool is_open = node.is(standard_op) && result->users().size() == 1 && !node.attrs.contains(kFusedActivation);
  return is_open && layer != std::end(kFusingLayers) ? layer : nullptr;
}

/// What takes the place of the `result` of an open layer, once that has these operands and options.
Tensor rebuild_layer(Tensor result, const Tensors& inputs, const Attributes& options) {
  const Tensor own = before_view(result);
  const Tensor fused = builtin(own->producer().op, inputs, own->type(), options);
  if (own == result) return fused;
  const ir::Node& view = result->producer();
  Tensors operands = view.inputs();
  operands[0] = fused;
  return emit(*view.def, operands, view.params);
}

/// Folds a constant for each channel into the layer before it, such as those of a batch norm.
Tensor into_layer(const CoreNode& n) {
  const OpDef& op = *n.node().def;
  const bool scales = &op == &multiply_op || &op == &divide_op;
  const int side = (&op == &add_op || &op == &multiply_op) && n.input(0)->known() ? 1 : 0;
  const Tensor result = n.input(side);
  const Tensor operand = n.input(1 - side);
  const Layer* layer = open_layer(result);
  if (!layer || !operand->known() || operand.rank() > result.rank()) return {};
  const ir::Node& node = before_view(result)->producer();
  const Tensor vector = operand->known().size() == 1
                            ? reshape(operand, {1})
                            : parameter_along(operand, result, {channel_axis(result, node.output())});
  Tensors inputs = node.inputs();
  if (!vector || !inputs[1]->known()) return {};
  inputs.back() = emit(op, {inputs.back(), vector});
  if (scales) {
    // An infinity would meet the zeros of the input.
    const auto is_regular = [&](double factor) { return std::isfinite(&op == &divide_op ? 1 / factor : factor); };
    if (!std::ranges::all_of(operand->known().to_doubles(), is_regular)) return {};
    inputs[1] = emit(op, {inputs[1], align_with_axis(vector, layer->output_axis, inputs[1].rank())});
  }
  return rebuild_layer(result, inputs, node.attrs);
}

Tensor fuse_activation(const CoreNode& n) {
  const bool is_relu6 = n.node().is(clip_op) && number_in(n.input(1)) == 0 && number_in(n.input(2)) == 6;
  const Tensor x = n.input(0);
  const ir::Node& before = (open_layer(x) ? before_view(x) : x)->producer();
  if ((!is_relu6 && !n.node().is(relu_op)) || x.rank() != n.type().rank()) return {};
  Attributes options = before.is(standard_op) ? before.attrs : Attributes{};
  options[kFusedActivation] = std::string(is_relu6 ? "RELU6" : "RELU");
  // The sum with 3 may be part of a hard swish, whose end is still to come.
  if (before.is(add_op) && x->users().size() == 1 && number_in(before.input(1)) != 3)
    return broadcasting("ADD", before.inputs(), n.type(), options);
  if (before.op == "TRANSPOSE_CONV") options[kVersion] = int64_t{4};
  return open_layer(x) ? rebuild_layer(x, before.inputs(), options) : Tensor();
}

/// `where(x > 0, x, x * slope)`, or with the test the other way round.
Tensor fuse_leaky_relu(const CoreNode& n) {
  const ir::Node* test = n.input(0)->produced_by(less_op);
  for (int side = 0; test && side < 2; ++side) {
    const Tensor x = n.input(1 + side);
    const ir::Node* product = n.input(2 - side)->produced_by(multiply_op);
    if (!product || number_in(test->input(side)) != 0 || test->input(1 - side) != x ||
        !same_shape(x, n.node().output()))
      continue;
    const Tensor slope = product->input(product->input(0) == x ? 1 : 0);
    if (std::ranges::count(product->inputs(), x) != 1 || !slope->known()) continue;
    if (const std::optional<double> alpha = number_in(slope))
      return builtin("LEAKY_RELU", {x}, n.type(), {{"alpha", *alpha}});
    const Tensor vector = x.rank() <= 4 ? parameter_along(slope, x, {x.rank() - 1}) : Tensor();
    if (vector) return builtin("PRELU", {x, vector}, n.type());
  }
  return {};
}

Tensor fuse_hard_swish(const CoreNode& n) {
  const Tensor x = match_hard_swish(n.node());
  return x ? builtin("HARD_SWISH", {x}, n.type()) : x;
}

Tensor fuse_gelu(const CoreNode& n) { return regroup_gelu(n.node()); }

constexpr Raising kFusions[] = {
    {&add_op, into_layer, kFloat},         {&subtract_op, into_layer, kFloat},
    {&multiply_op, into_layer, kFloat},    {&divide_op, into_layer, kFloat},
    {&relu_op, fuse_activation, kFloat},   {&clip_op, fuse_activation, kFloat},
    {&where_op, fuse_leaky_relu, kFloat},  {&multiply_op, fuse_hard_swish, kFloat},
    {&divide_op, fuse_hard_swish, kFloat}, {&multiply_op, fuse_gelu, kFloat},
};

}  // namespace

Raisings layer_raisings() { return kLayerRaisings; }
Raisings fusions() { return kFusions; }

}  // namespace regraft::tflite
