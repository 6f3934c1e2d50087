// Products, windows, norms and detection. Images have their channels last.
#include <cmath>
#include <limits>

#include "formats/tflite/lower/table.h"
#include "nn/all.h"
#include "nn/detection.h"
#include "nn/images.h"

namespace regraft::tflite {
namespace {

using namespace ops;

void expect_floats(const TfliteNode& n) {
  if (!is_float(n.input(0).dtype())) unsupported("its input is {}, but has no scale", n.input(0)->type());
}

Tensor fully_connected(const TfliteNode& n) {
  if (n.integer("weights_format") != 0) unsupported("shuffled weights are not supported");
  expect_floats(n);
  const Tensor x = n.input(0);
  const Tensor weights = n.input(1);
  const bool keeps_axes = n.flag("keep_num_dims");
  const bool has_rows = x.rank() >= 2 && (keeps_axes || (x.rank() == 2 && x->type().dim(1) == weights->type().dim(-1)));
  if (has_rows) return affine(x, weights, n.optional_input(2));
  const Tensor y = affine(reshape(x, {-1, dim_of(weights, -1)}), weights, n.optional_input(2));
  return keeps_axes ? squeeze(y, {0}) : y;
}

Tensor batch_matmul(const TfliteNode& n) {
  expect_floats(n);
  return matrix_product(n.input(0), n.input(1), {n.flag("adj_x"), n.flag("adj_y")});
}

Window window_of(const TfliteNode& n) {
  Window window{.padding = n.choice<Padding>("padding", {{"SAME", Padding::same_upper}, {"VALID", Padding::given}})};
  for (const char axis : {'d', 'h', 'w'}) {
    const std::string stride = text("stride_{}", axis);
    const std::string dilation = text("dilation_{}_factor", axis);
    if (!n.has(stride)) continue;
    window.strides.push_back(n.integer(stride));
    window.dilations.push_back(n.has(dilation) ? n.integer(dilation) : 1);
  }
  return window;
}

Tensor channels_first(const TfliteNode& n, size_t input) {
  return moveaxis(with_rank(n.input(input), n.has("stride_d") ? 5 : 4, "the image"), -1, 1);
}

Tensor with_channels_last(Tensor y, Tensor bias = {}) { return add_bias(moveaxis(y, 1, -1), bias); }

/// The groups follow from the shapes.
Tensor convolution(const TfliteNode& n, Tensor weights, int64_t presumed_groups) {
  const Tensor x = channels_first(n, 0);
  const Tensor groups = truncate_divide(dim_of(x, 1), maximum(dim_of(weights, 1), 1));
  const Convolution how{window_of(n), groups->known() ? constant_integer(groups, "the groups") : presumed_groups};
  return with_channels_last(convolve(x, weights, how), n.optional_input(2));
}

Tensor conv_2d(const TfliteNode& n) { return convolution(n, transpose(n.input(1), {0, 3, 1, 2}), 1); }
Tensor conv_3d(const TfliteNode& n) { return convolution(n, to_weights(with_rank(n.input(1), 5, "the filter")), 1); }

Tensor depthwise_conv_2d(const TfliteNode& n) {
  const Tensor weights = transpose(n.input(1), {3, 0, 1, 2});
  const int64_t outputs = constant_integer(dim_of(weights, 0), "the filter's size");
  return convolution(n, weights, outputs / std::max<int64_t>(n.integer("depth_multiplier"), 1));
}

/// (shape, filter, image, bias)
Tensor transpose_conv(const TfliteNode& n) {
  const Tensor x = channels_first(n, 2);
  const Tensor filter = with_rank(n.input(1), x.rank(), "the filter");
  const Tensor weights = x.rank() == 4 ? transpose(filter, {3, 0, 1, 2}) : to_weights(filter);
  const Tensor sizes = slice(to_vector(n.graph(), n.input(0)), {1}, {-1}, {0});
  return with_channels_last(conv_transpose_to(x, weights, sizes, {window_of(n)}), n.optional_input(3));
}

/// MediaPipe's: (image, filter, bias).
Tensor transpose_conv_with_bias(const TfliteNode& n) {
  const Tensor x = channels_first(n, 0);
  const Tensor weights = transpose(n.input(1), {3, 0, 1, 2});
  const Window window = window_of(n);
  const Array strides(window.strides);
  const Tensor image = dims_of(x, {2, 3});
  const Tensor sizes =
      window.padding == Padding::given ? (image - 1) * strides + dims_of(weights, {2, 3}) : image * strides;
  return with_channels_last(conv_transpose_to(x, weights, sizes, {window}), n.optional_input(2));
}

Pooling pooling_of(const TfliteNode& n) {
  return {{n.integer("filter_height"), n.integer("filter_width")}, window_of(n)};
}

template <Tensor (*Pool)(Tensor, const Pooling&)>
Tensor pool(const TfliteNode& n) {
  return with_channels_last(Pool(channels_first(n, 0), pooling_of(n)));
}

Tensor pool_l2(Tensor x, const Pooling& how) { return sqrt(pool_average(square(x), how)); }

template <Interpolation Method>
Tensor resize_image(const TfliteNode& n) {
  return resize_images(n.input(0), n.input(1), Method, n.flag("align_corners"), n.flag("half_pixel_centers"));
}

/// The runtime divides by at least 1e-6.
Tensor l2_normalization(Tensor x) { return l2_normalize(x, {-1}, 1e-12); }

Tensor response_normalization(const TfliteNode& n) {
  const int64_t size = 2 * n.integer("radius") + 1;
  return local_response_norm(n.input(0), -1, size, n.number("bias"), n.number("alpha") * size, n.number("beta"));
}

constexpr double kNoScore = -std::numeric_limits<double>::infinity();

/// The results are padded with zeros to the limit. Version 5 takes a softness, and gives the scores too.
Tensors suppress_boxes(const TfliteNode& n) {
  const Tensor sigma = n.optional_input(5);
  const Suppression how{to_scalar(to_indices(n.graph(), n.input(2))), n.input(3), n.input(4), sigma};
  const auto [indices, scores] = non_max_suppression(Boxes::from_corners(n.input(0)), n.input(1), how);
  Tensors outputs{maximum(indices, 0), sum(indices >= 0)};
  if (sigma) outputs.insert(outputs.begin() + 1, where(indices >= 0, scores, 0));
  return outputs;
}

/// The end of an SSD detector, for one image: (box encodings, class scores, anchors) give boxes, classes, scores and a
/// count.
Tensors detection_postprocess(const TfliteNode& n) {
  const Tensor encodings = squeeze(with_rank(n.input(0), 3, "the box encodings"), {0});
  const Tensor anchors = with_rank(n.input(2), 2, "the anchors");
  const auto columns = [](Tensor x, int64_t first) { return slice(x, {first}, {first + 2}, {1}); };
  const auto scales = [&](const char* first, const char* second) {
    return Array(std::vector{n.number(first), n.number(second)});
  };
  const Tensor centres =
      columns(encodings, 0) / scales("y_scale", "x_scale") * columns(anchors, 2) + columns(anchors, 0);
  const Tensor halves = 0.5 * exp(columns(encodings, 2) / scales("h_scale", "w_scale")) * columns(anchors, 2);
  const Tensor boxes = concatenate({centres - halves, centres + halves}, 1);
  // A first column may stand for the background.
  const int64_t class_count = n.integer("num_classes");
  const Tensor scores = slice(squeeze(with_rank(n.input(1), 3, "the scores"), {0}), {-class_count}, {kPastEnd}, {1});

  const auto suppress = [&](Tensor corners, Tensor candidates, int64_t limit) {
    // A score that equals the threshold passes.
    const float least = std::nextafter(static_cast<float>(n.number("nms_score_threshold")), -INFINITY);
    return non_max_suppression(
        Boxes::from_corners(corners), candidates,
        {to_indices(n.graph(), limit), n.number("nms_iou_threshold"), to_tensor(n.graph(), least, DType::float32)});
  };
  const int64_t limit = n.integer("max_detections");
  const int64_t per_box = n.integer("max_classes_per_detection");
  Tensor picks;
  Tensor classes;
  Tensor best;
  Tensor count;
  if (n.flag("use_regular_nms")) {
    const int64_t per_class = n.integer("detections_per_class");
    const Selection each =
        suppress(broadcast_to(boxes, {class_count, shape_of(boxes)}), transpose(scores, {1, 0}), per_class);
    const auto [values, places] = top_k(pad(flatten(each.scores), {0}, {limit}, PadMode::constant, kNoScore), limit);
    picks = take(pad(flatten(each.indices), {0}, {limit}, PadMode::constant, -1), places);
    classes = truncate_divide(places, per_class);
    best = values;
    count = sum(picks >= 0);
  } else {
    const Tensor chosen = suppress(boxes, max(scores, {1}), limit).indices;
    const int64_t found = std::min(per_box, class_count);
    const auto [values, places] = top_k(take(scores, chosen), found);
    const auto spread = [&](Tensor x, int fill) {
      return flatten(pad(x, {0, 0}, {0, per_box - found}, PadMode::constant, fill));
    };
    picks = spread(broadcast_to(expand_dims(chosen, {1}), shape_of(places)), -1);
    classes = spread(places, 0);
    best = spread(values, 0);
    count = sum(chosen >= 0);
  }
  const auto padded = [&](Tensor x) {
    const Tensor kept = where(extend_to_rank(picks >= 0, x.rank()), x, 0);
    return expand_dims(pad_axes(kept, {0}, {0}, {limit * per_box - dim_of(x, 0)}), {0});
  };
  return {padded(take(boxes, picks)), padded(classes), padded(best), expand_dims(count, {0})};
}

constexpr Lowering kLayers[] = {
    {"FULLY_CONNECTED", fully_connected, kAllInputs, {1, 2}, "~,o_,o"},
    {"BATCH_MATMUL", batch_matmul, kAllInputs, {0, 1}},
    {"CONV_2D", conv_2d, kAllInputs, {1, 2}, "~,o___,o"},
    {"DEPTHWISE_CONV_2D", depthwise_conv_2d, kAllInputs, {1, 2}, "~,___o,o"},
    {"CONV_3D", conv_3d, kAllInputs, {1, 2}, "~,____o,o"},
    {"TRANSPOSE_CONV CONV_3D_TRANSPOSE", transpose_conv, kAllInputs, {1, 3}, "_,o___|___o_,~,o"},
    {"Convolution2DTransposeBias", transpose_conv_with_bias, kAllInputs, {1, 2}, "~,o___,o"},
    {"MAX_POOL_2D", pool<pool_max>},
    {"AVERAGE_POOL_2D", pool<pool_average>},
    {"L2_POOL_2D", pool<pool_l2>},
    {"RESIZE_BILINEAR", resize_image<Interpolation::linear>},
    {"RESIZE_NEAREST_NEIGHBOR", resize_image<Interpolation::nearest>},
    {"L2_NORMALIZATION", unary<l2_normalization>},
    {"LOCAL_RESPONSE_NORMALIZATION", response_normalization},
    {"NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", suppress_boxes, kAllInputs, kNoInputs, "n_,n"},
    {"TFLite_Detection_PostProcess", detection_postprocess, kAllInputs, kNoInputs, "_n_,_n_,n_"},
};

}  // namespace

Tensor affine(Tensor x, Tensor weights, Tensor bias) {
  return add_bias(matrix_product(x, with_rank(weights, 2, "the weights"), {.transpose_b = true}), bias);
}

Lowerings layer_lowerings() { return kLayers; }

}  // namespace regraft::tflite
