#include "formats/tf/bytes.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>

#include "regraft/message.h"

namespace regraft::tf {

uint64_t file_size(const std::string& path) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  if (!error) return size;
  const bool missing = error == std::errc::no_such_file_or_directory;
  fail(missing ? Error::Kind::missing_file : Error::Kind::file, "cannot read {}: {}", quote(path), error.message());
}

void read_bytes(const std::string& path, uint64_t offset, uint64_t size, void* destination) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail(Error::Kind::file, "cannot open {}: {}", quote(path), std::generic_category().message(errno));
  file.seekg(static_cast<std::streamoff>(offset));
  if (!file.read(static_cast<char*>(destination), static_cast<std::streamsize>(size))) {
    fail(Error::Kind::file, "cannot read {} bytes at offset {} of {}", size, offset, quote(path));
  }
}

std::string read_file(const std::string& path, uint64_t limit) {
  std::string content(std::min(file_size(path), limit), '\0');
  read_bytes(path, 0, content.size(), content.data());
  return content;
}

}  // namespace regraft::tf
