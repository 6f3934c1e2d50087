#include "formats/onnx/columns.h"

#include <algorithm>

#include "formats/onnx/properties.h"
#include "ir/queries.h"
#include "regraft/message.h"

namespace regraft::onnx {
namespace {

constexpr const char* kAttribute = "_column_names";
/// The column's number follows.
constexpr std::string_view kKeyPrefix = "regraft.column.";

bool names_a_column(const proto::StringStringEntryProto& entry) { return entry.key().starts_with(kKeyPrefix); }

}  // namespace

std::vector<std::string> column_names(Tensor input) {
  const ir::Node& node = input->producer();
  if (const auto* names = find_attribute<std::vector<std::string>>(node, kAttribute)) return *names;
  const Record* record = record_of(node);
  std::vector<std::string> names;
  if (!record || !record->input) return names;
  for (const proto::StringStringEntryProto& entry : record->input->metadata_props()) {
    if (entry.key() == text("{}{}", kKeyPrefix, names.size())) names.push_back(entry.value());
  }
  return names;
}

void set_column_names(Tensor input, std::vector<std::string> names) {
  input->producer().attrs[kAttribute] = std::move(names);
}

void write_column_names(Tensor input, proto::ValueInfoProto& info) {
  if (!input->producer().attrs.contains(kAttribute)) return;
  auto& entries = *info.mutable_metadata_props();
  entries.erase(std::remove_if(entries.begin(), entries.end(), names_a_column), entries.end());
  const std::vector<std::string> names = column_names(input);
  for (size_t i = 0; i < names.size(); ++i) add_property(entries, text("{}{}", kKeyPrefix, i), names[i]);
}

}  // namespace regraft::onnx
