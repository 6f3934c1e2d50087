#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "formats/onnx/schema.pb.h"

// ONNX's lists of keys and values, such as `metadata_props`.
namespace regraft::onnx {

using Properties = google::protobuf::RepeatedPtrField<proto::StringStringEntryProto>;

/// Empty if there is none.
inline std::string_view property(const Properties& properties, std::string_view key) {
  const auto found = std::ranges::find(properties, key, &proto::StringStringEntryProto::key);
  return found == properties.end() ? std::string_view() : found->value();
}

inline void add_property(Properties& properties, std::string_view key, const std::string& value) {
  proto::StringStringEntryProto& entry = *properties.Add();
  entry.set_key(std::string(key));
  entry.set_value(value);
}

}  // namespace regraft::onnx
