#pragma once

#include "formats/tf/lower/common.h"

// What the ops on ragged tensors share.
namespace regraft::tf {

/// The rows of one ragged axis. Row i has the items from `splits[i]` up to `splits[i + 1]`.
class Rows {
 public:
  static Rows from_splits(Tensor splits);
  static Rows from_lengths(Tensor lengths);
  /// `ids` has the row of each item, and is sorted.
  static Rows from_ids(Tensor ids, Tensor count);

  Tensor splits() const { return splits_; }
  Tensor count() const;
  Tensor item_count() const;
  Tensor starts() const;
  Tensor lengths() const;
  Tensor longest() const;

  /// For each item, its row and its place in that row.
  Tensor ids() const;
  Tensor places() const;
  /// For each item, where it would be if each row began at its entry of `starts`.
  Tensor positions_from(Tensor starts) const;

  /// The same rows, of the items that `inner` divides each of their items into.
  Rows through(const Rows& inner) const;

 private:
  explicit Rows(Tensor splits) : splits_(splits) {}

  Tensor splits_;
};

/// What a variant that holds a ragged tensor is stored in. A vector of such variants is a list.
inline constexpr DType kVariantDType = DType::float64;

/// Whether an input of the node is such a vector.
bool is_batch_of_variants(const TfNode& n, int input);

}  // namespace regraft::tf
