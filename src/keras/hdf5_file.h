#pragma once

#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "regraft/array.h"

namespace regraft::keras {

/// An HDF5 file from a stranger. Nothing that it says can make the library open another file or load a plugin.
/// Paths have no leading slash, and the root's is empty.
class Hdf5File {
 public:
  /// With `image`, an array of bytes, the file is read from there, and `path` must lead nowhere.
  explicit Hdf5File(const std::string& path, Array image = {});

  const std::set<std::string>& datasets() const { return datasets_; }
  Array read(const std::string& dataset) const;
  /// A group's attribute that is a string or a list of them. Empty if either is missing.
  std::vector<std::string> strings(const std::string& group, const std::string& attribute) const;

 private:
  /// Few builds of the library are thread-safe, and all print their errors unless told not to.
  class Session {
   public:
    Session();
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;
    ~Session();

   private:
    std::lock_guard<std::mutex> lock_;
    int (*printer_)(int64_t, void*) = nullptr;
    void* printer_data_ = nullptr;
  };

  /// Owns one of the library's identifiers.
  class Handle {
   public:
    explicit Handle(int64_t id);
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;
    ~Handle();
    operator int64_t() const { return id_; }

   private:
    int64_t id_;
  };

  int64_t open_file(const std::string& path);
  Handle open(const std::string& path) const;
  void list(const std::string& group, size_t depth, uint64_t& links_left);

  Session session_;
  Array image_;
  Handle file_;
  std::set<std::string> groups_;
  std::set<std::string> datasets_;
};

}  // namespace regraft::keras
