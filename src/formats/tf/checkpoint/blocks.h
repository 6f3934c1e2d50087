#pragma once

#include <optional>
#include <string>
#include <vector>

#include "regraft/array.h"

// A partitioned variable is saved as rectangular blocks of one tensor, and may be restored as different ones.
namespace regraft::tf {

namespace proto {
class TensorSliceProto;
}

struct Block {
  Shape start;
  Shape size;
};

/// Nothing unless the slice lies within `whole`.
std::optional<Block> to_block(const proto::TensorSliceProto& slice, const Shape& whole);

/// Reads a saver's specification, such as "10 4 0,5:-": the whole shape, then a start and length or a dash per axis.
Block parse_block(const std::string& specification, const Shape& whole);

/// A tensor in a checkpoint, or for one part of a partitioned variable a block of it.
struct Place {
  std::string key;
  Shape shape;
  Block block;
};

struct Piece {
  Block block;
  Array values;
};

/// The whole tensor, or a null Array unless the pieces have its dtype and cover it exactly once.
Array assemble(const std::vector<Piece>& pieces, DType dtype, const Shape& whole);

Array cut_out(const Array& whole, const Block& block);

}  // namespace regraft::tf
