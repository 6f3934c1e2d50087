#include "formats/tf/checkpoint/blocks.h"

#include <cstring>
#include <sstream>

#include "formats/tf/schema/checkpoint.pb.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

bool overlap(const Block& a, const Block& b) {
  for (size_t axis = 0; axis < a.start.size(); ++axis) {
    if (a.start[axis] + a.size[axis] <= b.start[axis] || b.start[axis] + b.size[axis] <= a.start[axis]) return false;
  }
  return true;
}

/// Calls `copy(offset in the whole, offset in the block, length)`, in bytes, for each row of the block.
template <class Copy>
void for_each_row(const Block& block, const Shape& whole, DType dtype, Copy copy) {
  const int64_t count = element_count(block.size);
  const int64_t row = block.size.empty() ? 1 : block.size.back();
  const auto width = static_cast<int64_t>(size_of(dtype));
  for (int64_t first = 0; first < count; first += row) {
    int64_t offset = 0;
    int64_t stride = 1;
    int64_t rest = first;
    for (size_t axis = whole.size(); axis-- > 0;) {
      offset += (block.start[axis] + rest % block.size[axis]) * stride;
      rest /= block.size[axis];
      stride *= whole[axis];
    }
    copy(offset * width, first * width, row * width);
  }
}

}  // namespace

std::optional<Block> to_block(const proto::TensorSliceProto& slice, const Shape& whole) {
  if (std::cmp_not_equal(slice.extent_size(), whole.size())) return std::nullopt;
  Block block;
  for (const auto& extent : slice.extent()) {
    const int64_t limit = whole[block.size.size()];
    const int64_t size = extent.has_length() && extent.length() != -1 ? extent.length() : limit;
    if (extent.start() < 0 || size < 0 || size > limit - extent.start()) return std::nullopt;
    block.start.push_back(extent.start());
    block.size.push_back(size);
  }
  return block;
}

Block parse_block(const std::string& specification, const Shape& whole) {
  std::istringstream words(specification);
  Shape stated(whole.size());
  for (int64_t& size : stated) words >> size;
  proto::TensorSliceProto slice;
  for (std::string part; std::getline(words >> std::ws, part, ':');) {
    auto& extent = *slice.add_extent();
    if (part == "-") continue;
    int64_t start = 0;
    int64_t length = 0;
    char comma = 0;
    const bool parsed = std::istringstream(part) >> start >> comma >> length && comma == ',';
    extent.set_start(parsed ? start : -1);
    extent.set_length(length);
  }
  const std::optional<Block> block = to_block(slice, whole);
  if (stated != whole || !block) fail("the part {} does not fit the saved shape {}", quote(specification), whole);
  return *block;
}

Array assemble(const std::vector<Piece>& pieces, DType dtype, const Shape& whole) {
  int64_t count = 0;
  for (const Piece& piece : pieces) {
    if (piece.values.dtype() != dtype || piece.values.size() != element_count(piece.block.size)) return {};
    for (const Piece* other = pieces.data(); other != &piece; ++other) {
      if (overlap(piece.block, other->block)) return {};
    }
    count += piece.values.size();
  }
  if (count != element_count(whole)) return {};
  if (pieces.size() == 1) return pieces[0].values.reshaped(whole);

  Array result = Array::empty(dtype, whole);
  for (const Piece& piece : pieces) {
    for_each_row(piece.block, whole, dtype, [&](int64_t outer, int64_t inner, int64_t length) {
      std::memcpy(static_cast<char*>(result.mutable_data()) + outer,
                  static_cast<const char*>(piece.values.data()) + inner, length);
    });
  }
  return result;
}

Array cut_out(const Array& whole, const Block& block) {
  Array result = Array::empty(whole.dtype(), block.size);
  for_each_row(block, whole.shape(), whole.dtype(), [&](int64_t outer, int64_t inner, int64_t length) {
    std::memcpy(static_cast<char*>(result.mutable_data()) + inner, static_cast<const char*>(whole.data()) + outer,
                length);
  });
  return result;
}

}  // namespace regraft::tf
