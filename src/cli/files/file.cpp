#include "cli/files/file.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "regraft/message.h"

namespace regraft::files {
namespace {

struct Closer {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Closer>;

}  // namespace

std::string read_file(const std::string& path) {
  const File file(std::fopen(path.c_str(), "rb"));
  std::string contents;
  char block[1 << 16];
  while (file && !std::feof(file.get()) && !std::ferror(file.get())) {
    contents.append(block, std::fread(block, 1, sizeof block, file.get()));
  }
  if (!file || std::ferror(file.get())) {
    const int error = errno;
    fail(error == ENOENT ? Error::Kind::missing_file : Error::Kind::file, "cannot read {}: {}", path,
         std::strerror(error));
  }
  return contents;
}

std::string extension_of(const std::string& path) {
  std::string extension = std::filesystem::path(path).extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension;
}

}  // namespace regraft::files
