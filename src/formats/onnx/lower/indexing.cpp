// Ops that read or write at computed positions.
#include <algorithm>

#include "base/limits.h"
#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// `write(base, updates, combine)` puts the updates in their places.
Tensor scatter(const OnnxNode& n, const std::function<Tensor(Tensor, Tensor, Combine)>& write) {
  const Tensor base = n.input(0);
  const Tensor updates = n.input(2);
  const auto combine = n.choice<std::optional<Combine>>("reduction", {{"none", Combine::replace},
                                                                      {"add", Combine::add},
                                                                      {"mul", Combine::multiply},
                                                                      {"max", Combine::maximum},
                                                                      {"min", Combine::minimum},
                                                                      {"mean", std::nullopt}});
  if (combine) return write(base, updates, *combine);
  const DType wide = promote(base.dtype(), is_float(base.dtype()) ? DType::float32 : DType::int64);
  const Tensor totals = write(as(base, wide), as(updates, wide), Combine::add);
  const Tensor counts = write(ones_like(totals), ones_like(as(updates, wide)), Combine::add);
  return as(is_float(wide) ? totals / counts : floor_divide(totals, counts), base.dtype());
}

Tensor scatter_elements(const OnnxNode& n) {
  return scatter(n, [&](Tensor base, Tensor updates, Combine combine) {
    return put_along_axis(base, n.input(1), updates, n.attr("axis", 0), combine);
  });
}

Tensor lower_scatter_nd(const OnnxNode& n) {
  return scatter(
      n, [&](Tensor base, Tensor updates, Combine combine) { return scatter_nd(base, n.input(1), updates, combine); });
}

/// Writes a run of rows into a key-value cache, at a position for each sample.
Tensor tensor_scatter(const OnnxNode& n) {
  const Tensor cache = n.input(0);
  const Tensor update = n.input(1);
  const int64_t axis = n.attr("axis", -2);
  Tensor positions = iota_along(update, axis);
  if (const Tensor starts = n.optional_input(2)) positions = positions + align_with_axis(starts, 0, update.rank());
  if (n.choice<bool>("mode", {{"linear", false}, {"circular", true}})) positions = positions % dim_of(cache, axis);
  return put_along_axis(cache, broadcast_to(positions, shape_of(update)), update, axis, Combine::replace);
}

Tensor lower_one_hot(const OnnxNode& n) {
  const Tensor depth = as(to_scalar(n.input(1)), DType::int64);
  const Tensor indices = as(n.input(0), DType::int64);
  const Tensor hot =
      moveaxis(one_hot(where(indices < 0, indices + depth, indices), depth, DType::boolean), -1, n.attr("axis", -1));
  return where(hot, take(n.input(2), 1), take(n.input(2), 0));
}

Tensor lower_compress(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor kept = squeeze(argwhere(n.input(1)), {1});
  return n.has("axis") ? take(x, kept, n.attr<int64_t>("axis")) : take(flatten(x), kept);
}

Tensor trilu(const OnnxNode& n) {
  const Operand diagonal = n.optional_input(1) ? Operand(to_scalar(n.input(1))) : 0;
  return n.flag("upper", true) ? triu(n.input(0), diagonal) : tril(n.input(0), diagonal);
}

Tensor reverse_steps(const OnnxNode& n) {
  const int64_t batch_axis = n.attr("batch_axis", 1);
  check_shapes(batch_axis == 0 ? "b~,b" : "_b~,b", {n.input(0), n.input(1)});
  return reverse_sequence(n.input(0), n.input(1), batch_axis, n.attr("time_axis", 0));
}

/// How often each row of `grams` occurs along the last axis, with its items `stride` apart.
Tensor count_grams(Tensor tokens, const Array& grams, int64_t stride) {
  const int64_t length = grams.shape()[1];
  const Tensor pool = constant(graph_of(tokens), grams);
  const Tensor starts = iota(maximum(dim_of(tokens, -1) - (length - 1) * stride, 0));
  Tensor matches;
  for (int64_t k = 0; k < length; ++k) {
    const Tensor agrees = equal(expand_dims(take(tokens, starts + k * stride, -1), {-1}), take(pool, k, 1));
    matches = matches ? matches & agrees : agrees;
  }
  return sum(matches, {-2});
}

Tensor tf_idf_vectorizer(const OnnxNode& n) {
  if (n.has("pool_strings")) unsupported("its n-grams are strings; feed or replace its outputs");
  const Tensor tokens = as(n.input(0), DType::int64);
  const auto pool = n.attr<Shape>("pool_int64s");
  const auto columns = n.attr<Shape>("ngram_indexes");
  const auto shortest = n.attr<int64_t>("min_gram_length");
  const auto longest = n.attr<int64_t>("max_gram_length");
  const auto most_skipped = n.attr<int64_t>("max_skip_count");
  Shape bounds = n.attr<Shape>("ngram_counts");
  bounds.push_back(std::ssize(pool));
  if (columns.empty() || bounds[0] < 0 || !std::ranges::is_sorted(bounds))
    fail("'ngram_counts' does not divide its pool");

  std::vector<Operand> counts;
  for (int64_t length = 1; length < std::ssize(bounds); ++length) {
    const Shape items(pool.begin() + bounds[length - 1], pool.begin() + bounds[length]);
    if (std::ssize(items) % length != 0) fail("{} items are no whole number of {}-grams", items.size(), length);
    const Array grams = Array(items).reshaped({std::ssize(items) / length, length});
    Tensor total = full(n.graph(), {dims_between(tokens, 0, tokens.rank() - 1), grams.shape()[0]}, 0, DType::int64);
    const int64_t strides = length < shortest || length > longest ? 0 : length == 1 ? 1 : most_skipped + 1;
    check_node_count(strides);
    for (int64_t stride = 1; stride <= strides; ++stride) total = total + count_grams(tokens, grams, stride);
    counts.emplace_back(total);
  }
  enum class Mode : uint8_t { frequency, presence, weighted };
  const Mode mode =
      n.choice<Mode>("mode", {{"TF", Mode::frequency}, {"IDF", Mode::presence}, {"TFIDF", Mode::weighted}});
  const std::vector<double> weights = n.floats("weights");
  Tensor terms = cast(concatenate(counts, -1), DType::float32);
  if (mode == Mode::presence) terms = minimum(terms, 1);
  if (mode != Mode::frequency && !weights.empty()) terms = terms * Array(weights);
  const Sizes shape{dims_between(tokens, 0, tokens.rank() - 1), std::ranges::max(columns) + 1};
  return put(full(n.graph(), shape, 0, DType::float32), Array(columns), terms, -1, Combine::add);
}

constexpr Lowering kIndexingOps[] = {
    {"Gather", 1, [](const OnnxNode& n) { return take(n.input(0), n.input(1), n.attr("axis", 0)); }, {0}},
    {"GatherElements",
     11,
     [](const OnnxNode& n) { return gather_elements(n.input(0), n.input(1), n.attr("axis", 0)); },
     {0}},
    {"GatherND", 11, [](const OnnxNode& n) { return gather_nd(n.input(0), n.input(1), n.attr("batch_dims", 0)); }, {0}},
    {"Scatter", 9, scatter_elements, {0, 2}},
    {"ScatterElements", 11, scatter_elements, {0, 2}},
    {"ScatterND", 11, lower_scatter_nd, {0, 2}},
    {"TensorScatter", 24, tensor_scatter, {0, 1}, kNoInputs, "b~w,b~w,b"},
    {"TfIdfVectorizer", 9, tf_idf_vectorizer, kNoInputs},
    {"OneHot", 9, lower_one_hot, {2}},
    {"Compress", 9, lower_compress, {0}},
    {"NonZero", 9, [](const OnnxNode& n) { return reverse_axes(argwhere(n.input(0))); }, kNoInputs},
    {"Trilu", 14, trilu, {0}},
    {"ReverseSequence", 10, reverse_steps, {0}},
};

}  // namespace

Lowerings indexing_lowerings() { return kIndexingOps; }

}  // namespace regraft::onnx
