#include "array/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <utility>
#include <vector>

#include "array/fail.h"

namespace regraft {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const std::string& name, int cause = errno) {
  fail(cause == ENOENT ? Error::Kind::missing_file : Error::Kind::file, "cannot write {}: {}", name,
       std::strerror(cause));
}

/// What a path leads to, through any symbolic links.
fs::path resolved(const fs::path& path, const std::string& name) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) fail_to_write(name, error.value());
  return target.has_filename() ? target : target.parent_path();
}

/// A path beside the target, which is removed with all that is in it unless it was renamed.
class Draft {
 public:
  explicit Draft(fs::path target) : target_(std::move(target)) {
    static std::atomic<int> count = 0;
    // A process that was killed may have had the same id.
    do {
      path_ = target_.parent_path() / text(".regraft-{}-{}.part", getpid(), count++);
    } while (is_taken(path_));
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    if (!is_needed) fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }
  const fs::path& target() const { return target_; }

  /// Set while it holds the only copy of something.
  bool is_needed = false;

 private:
  fs::path target_;
  fs::path path_;
};

/// Errors name the files where they are meant to end up, in `destination`.
void fill_draft(const fs::path& folder, const FillFolder& fill, const fs::path& destination) {
  try {
    fill(folder);
  } catch (const Error& error) {
    std::string message = error.what();
    const std::string inside = folder / "";
    if (const size_t at = message.find(inside); at != std::string::npos)
      message.replace(at, inside.size(), destination / "");
    throw Error(error.kind(), message);
  }
}

/// Several files cannot be renamed at once. So their names first become symbolic links that lead to the old files by
/// way of one more link. Renaming another link over that one is the instant at which all change.
class Changeover {
 public:
  explicit Changeover(const fs::path& path)
      : path_(path), draft_(resolved(path.has_parent_path() ? path.parent_path() : ".", path) / path.filename()) {
    for (const char* folder : {"", "old", "new", "links"}) {
      if (mkdir(inside(folder).c_str(), 0777) != 0) fail_to_write(path);
    }
  }

  void run(const FillFolder& fill) {
    fill_draft(inside("new"), fill, path_.parent_path());
    list_new_files();
    const bool has_links = make_links();
    draft_.is_needed = true;
    if (has_links) {
      for (const fs::path& name : names_) move(inside("links") / name, place_of(name));
      move(inside("next"), inside("current"));
    } else {
      for (auto name = names_.rbegin(); name != names_.rend(); ++name) {
        if (is_taken(place_of(*name))) move(place_of(*name), inside("old") / *name);
      }
    }
    for (const fs::path& name : names_) move(inside("new") / name, place_of(name));
    draft_.is_needed = false;
  }

 private:
  fs::path inside(const char* name) const { return draft_.path() / name; }
  fs::path place_of(const fs::path& name) const { return draft_.target().parent_path() / name; }

  void list_new_files() {
    std::error_code error;
    for (const fs::directory_entry& file : fs::directory_iterator(inside("new"), error)) {
      const fs::path name = file.path().filename();
      names_.insert(name == path_.filename() ? names_.end() : names_.begin(), name);
      std::error_code ignored;
      const fs::file_status old = fs::status(place_of(name), ignored);
      if (is_directory(old)) fail_to_write(path_.parent_path() / name, EISDIR);
      if (exists(old)) fs::permissions(file, old.permissions(), ignored);
    }
    if (error) fail_to_write(path_, error.value());
  }

  bool make_links() const {
    for (const fs::path& name : names_) {
      std::error_code error;
      const fs::path old = fs::canonical(place_of(name), error);
      const auto keep = old == place_of(name) ? link : symlink;
      if (!error && keep(old.c_str(), (inside("old") / name).c_str()) != 0) return give_up_links();
      const fs::path by_way_of_current = draft_.path().filename() / "current" / name;
      if (symlink(by_way_of_current.c_str(), (inside("links") / name).c_str()) != 0) return give_up_links();
    }
    const bool has_switch =
        symlink("old", inside("current").c_str()) == 0 && symlink("new", inside("next").c_str()) == 0;
    return has_switch || give_up_links();
  }

  /// Renaming a file over a hard link to itself would do nothing.
  bool give_up_links() const {
    if (errno == ENOSPC || errno == EDQUOT) fail_to_write(path_);
    for (const fs::path& name : names_) unlink((inside("old") / name).c_str());
    return false;
  }

  void move(const fs::path& from, const fs::path& to) const {
    if (std::rename(from.c_str(), to.c_str()) != 0) fail_to_write(path_);
  }

  fs::path path_;
  Draft draft_;
  /// That of `path_` comes last.
  std::vector<fs::path> names_;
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

bool is_taken(const std::string& path) {
  std::error_code ignored;
  return exists(fs::symlink_status(path, ignored));
}

bool path_exists(const std::string& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool is_file(const std::string& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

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
  const Draft draft(resolved(path, path));
  write_to(draft.path());
  if (exists(old)) fs::permissions(draft.path(), old.permissions(), ignored);
  if (std::rename(draft.path().c_str(), draft.target().c_str()) != 0) fail_to_write(path);
}

void replace_file(const std::string& path, std::string_view content) {
  replace_file(path, [&](FileWriter& file) { file.write(content); });
}

void replace_folder(const std::string& path, const FillFolder& fill) {
  const Draft draft(resolved(path, path));
  std::error_code error;
  if (fs::create_directories(draft.path(), error); error) fail_to_write(path, error.value());
  fill_draft(draft.path(), fill, path);
  if (std::rename(draft.path().c_str(), draft.target().c_str()) == 0) return;
  if ((errno != ENOTEMPTY && errno != EEXIST) || !swap_in(draft)) fail_to_write(path);
}

void replace_together(const std::string& path, const FillFolder& fill) { Changeover(path).run(fill); }

}  // namespace regraft
