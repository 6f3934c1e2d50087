#include "mutate.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

namespace regraft::fuzz {
namespace {

using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  bool change_message(std::string& bytes) {
    UnknownFieldSet fields;
    if (!fields.ParseFromString(bytes) || fields.empty()) return false;
    const int index = pick_field(fields);
    if (below(24) == 0) {
      fields.DeleteSubrange(index, 1);
    } else if (below(24) == 0) {
      const UnknownField repeated = fields.field(index);
      fields.AddField(repeated);
    } else if (!change_field(*fields.mutable_field(index))) {
      return false;
    }
    return fields.SerializeToString(&bytes);
  }

 private:
  size_t below(size_t end) { return random_() % end; }

  /// Large fields hold more to change.
  int pick_field(const UnknownFieldSet& fields) {
    std::vector<size_t> weights;
    for (int i = 0; i < fields.field_count(); ++i) {
      const UnknownField& field = fields.field(i);
      weights.push_back(8 +
                        (field.type() == UnknownField::TYPE_LENGTH_DELIMITED ? field.length_delimited().size() : 0));
    }
    return std::discrete_distribution<int>(weights.begin(), weights.end())(random_);
  }

  int64_t awkward_integer() {
    constexpr int64_t kLarge[] = {
        255, 65536, INT32_MAX, INT32_MAX + int64_t{1}, int64_t{1} << 32, int64_t{1} << 62, INT64_MAX};
    const auto size = below(2) == 0 ? static_cast<int64_t>(below(12)) : kLarge[below(std::size(kLarge))];
    return below(3) == 0 ? -1 - size : size;
  }

  float awkward_float() {
    using Limits = std::numeric_limits<float>;
    constexpr float kSizes[] = {0, 1e-30F, 0.3F, 1, 7, 1e10F, 1e30F, Limits::infinity(), Limits::quiet_NaN()};
    return kSizes[below(std::size(kSizes))] * (below(3) == 0 ? -1.0F : 1.0F);
  }

  bool change_field(UnknownField& field) {
    switch (field.type()) {
      case UnknownField::TYPE_VARINT: field.set_varint(awkward_integer()); return true;
      case UnknownField::TYPE_FIXED32: field.set_fixed32(std::bit_cast<uint32_t>(awkward_float())); return true;
      case UnknownField::TYPE_LENGTH_DELIMITED: return change_bytes(*field.mutable_length_delimited());
      default: return false;
    }
  }

  /// Names are left alone: a dangling one is refused before anything else is looked at.
  bool change_bytes(std::string& bytes) {
    if (std::ranges::all_of(bytes, [](unsigned char letter) { return std::isprint(letter) != 0; })) return false;
    if (UnknownFieldSet().ParseFromString(bytes)) return change_message(bytes);
    if (bytes.size() % 8 == 0 && below(2) == 0) return change_element(bytes, awkward_integer());
    if (bytes.size() % 4 != 0) return change_element(bytes, static_cast<int8_t>(below(12)));
    return below(2) == 0 ? change_element(bytes, awkward_float())
                         : change_element(bytes, static_cast<int32_t>(awkward_integer()));
  }

  template <class T>
  bool change_element(std::string& bytes, T value) {
    std::memcpy(bytes.data() + below(bytes.size() / sizeof value) * sizeof value, &value, sizeof value);
    return true;
  }

  std::mt19937 random_;
};

}  // namespace

bool mutate_message(std::string& bytes, unsigned seed) {
  Mutator mutator(seed);
  for (int attempt = 0; attempt < 16; ++attempt) {
    if (mutator.change_message(bytes)) return true;
  }
  return false;
}

}  // namespace regraft::fuzz
