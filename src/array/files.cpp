#include "array/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <utility>

#include "array/fail.h"

namespace regraft {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const std::string& name, int cause = errno) {
  fail(cause == ENOENT ? Error::Kind::missing_file : Error::Kind::file, "cannot write {}: {}", name,
       std::strerror(cause));
}

/// A path beside the target, which is removed with all that is in it unless it was renamed.
class Draft {
 public:
  explicit Draft(const std::string& path) {
    static std::atomic<int> count = 0;
    std::error_code error;
    target_ = fs::weakly_canonical(fs::absolute(path, error), error);
    if (error) fail_to_write(path, error.value());
    if (!target_.has_filename()) target_ = target_.parent_path();
    path_ = target_.parent_path() / text(".regraft-{}-{}.part", getpid(), count++);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }
  const fs::path& target() const { return target_; }

 private:
  fs::path target_;
  fs::path path_;
};

/// Puts the draft in place of a folder that is not empty, which a plain rename refuses.
bool swap_in(const Draft& draft) {
#ifdef RENAME_EXCHANGE
  if (renameat2(AT_FDCWD, draft.path().c_str(), AT_FDCWD, draft.target().c_str(), RENAME_EXCHANGE) == 0) return true;
#endif
  // Some file systems cannot swap. A crash between these two leaves the old folder whole, under another name.
  const Draft old(draft.target());
  if (std::rename(draft.target().c_str(), old.path().c_str()) != 0) return false;
  if (std::rename(draft.path().c_str(), draft.target().c_str()) == 0) return true;
  const int cause = errno;
  std::rename(old.path().c_str(), draft.target().c_str());
  errno = cause;
  return false;
}

}  // namespace

FileWriter::FileWriter(const std::string& path, std::string name)
    : name_(std::move(name)), descriptor_(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to_write(name_);
}

FileWriter::~FileWriter() {
  if (descriptor_ >= 0) close(descriptor_);
}

void FileWriter::write(std::string_view bytes) {
  size_ += bytes.size();
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write(name_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void FileWriter::finish() {
  const bool is_synced = fsync(descriptor_) == 0 || errno == EINVAL;
  if (!is_synced || close(std::exchange(descriptor_, -1)) != 0) fail_to_write(name_);
}

void replace_file(const std::string& path, const WriteContent& write) {
  std::error_code ignored;
  const fs::file_status old = fs::status(path, ignored);
  if (is_directory(old)) fail_to_write(path, EISDIR);
  const auto write_to = [&](const std::string& destination) {
    FileWriter file(destination, path);
    write(file);
    file.finish();
  };
  // A pipe or a device holds nothing to lose, and must not be replaced.
  if (exists(old) && !is_regular_file(old)) return write_to(path);
  const Draft draft(path);
  write_to(draft.path());
  if (exists(old)) fs::permissions(draft.path(), old.permissions(), ignored);
  if (std::rename(draft.path().c_str(), draft.target().c_str()) != 0) fail_to_write(path);
}

void replace_file(const std::string& path, std::string_view content) {
  replace_file(path, [&](FileWriter& file) { file.write(content); });
}

void replace_folder(const std::string& path, const std::function<void(const std::string&)>& fill) {
  const Draft draft(path);
  std::error_code error;
  if (fs::create_directories(draft.path(), error); error) fail_to_write(path, error.value());
  fill(draft.path());
  if (std::rename(draft.path().c_str(), draft.target().c_str()) == 0) return;
  if ((errno != ENOTEMPTY && errno != EEXIST) || !swap_in(draft)) fail_to_write(path);
}

}  // namespace regraft
