#pragma once

#include <cstdint>
#include <string>

// Reading files, with errors that name them.
namespace regraft::tf {

/// Throws unless the path leads to a regular file.
uint64_t file_size(const std::string& path);

/// Throws unless the file has all of these bytes.
void read_bytes(const std::string& path, uint64_t offset, uint64_t size, void* destination);

/// The file's first `limit` bytes, or all of them.
std::string read_file(const std::string& path, uint64_t limit = UINT64_MAX);

}  // namespace regraft::tf
