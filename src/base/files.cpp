#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include "regraft/message.h"

namespace regraft {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_read(const std::string& name, int cause = errno) {
  fail(cause == ENOENT ? Error::Kind::missing_file : Error::Kind::file, "cannot read {}: {}", name,
       std::strerror(cause));
}

[[noreturn]] void fail_to_write(const std::string& name, int cause = errno) {
  fail(cause == ENOENT ? Error::Kind::missing_file : Error::Kind::file, "cannot write {}: {}", name,
       std::strerror(cause));
}

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

/// All but the folders at any depth below `folder`, relative to it.
std::vector<fs::path> files_below(const fs::path& folder, std::error_code& error) {
  std::vector<fs::path> files;
  if (fs::is_symlink(folder, error)) return files;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (!is_directory(entry->symlink_status(error))) files.push_back(entry->path().lexically_relative(folder));
  }
  return files;
}

bool is_scratch(const fs::path& name) { return name.string().starts_with(".regraft-") && name.extension() == ".part"; }

// Several files cannot be renamed at once. So the new ones wait in a scratch folder, the main file in `last` and its
// companions in `new`. The old ones move to `old`, the main file first, and then the new ones move in, the main file
// last. Once the old main file is gone, whoever finds the folder can finish the job.

/// The main file, if it is waiting and its place is empty.
std::optional<fs::path> pending_file(const fs::path& scratch) {
  std::error_code ignored;
  for (const fs::path& name : files_below(scratch / "last", ignored)) {
    if (!is_taken(scratch.parent_path() / name)) return name;
  }
  return std::nullopt;
}

bool move_file(const fs::path& from, const fs::path& to) {
  std::error_code ignored;
  fs::create_directories(folder_of(to), ignored);
  return std::rename(from.c_str(), to.c_str()) == 0;
}

/// A symbolic link among the folders between `folder` and the file `name` below it, or nothing.
fs::path link_on_the_way(const fs::path& folder, const fs::path& name) {
  std::error_code ignored;
  for (fs::path inner = name.parent_path(); !inner.empty(); inner = inner.parent_path()) {
    if (fs::is_symlink(folder / inner, ignored)) return folder / inner;
  }
  return {};
}

/// Returns whether no file is left waiting.
bool move_in(const fs::path& scratch) {
  const std::optional<fs::path> main = pending_file(scratch);
  if (!main) return true;
  // The scratch folder may have come in a stranger's archive, and must not reach out of its parent.
  const auto move = [&](const char* side, const fs::path& name) {
    return link_on_the_way(scratch.parent_path(), name).empty() &&
           move_file(scratch / side / name, scratch.parent_path() / name);
  };
  std::error_code error;
  for (const fs::path& name : files_below(scratch / "new", error)) {
    if (!move("new", name)) return false;
  }
  return !error && move("last", *main);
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
void fill_staging(const fs::path& folder, const FillFolder& fill, const fs::path& destination) {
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

void check_place(const fs::path& folder, const fs::path& name) {
  if (is_folder(folder / name)) fail_to_write(folder / name, EISDIR);
  if (const fs::path link = link_on_the_way(folder, name); !link.empty()) {
    fail(Error::Kind::file, "cannot write {}: {} is a link to a folder that others may share; save to a new folder",
         (folder / name).string(), link.string());
  }
  const fs::path inner = folder_of(folder / name);
  if (is_taken(inner) && access((inner / "").c_str(), W_OK) != 0) fail_to_write(folder / name);
}

/// Moves all the files that are there, or none.
void move_out(const std::vector<fs::path>& names, const fs::path& from, const fs::path& to) {
  for (auto name = names.begin(); name != names.end(); ++name) {
    if (!is_taken(from / *name) || move_file(from / *name, to / *name)) continue;
    const int cause = errno;
    const fs::path stuck = from / *name;
    for (auto moved = std::make_reverse_iterator(name); moved != names.rend(); ++moved)
      move_file(to / *moved, from / *moved);
    fail_to_write(stuck, cause);
  }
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

bool is_same_file(const std::string& a, const std::string& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

std::string extension_of(const std::string& path) {
  std::string extension = fs::path(path).extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension;
}

FileReader::FileReader(const std::string& path, std::optional<std::string_view> bytes)
    : path_(path), bytes_(bytes.value_or("")), size_(bytes_.size()) {
  if (bytes) return;
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) fail_to_read(path);
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail(Error::Kind::file, "{} is not a regular file", quote(path));
  }
  size_ = status.st_size;
}

FileReader::~FileReader() {
  if (descriptor_ >= 0) close(descriptor_);
}

void FileReader::read(uint64_t offset, void* destination, uint64_t length) const {
  for (uint64_t done = 0; done < length;) {
    char* rest = static_cast<char*>(destination) + done;
    const ssize_t count = descriptor_ < 0
                              ? static_cast<ssize_t>(bytes_.copy(rest, length - done, std::min(offset + done, size_)))
                              : pread(descriptor_, rest, length - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_to_read(path_, count < 0 ? errno : ENODATA);
    done += count;
  }
}

std::string FileReader::read(uint64_t offset, uint64_t limit) const {
  std::string content(std::min(size_ - std::min(offset, size_), limit), '\0');
  read(offset, content.data(), content.size());
  return content;
}

std::string read_file(const std::string& path) {
  if (is_file(path)) return FileReader(path).read();
  std::ifstream pipe(path, std::ios::binary);
  if (!pipe || is_folder(path)) fail_to_read(path, pipe ? EISDIR : errno);
  return {std::istreambuf_iterator<char>(pipe), {}};
}

void make_folder(const std::string& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error); error) fail_to_write(folder, error.value());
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
  finish_interrupted(parent);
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
  if (!pending_file(path_)) fs::remove_all(path_, ignored);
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
  const std::string staged = scratch.path() + "/file";
  write_to(staged);
  copy_permissions(path, staged);
  if (std::rename(staged.c_str(), path.c_str()) != 0) fail_to_write(path);
}

void replace_file(const std::string& path, std::string_view content) {
  replace_file(path, [&](FileWriter& file) { file.write(content); });
}

void replace_together(const std::string& path, const FillFolder& fill) {
  const fs::path folder = fs::path(path).parent_path();
  const fs::path main = fs::path(path).filename();
  const ScratchFolder holder(folder_of(path), path);
  const fs::path scratch = holder.path();
  make_folder(scratch / "new");
  fill_staging(scratch / "new", fill, folder);
  std::error_code error;
  std::vector<fs::path> names = files_below(scratch / "new", error);
  if (error) fail_to_write(path, error.value());
  std::partition(names.begin(), names.end(), [&](const fs::path& name) { return name == main; });
  for (const fs::path& name : names) {
    check_place(folder, name);
    copy_permissions(folder / name, scratch / "new" / name);
  }
  if (!move_file(scratch / "new" / main, scratch / "last" / main)) fail_to_write(path);
  move_out(names, folder, scratch / "old");
  if (!move_in(scratch)) fail_to_write(text("{}, whose old and new files are in {}", path, holder.path()));
}

void replace_in_folder(const std::string& folder, const std::string& name, const FillFolder& fill) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(fs::path(folder) / name, error).parent_path(), error);
  if (!error) fs::create_directories(target.parent_path(), error);
  if (error) fail_to_write(folder, error.value());
  if (path_exists(target)) {
    finish_interrupted(target.parent_path());
    return replace_together(fs::path(folder) / name, fill);
  }
  const ScratchFolder scratch(target.parent_path(), folder);
  const std::string staged = scratch.path() + "/folder";
  if (mkdir(staged.c_str(), 0777) != 0) fail_to_write(folder);
  fill_staging(staged, fill, folder);
  if (std::rename(staged.c_str(), target.c_str()) != 0) fail_to_write(folder);
}

// A lock, unlike a process id, is gone with its holder, and means the same in every container.
void finish_interrupted(const std::string& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (!is_scratch(entry->path().filename())) continue;
    // Old files that were not put there in this way may be the only copy.
    if (is_taken(entry->path() / "old") && !is_taken(entry->path() / "last")) continue;
    const int descriptor = open(entry->path().c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) continue;
    std::error_code ignored;
    // What another user has left is not to be moved among this one's files.
    struct stat status = {};
    const bool is_own = fstat(descriptor, &status) == 0 && status.st_uid == geteuid();
    if (is_own && flock(descriptor, LOCK_EX | LOCK_NB) == 0 && move_in(*entry)) fs::remove_all(*entry, ignored);
    close(descriptor);
  }
}

}  // namespace regraft
