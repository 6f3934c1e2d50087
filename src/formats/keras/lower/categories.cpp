// The preprocessing layers that make categories of numbers, and encode them.
#include <algorithm>
#include <numeric>

#include "formats/keras/lower/common.h"
#include "nn/hashing.h"
#include "nn/lookup.h"

namespace regraft::keras {
namespace {

using namespace ops;

DType dtype_of_layer(const Call& n) { return dtype_of_policy(n.word("dtype", "float32")); }

Tensor without_last_one(Tensor x) { return x.rank() > 1 && x->type().dim(-1) == 1 ? squeeze(x, {-1}) : x; }

/// By the option `output_mode`. An id outside the depth counts nowhere.
Tensor encode(const Call& n, Tensor ids, int64_t depth, DType dtype, Tensor weights = {}) {
  const std::string mode = n.word("output_mode", "int");
  if (mode == "int") return to_tensor(n.graph(), ids, dtype);
  ids = to_tensor(n.graph(), ids.rank() == 0 ? expand_dims(ids, {0}) : ids, DType::int64);
  if (mode == "one_hot")
    return cast(equal(expand_dims(without_last_one(ids), {-1}), iota(to_indices(n.graph(), depth))), dtype);
  if (mode != "multi_hot" && mode != "count" && mode != "tf_idf") fail("there is no output mode {}", quote(mode));
  const int axis = std::min(ids.rank() - 1, 1);
  const Tensor terms = weights ? as(weights, DType::float32) : ones_like(cast(ids, DType::float32));
  const Tensor places = moveaxis(where((ids >= 0) & (ids < depth), ids, depth), axis, -1);
  const Tensor bins = full(n.graph(), {dims_between(places, 0, places.rank() - 1), depth + 1}, 0, DType::float32);
  const Tensor counts =
      slice(put_along_axis(bins, places, moveaxis(terms, axis, -1), -1, Combine::add), {0}, {depth}, {-1});
  return to_tensor(n.graph(), mode == "multi_hot" ? minimum(counts, 1) : counts, dtype);
}

int64_t positive(const Call& n, std::string_view option) {
  if (n.integer(option) < 1) fail("the option {} must be above 0", quote(option));
  return n.integer(option);
}

Tensor category_encoding(const Call& n) {
  const int64_t depth = positive(n, "num_tokens");
  Tensor ids = n.x();
  if (n.is_keras2()) ids = require(ids, all((ids >= 0) & (ids < depth)), "an id is outside the range of num_tokens");
  return encode(n, ids, depth, dtype_of_layer(n), n.tensor("count_weights"));
}

Tensor discretization(const Call& n) {
  if (!n.has("bin_boundaries")) fail("it has no bins; adapt it before saving");
  const Tensor bounds = flatten(to_tensor(n.graph(), n.array("bin_boundaries"), DType::float32));
  const Tensor ids = sum(cast(expand_dims(n.x(), {-1}) >= bounds, DType::int64), {-1});
  const bool gives_ids = n.word("output_mode", "int") == "int" && !is_integer(dtype_of_layer(n));
  return encode(n, ids, n.array("bin_boundaries").size() + 1, gives_ids ? DType::int32 : dtype_of_layer(n));
}

Tensor integers_in(Tensor x) {
  if (x.dtype() == DType::string) unsupported("{}", kNoStrings);
  return as(x, DType::int64);
}

Tensor hash_to_bins(const Call& n, Tensor x, int64_t bins) {
  if (n.has("salt")) unsupported("a hash with a salt is not supported");
  return bin_of(fingerprint_decimal(x), bins);
}

Tensor hashing(const Call& n) {
  const int64_t bins = positive(n, "num_bins");
  const Tensor x = n.x();
  const Tensor ids = n.has("mask_value") && bins > 1
                         ? where(equal(x, n.array("mask_value")), 0, hash_to_bins(n, integers_in(x), bins - 1) + 1)
                         : hash_to_bins(n, integers_in(x), bins);
  return encode(n, ids, bins, dtype_of_layer(n));
}

Tensor hashed_crossing(const Call& n) {
  const int64_t bins = positive(n, "num_bins");
  Tensors features = n.xs();
  std::ranges::transform(features, features.begin(), integers_in);
  return encode(n, bin_of(fingerprint_cross(features), bins), bins, dtype_of_layer(n));
}

/// The ids are that of the mask, if it has one, those for unknown tokens, and then those of the vocabulary.
Tensor integer_lookup(const Call& n) {
  if (!n.has("vocabulary")) fail("the file does not hold its vocabulary; save the model as .keras");
  const bool gives_ids = n.word("output_mode", "int") == "int";
  const int64_t unknowns = n.integer("num_oov_indices", 1);
  if (unknowns < 0) fail("the option 'num_oov_indices' cannot be {}", unknowns);
  const auto token = [&](const char* option) { return n.array(option).to_integers().at(0); };
  const int64_t first_unknown = n.has("mask_token") && gives_ids;
  const int64_t first = first_unknown + unknowns;
  Shape tokens = n.array("vocabulary").to_integers();
  const auto is_unknown = [&](int64_t each) { return n.has("oov_token") && each == token("oov_token"); };
  if (std::ssize(tokens) >= first && (first_unknown == 0 || tokens[0] == token("mask_token")) &&
      std::all_of(tokens.begin() + first_unknown, tokens.begin() + first, is_unknown))
    tokens.erase(tokens.begin(), tokens.begin() + first);
  Shape numbers(tokens.size());
  std::iota(numbers.begin(), numbers.end(), first);

  const Tensor x = integers_in(n.x());
  if (n.flag("invert")) {
    const Tensor found = ops::look_up(x, Array(numbers), constant(n.graph(), Array(tokens)), token("oov_token"));
    return as(first_unknown > 0 ? where(equal(x, 0), token("mask_token"), found) : found,
              parse_dtype(n.word("vocabulary_dtype", "int64")));
  }
  constexpr int64_t kMissing = -1;
  constexpr int64_t kNowhere = -2;
  Tensor ids = ops::look_up(x, Array(tokens), constant(n.graph(), Array(numbers)), kMissing);
  if (n.has("mask_token")) ids = where(equal(x, token("mask_token")), gives_ids ? 0 : kNowhere, ids);
  if (unknowns == 0) {
    ids = require(ids, all(not_equal(ids, kMissing)), "a token is not in the vocabulary, and num_oov_indices is 0");
  } else {
    const bool hashes = unknowns > 1 && n.word("oov_method", "") == "farmhash";
    ids = where(equal(ids, kMissing), first_unknown + (hashes ? hash_to_bins(n, x, unknowns) : mod(x, unknowns)), ids);
  }
  const int64_t depth = n.flag("pad_to_max_tokens") ? positive(n, "max_tokens") : first + std::ssize(tokens);
  if (const Tensor weights = n.stored("idf_weights")) return encode(n, ids, depth, weights.dtype()) * weights;
  return encode(n, ids, depth, gives_ids || !n.is_keras2() ? DType::int64 : dtype_of_layer(n));
}

Weights idf_weights(const Config& config) {
  if (config.word("output_mode", "int") != "tf_idf") return {};
  return {{.name = "idf_weights", .trainable = false, .storage = Weight::Storage::by_name}};
}

constexpr Lowering kCategoryLayers[] = {
    {"CategoryEncoding", category_encoding, "count_weights num_tokens output_mode"},
    {"Discretization", discretization, "bin_boundaries num_bins epsilon output_mode"},
    {"Hashing", hashing, "num_bins mask_value salt output_mode"},
    {"HashedCrossing", hashed_crossing, "num_bins output_mode"},
    {"IntegerLookup", integer_lookup,
     "vocabulary vocabulary_size vocabulary_dtype has_input_vocabulary max_tokens pad_to_max_tokens num_oov_indices "
     "oov_token oov_method salt mask_token invert idf_weights output_mode",
     nullptr, idf_weights},
    {"StringLookup TextVectorization", [](const Call&) -> Tensor { unsupported("{}", kNoStrings); }},
};

}  // namespace

Lowerings category_layers() { return kCategoryLayers; }

}  // namespace regraft::keras
