#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

// The sorted table, in LevelDB's layout, that both checkpoint formats are made of.
namespace regraft::tf {

/// Whether a file ends as one does.
bool is_table(const std::string& path);

/// Calls `visit(key, value)` for every entry in order, after verifying the checksum of its block.
void read_table(const std::string& path, const std::function<void(const std::string&, std::string_view)>& visit);

/// The bytes of a table with these entries.
std::string build_table(const std::map<std::string, std::string>& entries);

[[noreturn]] void damaged(const std::string& path, std::string_view reason);

}  // namespace regraft::tf
