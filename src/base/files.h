#pragma once

#include <functional>
#include <string>
#include <string_view>

// Looking at paths, and writing files so that a crash or a full disk never harms what was there.
namespace regraft {

/// Whether anything has this name, even a broken link.
bool is_taken(const std::string& path);

/// These follow links, and are false for a path that cannot be looked at.
bool path_exists(const std::string& path);
bool is_file(const std::string& path);
bool is_folder(const std::string& path);
bool is_same_file(const std::string& a, const std::string& b);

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

/// A private folder, `.regraft-*.part`, which is removed with all that is in it. So are those beside it that killed
/// processes have left, unless `replace_together` still needs them.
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

/// Has `fill` write a file with the name of `path`, and its companions, into an empty folder. They all replace their
/// namesakes beside `path` in one instant, and other files stay. On a file system without links, nothing is at `path`
/// for as long as the others are a mixture.
void replace_together(const std::string& path, const FillFolder& fill);

/// As `replace_together` for the file `name` in `folder`, which appears whole if it is new.
void replace_in_folder(const std::string& folder, const std::string& name, const FillFolder& fill);

/// Whether a folder is empty, but for what an interrupted replacement has left.
bool is_vacant(const std::string& folder);

}  // namespace regraft
