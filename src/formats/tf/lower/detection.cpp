// Non-maximum suppression, and random crops around boxes.
#include "nn/detection.h"

#include <cmath>

#include "formats/tf/lower/common.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// Each version of the op adds an input: the limit on overlaps, then that on scores, then the softness.
Tensors suppress_boxes(const TfNode& n) {
  const size_t given = n.inputs().size();
  const bool pads = n.attr("pad_to_max_output_size", false);
  const Tensor scores = reshape(n.input(1), {dim_of(with_rank(n.input(0), 2, "the boxes"), 0)});
  // Models give a huge limit for none.
  const Suppression how{pads ? scalar_index(n.input(2)) : minimum(scalar_index(n.input(2)), dim_of(scores, 0)),
                        given > 3 ? Operand(n.input(3)) : n.attr("iou_threshold", 0.5),
                        given > 4 ? n.input(4) : to_tensor(n.graph(), -INFINITY, scores.dtype()),
                        given > 5 ? n.input(5) : Tensor()};
  const Selection selection = non_max_suppression(Boxes::from_corners(n.input(0)), scores, how);
  const Tensor is_selected = selection.indices >= 0;
  const Tensor count = sum(is_selected);
  const auto trimmed = [&](Tensor row) { return pads ? where(is_selected, row, 0) : slice(row, {0}, {count}, {0}); };
  Tensors outputs{cast(trimmed(selection.indices), DType::int32)};
  if (n.op().ends_with("V5")) outputs.push_back(trimmed(selection.scores));
  if (n.op().ends_with("V4") || n.op().ends_with("V5")) outputs.push_back(cast(count, DType::int32));
  return outputs;
}

/// Suppresses within each class, then keeps each image's best. Scores are [image, box, class].
Tensors combined_suppression(const TfNode& n) {
  const Tensor scores = swapaxes(with_rank(n.input(1), 3, "the scores"), 1, 2);
  const Tensor corners = broadcast_to(swapaxes(with_rank(n.input(0), 4, "the boxes"), 1, 2), {shape_of(scores), 4});
  const Tensor per_class = minimum(scalar_index(n.input(2)), dim_of(scores, 2));
  const Selection selection =
      non_max_suppression(Boxes::from_corners(corners), scores, {per_class, n.input(4), n.input(5)});

  Tensor total = scalar_index(n.input(3));
  if (n.attr("pad_per_class", false)) total = minimum(total, scalar_index(n.input(2)) * dim_of(scores, 1));
  const auto [best, places] = top_k(pad_axes(merge_axes(selection.scores, 1, 3), {1}, {0}, {total}, -INFINITY), total);
  const Tensor is_valid = best > -INFINITY;
  const Tensor picks = where(is_valid, places, 0);
  const Tensor classes = truncate_divide(picks, per_class);
  Tensor kept =
      gather_nd(corners, stack({classes, gather_elements(merge_axes(selection.indices, 1, 3), picks, 1)}, 2), 1);
  if (n.attr("clip_boxes", true)) kept = clip(kept, 0, 1);
  return {where(expand_dims(is_valid, {2}), kept, 0), where(is_valid, best, 0), cast(classes, DType::float32),
          cast(sum(is_valid, {1}), DType::int32)};
}

std::vector<double> range_attribute(const TfNode& n, std::string_view name, std::vector<double> fallback) {
  std::vector<double> range = n.attr(name, std::move(fallback));
  if (range.size() != 2 || !(range[0] > 0 && range[1] > 0)) fail("{} must be two positive numbers", quote(name));
  return range;
}

struct Crops {
  Tensor corners;
  Tensor is_valid;
};

/// A crop for each attempt, in whole pixels: its aspect is uniform, then its height, then its place.
Crops propose_crops(const TfNode& n, Tensor image) {
  const std::vector<double> aspects = range_attribute(n, "aspect_ratio_range", {0.75, 1.33});
  const std::vector<double> areas = range_attribute(n, "area_range", {0.05, 1});
  const Tensor chance =
      uniform_from(key_of_run(n), to_vector(n.graph(), {n.attr("max_attempts", 100), 4}), DType::float32);
  const Tensor aspect = aspects[0] + (aspects[1] - aspects[0]) * take(chance, 0, 1);
  const Tensor least = areas[0] * prod(image);
  const Tensor most = areas[1] * prod(image);
  const Tensor fitting = minimum(ceil((take(image, 1) + 0.5) / aspect) - 1, take(image, 0));
  const Tensor tallest = minimum(round(sqrt(most / aspect)), fitting);
  const Tensor shortest = minimum(round(sqrt(least / aspect)), tallest);
  const auto area_at = [&](Tensor height) { return height * round(height * aspect); };
  Tensor height = shortest + floor((tallest - shortest + 1) * take(chance, 1, 1));
  height = where(area_at(height) < least, height + 1, height);
  height = where(area_at(height) > most, height - 1, height);
  const Tensor size = stack({height, round(height * aspect)}, 1);
  const Tensor low = floor((image - size) * slice(chance, {2}, {4}, {1}));
  return {concatenate({low, low + size}, 1),
          (area_at(height) >= least) & (area_at(height) <= most) & all((size > 0) & (size <= image), {1})};
}

/// The first of some random crops that covers enough of any object, or else the whole image.
Tensors sample_bounding_box(const TfNode& n) {
  const Tensor image = cast(slice(reshape(n.input(0), {3}), {0}, {2}, {0}), DType::float32);
  const Tensor whole = constant(n.graph(), Array(std::vector<float>{0, 0, 1, 1}, {1, 4}));
  Tensor given = reshape(n.input(1), {-1, 4});
  const Tensor has_none = equal(dim_of(given, 0), 0);
  require(given, ~has_none | n.attr("use_image_if_no_bounding_boxes", false), "there are no bounding boxes");
  given = concatenate({given, slice(whole, {0}, {cast(has_none, DType::int64)}, {0})});
  const Boxes objects = Boxes::from_corners(expand_dims(floor(given * tile(image, {2})), {1}));

  const Crops crops = propose_crops(n, image);
  const Operand share = n.inputs().size() > 2 ? Operand(n.input(2)) : n.attr("min_object_covered", 0.1);
  const Tensor covers =
      (objects.area() >= 1) & (objects.area_shared_with(Boxes::from_corners(crops.corners)) / objects.area() >= share);
  const Tensor first = argmax(pad(crops.is_valid & any(covers, {0}), {0}, {1}, PadMode::constant, true), 0);
  const Tensor corners = concatenate({crops.corners, whole * tile(image, {2})});
  const Tensor crop = take(corners, first);
  const Tensors ends = split(cast(crop, n.input(0).dtype()), 2);
  const auto with_channels = [&](Tensor pixels, int channels) {
    return pad(pixels, {0}, {1}, PadMode::constant, channels);
  };
  return {with_channels(ends[0], 0), with_channels(ends[1] - ends[0], -1), reshape(crop / tile(image, {2}), {1, 1, 4})};
}

constexpr Lowering kDetection[] = {
    {"NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3", suppress_boxes},
    {"NonMaxSuppressionV4", suppress_boxes, kAllInputs, "selected_indices valid_outputs"},
    {"NonMaxSuppressionV5", suppress_boxes, kAllInputs, "selected_indices selected_scores valid_outputs"},
    {"CombinedNonMaxSuppression", combined_suppression, kAllInputs,
     "nmsed_boxes nmsed_scores nmsed_classes valid_detections", "bn__,bn_"},
    {"SampleDistortedBoundingBox", sample_bounding_box, kNoInputs, "begin size bboxes"},
    {"SampleDistortedBoundingBoxV2", sample_bounding_box, kNoInputs, "begin size bboxes"},
};

}  // namespace

Lowerings detection_lowerings() { return kDetection; }

}  // namespace regraft::tf
