#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <utility>
#include <vector>

#include "regraft/message.h"

namespace regraft {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const std::string& name, int cause = errno) {
  fail(cause == ENOENT ? Error::Kind::missing_file : Error::Kind::file, "cannot write {}: {}", name,
       std::strerror(cause));
}

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

/// All but the folders at any depth below `folder`, relative to it.
std::vector<fs::path> files_below(const fs::path& folder, std::error_code& error) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (!is_directory(entry->symlink_status(error))) files.push_back(entry->path().lexically_relative(folder));
  }
  return files;
}

bool is_scratch(const fs::path& name) { return name.string().starts_with(".regraft-") && name.extension() == ".part"; }

/// The scratch folder that a symbolic link leads into, or nothing.
fs::path scratch_behind(const fs::path& link) {
  std::error_code ignored;
  const fs::path target = fs::read_symlink(link, ignored);
  const auto found = std::find_if(target.begin(), target.end(), is_scratch);
  return found == target.end() ? fs::path() : *found;
}

/// Whether a Replacement was cut short here, so that this holds the only copy of a file.
bool is_needed(const fs::path& scratch) {
  std::error_code ignored;
  for (const char* side : {"old", "new"}) {
    for (const fs::path& name : files_below(scratch / side, ignored)) {
      const fs::path place = scratch.parent_path() / name;
      const bool is_moved_out =
          !is_taken(place) && is_taken(scratch / "old" / name) && is_taken(scratch / "new" / name);
      if (is_moved_out || scratch_behind(place) == scratch.filename()) return true;
    }
  }
  return false;
}

/// A lock, unlike a process id, is gone with its holder, and means the same in every container.
void clear_abandoned(const fs::path& parent) {
  std::error_code error;
  for (fs::directory_iterator entry(parent, error), end; !error && entry != end; entry.increment(error)) {
    if (!is_scratch(entry->path().filename())) continue;
    const int descriptor = open(entry->path().c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) continue;
    std::error_code ignored;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 && !is_needed(*entry)) fs::remove_all(*entry, ignored);
    close(descriptor);
  }
}

bool names_descriptor(const fs::path& path) {
  std::error_code ignored;
  const fs::path folder = fs::canonical(folder_of(path), ignored);
  return fs::is_symlink(path, ignored) && (folder == "/dev" || folder == fs::canonical("/dev/fd", ignored));
}

/// The file behind a link may be read-only just because it is shared.
void copy_permissions(const fs::path& from, const fs::path& to) {
  std::error_code ignored;
  const fs::perms added = fs::is_symlink(from, ignored) ? fs::perms::owner_write : fs::perms::none;
  if (is_file(from)) fs::permissions(to, fs::status(from, ignored).permissions() | added, ignored);
}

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
class Replacement {
 public:
  explicit Replacement(const fs::path& path) : path_(path), scratch_(folder_of(path), path) {}

  void run(const FillFolder& fill) {
    make_folder(inside("new"));
    fill_draft(inside("new"), fill, path_.parent_path());
    list_new_files();
    if (make_links()) {
      for (const fs::path& name : names_) move(inside("links") / name, place_of(name));
      move(inside("next"), inside("current"));
    } else {
      for (auto name = names_.rbegin(); name != names_.rend(); ++name) {
        if (is_taken(place_of(*name))) move(place_of(*name), inside("old") / *name);
      }
    }
    for (const fs::path& name : names_) move(inside("new") / name, place_of(name));
  }

 private:
  fs::path inside(const char* name) const { return fs::path(scratch_.path()) / name; }
  fs::path place_of(const fs::path& name) const { return path_.parent_path() / name; }

  void make_folder(const fs::path& folder) const {
    std::error_code error;
    if (fs::create_directories(folder, error); error) fail_to_write(path_, error.value());
  }

  void list_new_files() {
    std::error_code error;
    names_ = files_below(inside("new"), error);
    if (error) fail_to_write(path_, error.value());
    std::partition(names_.begin(), names_.end(), [&](const fs::path& name) { return name != path_.filename(); });
    for (const fs::path& name : names_) {
      if (is_folder(place_of(name))) fail_to_write(place_of(name), EISDIR);
      for (fs::path folder = name.parent_path(); !folder.empty(); folder = folder.parent_path()) {
        if (!fs::is_symlink(place_of(folder), error)) continue;
        fail(Error::Kind::file, "cannot write {}: {} is a link to a folder that others may share; save to a new folder",
             place_of(name).string(), place_of(folder).string());
      }
      for (const fs::path& side : {inside("old"), inside("links"), folder_of(path_)})
        make_folder(folder_of(side / name));
      copy_permissions(place_of(name), inside("new") / name);
    }
  }

  bool make_links() const {
    for (const fs::path& name : names_) {
      std::error_code missing;
      std::error_code ignored;
      const fs::path old = fs::canonical(place_of(name), missing);
      const auto keep = fs::is_symlink(place_of(name), ignored) ? symlink : link;
      if (!missing && keep(old.c_str(), (inside("old") / name).c_str()) != 0) return give_up_links();
      const fs::path by_way_of_current = fs::path(scratch_.path()).filename() / "current" / name;
      const fs::path target = by_way_of_current.lexically_relative(folder_of(name));
      if (symlink(target.c_str(), (inside("links") / name).c_str()) != 0) return give_up_links();
    }
    // Whoever may read the files now reads them through this folder.
    chmod(scratch_.path().c_str(), 0711);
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
  ScratchFolder scratch_;
  /// That of `path_` comes last.
  std::vector<fs::path> names_;
};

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

bool is_same_file(const std::string& a, const std::string& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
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

ScratchFolder::ScratchFolder(const std::string& parent, const std::string& purpose) {
  static std::atomic<int> count = 0;
  clear_abandoned(parent);
  while (true) {
    path_ = fs::path(parent) / text(".regraft-{}-{}.part", getpid(), count++);
    if (mkdir(path_.c_str(), 0700) != 0) {
      if (errno != EEXIST) fail_to_write(purpose);
      continue;
    }
    descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    flock(descriptor_, LOCK_EX);
    // Until it was locked, another process could take it for abandoned.
    if (is_taken(path_)) return;
    close(descriptor_);
  }
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  if (!is_needed(path_)) fs::remove_all(path_, ignored);
  close(descriptor_);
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
  // A pipe or a device holds nothing to lose, and must not be replaced. Nor must the link /dev/stdout.
  if ((exists(old) && !is_regular_file(old)) || names_descriptor(path)) return write_to(path);
  const ScratchFolder scratch(folder_of(path), path);
  const std::string draft = scratch.path() + "/file";
  write_to(draft);
  copy_permissions(path, draft);
  if (std::rename(draft.c_str(), path.c_str()) != 0) fail_to_write(path);
}

void replace_file(const std::string& path, std::string_view content) {
  replace_file(path, [&](FileWriter& file) { file.write(content); });
}

void replace_together(const std::string& path, const FillFolder& fill) {
  Replacement(path).run(fill);
  // The old files may have been links into what an interrupted replacement left.
  clear_abandoned(folder_of(path));
}

void replace_in_folder(const std::string& folder, const std::string& name, const FillFolder& fill) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(fs::path(folder) / name, error).parent_path(), error);
  if (!error) fs::create_directories(target.parent_path(), error);
  if (error) fail_to_write(folder, error.value());
  if (path_exists(target)) {
    clear_abandoned(target.parent_path());
    return replace_together(fs::path(folder) / name, fill);
  }
  const ScratchFolder scratch(target.parent_path(), folder);
  const std::string draft = scratch.path() + "/folder";
  if (mkdir(draft.c_str(), 0777) != 0) fail_to_write(folder);
  fill_draft(draft, fill, folder);
  if (std::rename(draft.c_str(), target.c_str()) != 0) fail_to_write(folder);
}

bool is_vacant(const std::string& folder) {
  std::error_code error;
  bool has_scratch = false;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (is_scratch(entry->path().filename())) {
      has_scratch = true;
      entry.disable_recursion_pending();
    } else if (!is_folder(entry->path()) && scratch_behind(*entry).empty()) {
      return false;
    }
  }
  return !error && (has_scratch || fs::is_empty(folder, error));
}

}  // namespace regraft
