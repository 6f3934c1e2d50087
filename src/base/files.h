#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

// Looking at paths, reading files, and writing them so that a crash or a full disk never harms what was there.
namespace regraft {

/// Whether anything has this name, even a broken link.
bool is_taken(const std::string& path);

/// These follow links, and are false for a path that cannot be looked at.
bool path_exists(const std::string& path);
bool is_file(const std::string& path);
bool is_folder(const std::string& path);
bool is_same_file(const std::string& a, const std::string& b);

/// In lower case, with its dot.
std::string extension_of(const std::string& path);

/// A regular file that is open for reading, or bytes in memory that stand for one. Errors name the file.
class FileReader {
 public:
  explicit FileReader(const std::string& path, std::optional<std::string_view> bytes = {});
  FileReader(const FileReader&) = delete;
  FileReader& operator=(const FileReader&) = delete;
  ~FileReader();

  uint64_t size() const { return size_; }
  /// Throws unless the file has all of these bytes.
  void read(uint64_t offset, void* destination, uint64_t length) const;
  /// Up to `limit` bytes.
  std::string read(uint64_t offset = 0, uint64_t limit = UINT64_MAX) const;

 private:
  std::string path_;
  std::string_view bytes_;
  int descriptor_ = -1;
  uint64_t size_ = 0;
};

/// All that a file holds, or a pipe gives.
std::string read_file(const std::string& path);

/// Makes a folder, with those above it.
void make_folder(const std::string& folder);

/// A file being written. Every failure is an Error that names it.
class FileWriter {
 public:
  /// Messages call the file `name`.
  FileWriter(const std::string& path, std::string name);
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;
  ~FileWriter();

  void write(std::string_view bytes);
  size_t size() const { return size_; }
  /// Returns once the bytes are on the disk.
  void finish();

 private:
  std::string name_;
  int descriptor_;
  size_t size_ = 0;
};

/// A private folder, `.regraft-*.part`, which is removed with all that is in it. Making one calls `finish_interrupted`
/// on its parent.
class ScratchFolder {
 public:
  /// A failure is reported as one to write `purpose`.
  ScratchFolder(const std::string& parent, const std::string& purpose);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
  /// Holds the lock that tells others that the folder is in use.
  int descriptor_ = -1;
};

using WriteContent = std::function<void(FileWriter&)>;

/// Writes beside `path`, and then renames. The old file's permissions are kept. A symbolic link is itself replaced,
/// since others may share what it leads to, as in a hub's cache.
void replace_file(const std::string& path, const WriteContent& write);
void replace_file(const std::string& path, std::string_view content);

using FillFolder = std::function<void(const std::string& folder)>;

/// Has `fill` write a file with the name of `path`, and its companions, into an empty folder. They replace their
/// namesakes beside `path`, and other files stay. Nothing is at `path` for as long as the others are a mixture.
void replace_together(const std::string& path, const FillFolder& fill);

/// As `replace_together` for the file `name` in `folder`, which appears whole if it is new.
void replace_in_folder(const std::string& folder, const std::string& name, const FillFolder& fill);

/// Completes the replacements in `folder` that killed processes had begun, and clears their scratch folders.
void finish_interrupted(const std::string& folder);

}  // namespace regraft
