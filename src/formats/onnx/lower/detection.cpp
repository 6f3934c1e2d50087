// The ops of object detectors.
#include "nn/detection.h"

#include "formats/onnx/lower/common.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor suppress_boxes(const OnnxNode& n) {
  const Tensor boxes = expand_dims(with_rank(n.input(0), 3, "the boxes"), {1});
  const Tensor scores = with_rank(n.input(1), 3, "the scores");
  const auto setting = [&](size_t input, DType dtype) {
    return to_tensor(n.graph(), n.optional_input(input) ? Operand(to_scalar(n.input(input))) : 0, dtype);
  };
  const Suppression how{minimum(maximum(setting(2, DType::int64), 0), dim_of(scores, 2)), setting(3, scores.dtype()),
                        n.optional_input(4) ? setting(4, scores.dtype()) : Tensor()};
  const Boxes extents = n.flag("center_point_box") ? Boxes::from_centres(boxes) : Boxes::from_corners(boxes);
  const Tensor picks = non_max_suppression(extents, scores, how).indices;
  const Tensor places = argwhere(picks >= 0);
  return concatenate({slice(places, {0}, {2}, {1}), expand_dims(gather_nd(picks, places), {1})}, 1);
}

Tensor lower_roi_align(const OnnxNode& n) {
  const RoiAlign how{{n.attr("output_height", 1), n.attr("output_width", 1)},
                     n.attr("sampling_ratio", 0),
                     n.choice<bool>("mode", {{"avg", true}, {"max", false}}),
                     n.opset() >= 16 && n.choice<bool>("coordinate_transformation_mode",
                                                       {{"half_pixel", true}, {"output_half_pixel", false}})};
  return roi_align(n.input(0), n.input(1) * n.attr("spatial_scale", 1.0f), n.input(2), how);
}

Tensor max_roi_pool(const OnnxNode& n) {
  return roi_max_pool(n.input(0), n.input(1), n.attr<Shape>("pooled_shape"), n.attr("spatial_scale", 1.0f));
}

constexpr Lowering kDetection[] = {
    {"NonMaxSuppression", 10, suppress_boxes, kNoInputs, kNoInputs, "bn_,b_n"},
    {"RoiAlign", 10, lower_roi_align, {0, 1}},
    {"MaxRoiPool", 1, max_roi_pool, {0}},
};

}  // namespace

Lowerings detection_lowerings() { return kDetection; }

}  // namespace regraft::onnx
