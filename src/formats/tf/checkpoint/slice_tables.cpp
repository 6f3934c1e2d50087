#include <unordered_map>

#include "formats/tf/checkpoint/blocks.h"
#include "formats/tf/checkpoint/checkpoint.h"
#include "formats/tf/checkpoint/table.h"
#include "formats/tf/model_file.h"
#include "formats/tf/schema/checkpoint.pb.h"
#include "formats/tf/values.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

class SliceTables final : public Checkpoint {
 public:
  explicit SliceTables(const std::vector<std::string>& paths) {
    for (const std::string& path : paths) {
      read_table(path, [&](const std::string& /*key*/, std::string_view value) { add_entry(path, value); });
    }
  }

  std::set<std::string> keys() const override {
    std::set<std::string> keys;
    for (const auto& [key, saved] : tensors_) keys.insert(key);
    return keys;
  }

  DType dtype(const std::string& key) const override {
    const auto saved = tensors_.find(key);
    return saved == tensors_.end() ? DType::unknown : saved->second.dtype;
  }

  Array read(const std::string& key) const override {
    const Saved& saved = tensors_.at(key);
    Array whole = assemble(saved.pieces, saved.dtype, saved.shape);
    if (!whole) damaged(saved.path, text("the parts of {} do not make up the whole", quote(key)));
    return whole;
  }

 private:
  struct Saved {
    std::string path;
    DType dtype;
    Shape shape;
    std::vector<Piece> pieces = {};
  };

  /// A table's first entry lists its tensors. Each of the others holds one piece, with no dtype or shape of its own.
  void add_entry(const std::string& path, std::string_view value) {
    proto::SavedTensorSlices entry;
    if (!parse_quietly(entry, value)) damaged(path, "an entry is malformed");
    for (const proto::SavedSliceMeta& tensor : entry.meta().tensor()) {
      tensors_.try_emplace(tensor.name(), Saved{path, to_dtype(tensor.type()), to_shape(tensor.shape())});
    }
    if (!entry.has_data()) return;
    const proto::SavedSlice& piece = entry.data();
    if (!is_storable(dtype(piece.name()))) return;
    Saved& saved = tensors_.at(piece.name());
    const std::optional<Block> block = to_block(piece.slice(), saved.shape);
    if (!block) damaged(path, text("a part of {} lies outside it", quote(piece.name())));
    saved.pieces.push_back({*block, listed_values(piece.data(), saved.dtype)});
  }

  std::unordered_map<std::string, Saved> tensors_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_slice_tables(const std::vector<std::string>& paths) {
  return std::make_unique<SliceTables>(paths);
}

}  // namespace regraft::tf
