// Non-maximum suppression, and random crops around boxes.
#include <limits>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/random.h"

namespace regraft::tf {
namespace {

using namespace ops;

constexpr double kOut = -std::numeric_limits<double>::infinity();

/// Boxes as their low and high corners, which lie along the last axis.
struct Boxes {
  /// A file may give any two opposite corners.
  static Boxes from_corners(Tensor boxes) {
    const Tensors corners = split_sizes(boxes, {2, 2}, -1);
    return {minimum(corners[0], corners[1]), maximum(corners[0], corners[1])};
  }

  Tensor area() const { return prod(relu(high - low), {-1}); }
  Tensor area_shared_with(const Boxes& other) const {
    return Boxes{maximum(low, other.low), minimum(high, other.high)}.area();
  }

  /// Of boxes that are [group, box]: their intersection over union with the one that `chosen` picks from their group.
  Tensor overlaps_with(Tensor chosen) const {
    const Tensor picks = expand_dims(chosen, {2});
    const Boxes one{gather_nd(low, picks, 1), gather_nd(high, picks, 1)};
    const Tensor shared = area_shared_with(one);
    return shared / where(shared > 0, area() + one.area() - shared, 1);
  }

  Tensor low;
  Tensor high;
};

/// Both are [group, the most that may be selected]. Past the last selection of a group, the score is `kOut`.
struct Selection {
  Tensor indices;
  Tensor scores;
};

/// In each group at once: takes the best box that is left, lets `rescore(scores, box)` lower the others, and repeats.
Selection select_greedily(Tensor scores, Tensor limit, const Operand& least_score,
                          const std::function<Tensor(Tensor, Tensor)>& rescore) {
  ir::Graph& graph = graph_of(scores);
  const auto go_on = [&](Tensor left, Tensor count) { return any(left > kOut) & (count < limit); };
  const Sizes shape{dim_of(scores, 0), limit};
  const Tensors initial{where(scores > least_score, scores, kOut), full(graph, shape, 0, DType::int64),
                        full(graph, shape, kOut, scores.dtype())};
  // Without boxes there is no best one, so the loop's body would be ill-typed.
  if (scores->type().dim(1) == 0 || initial[1]->type().dim(1) == 0) return {initial[1], initial[2]};
  const Looped done =
      loop(go_on(initial[0], to_indices(graph, 0)), initial, [&](Tensor iteration, const Tensors& state) {
        const Tensor best = argmax(state[0], 1, keep_dims);
        const Tensor is_out = equal(state[0], kOut) | equal(iota_along(scores, 1), best);
        const Tensor rescored = rescore(where(is_out, 0, state[0]), best);
        const Tensor left = where(is_out | (rescored <= least_score), kOut, rescored);
        const auto record = [&](Tensor all, Tensor one) {
          return put(all, iteration, squeeze(one, {1}), 1, Combine::replace);
        };
        return Iteration{go_on(left, iteration + 1),
                         {left, record(state[1], best), record(state[2], gather_elements(state[0], best, 1))}};
      });
  return {done.variables[1], done.variables[2]};
}

/// Each version of the op adds an input: the limit on overlaps, then that on scores, then the softness.
Selection suppress(const TfNode& n) {
  const size_t given = n.inputs().size();
  const Boxes boxes = Boxes::from_corners(expand_dims(with_rank(n.input(0), 2, "the boxes"), {0}));
  const Tensor scores = reshape(n.input(1), {1, dim_of(n.input(0), 0)});
  Tensor limit = scalar_index(n.input(2));
  // Models give a huge limit for none.
  if (!n.attr("pad_to_max_output_size", false)) limit = minimum(limit, dim_of(scores, 1));
  const Operand most_overlap = given > 3 ? Operand(n.input(3)) : n.attr("iou_threshold", 0.5);
  return select_greedily(scores, limit, given > 4 ? Operand(n.input(4)) : kOut, [&](Tensor left, Tensor box) {
    const Tensor overlaps = boxes.overlaps_with(box);
    const Tensor hard = where(overlaps > most_overlap, kOut, left);
    if (given <= 5) return hard;
    const Tensor is_soft = n.input(5) > 0;
    return where(is_soft, left * exp(-0.5 * square(overlaps) / where(is_soft, n.input(5), 1)), hard);
  });
}

Tensors non_max_suppression(const TfNode& n) {
  const Selection selection = suppress(n);
  const Tensor is_selected = selection.scores > kOut;
  const Tensor count = sum(is_selected);
  const auto trimmed = [&](Tensor row) {
    const Tensor padded = squeeze(where(is_selected, row, 0), {0});
    return n.attr("pad_to_max_output_size", false) ? padded : slice(padded, {0}, {count}, {0});
  };
  Tensors outputs{cast(trimmed(selection.indices), DType::int32)};
  if (n.op().ends_with("V5")) outputs.push_back(trimmed(selection.scores));
  if (n.op().ends_with("V4") || n.op().ends_with("V5")) outputs.push_back(cast(count, DType::int32));
  return outputs;
}

/// Suppresses within each class, then keeps each image's best. Scores are [image, box, class].
Tensors combined_suppression(const TfNode& n) {
  const Tensor scores = swapaxes(with_rank(n.input(1), 3, "the scores"), 1, 2);
  const Tensor corners = broadcast_to(swapaxes(with_rank(n.input(0), 4, "the boxes"), 1, 2), {shape_of(scores), 4});
  const Boxes boxes = Boxes::from_corners(merge_axes(corners, 0, 2));
  const Tensor per_class = minimum(scalar_index(n.input(2)), dim_of(scores, 2));
  const Selection selection = select_greedily(
      merge_axes(scores, 0, 2), per_class, n.input(5),
      [&](Tensor left, Tensor box) { return where(boxes.overlaps_with(box) > n.input(4), kOut, left); });

  Tensor total = scalar_index(n.input(3));
  if (n.attr("pad_per_class", false)) total = minimum(total, scalar_index(n.input(2)) * dim_of(scores, 1));
  const auto by_image = [&](Tensor x) { return reshape(x, {dim_of(scores, 0), dim_of(scores, 1) * per_class}); };
  const auto [best, places] =
      top_k(pad(by_image(selection.scores), {0, 0}, {0, total}, PadMode::constant, kOut), total);
  const Tensor is_valid = best > kOut;
  const Tensor picks = where(is_valid, places, 0);
  const Tensor classes = truncate_divide(picks, per_class);
  Tensor kept = gather_nd(corners, stack({classes, gather_elements(by_image(selection.indices), picks, 1)}, 2), 1);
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
  Boxes boxes;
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
  return {{low, low + size},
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
  const Tensor covers = (objects.area() >= 1) & (objects.area_shared_with(crops.boxes) / objects.area() >= share);
  const Tensor first = argmax(pad(crops.is_valid & any(covers, {0}), {0}, {1}, PadMode::constant, true), 0);
  const Tensor corners = concatenate({concatenate({crops.boxes.low, crops.boxes.high}, 1), whole * tile(image, {2})});
  const Tensor crop = take(corners, first);
  const Tensors ends = split(cast(crop, n.input(0).dtype()), 2);
  const auto with_channels = [&](Tensor pixels, int channels) {
    return pad(pixels, {0}, {1}, PadMode::constant, channels);
  };
  return {with_channels(ends[0], 0), with_channels(ends[1] - ends[0], -1), reshape(crop / tile(image, {2}), {1, 1, 4})};
}

constexpr Lowering kDetection[] = {
    {"NonMaxSuppression", non_max_suppression},
    {"NonMaxSuppressionV2", non_max_suppression},
    {"NonMaxSuppressionV3", non_max_suppression},
    {"NonMaxSuppressionV4", non_max_suppression, Operands::all(), "selected_indices valid_outputs"},
    {"NonMaxSuppressionV5", non_max_suppression, Operands::all(), "selected_indices selected_scores valid_outputs"},
    {"CombinedNonMaxSuppression", combined_suppression, Operands::all(),
     "nmsed_boxes nmsed_scores nmsed_classes valid_detections"},
    {"SampleDistortedBoundingBox", sample_bounding_box, Operands::none(), "begin size bboxes"},
    {"SampleDistortedBoundingBoxV2", sample_bounding_box, Operands::none(), "begin size bboxes"},
};

}  // namespace

Lowerings detection_lowerings() { return kDetection; }

}  // namespace regraft::tf
