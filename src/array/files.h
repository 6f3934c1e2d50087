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

using WriteContent = std::function<void(FileWriter&)>;

/// Writes beside `path`, and then renames. A symbolic link is followed, and the old file's permissions are kept.
void replace_file(const std::string& path, const WriteContent& write);
void replace_file(const std::string& path, std::string_view content);

using FillFolder = std::function<void(const std::string& folder)>;

/// Has `fill` write into an empty folder beside `path`, and then swaps the two. Whatever was at `path` is deleted, so
/// check first that it may be.
void replace_folder(const std::string& path, const FillFolder& fill);

/// Has `fill` write a file with the name of `path`, and its companions, into an empty folder. They all replace their
/// namesakes beside `path` in one instant, symbolic links included. On a file system without links, nothing is at
/// `path` for as long as the others are a mixture.
void replace_together(const std::string& path, const FillFolder& fill);

}  // namespace regraft
