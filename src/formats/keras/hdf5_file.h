#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "regraft/array.h"
#include "regraft/error.h"

namespace regraft::keras {

class Pipe;

/// The arrays and the text of an HDF5 file from a stranger, but for the optimizer's state. Nothing that the file says
/// can open another or load a plugin. Paths have no leading slash, and the root's is empty.
class Hdf5File {
 public:
  /// With `image`, an array of bytes, the file is read from there, and `path` must lead nowhere.
  explicit Hdf5File(const std::string& path, const Array& image = {});

  std::vector<std::string> datasets() const;
  Array read(const std::string& dataset) const;
  /// A group's attribute that is a string or a list of them. Empty if there is none.
  std::vector<std::string> strings(const std::string& group, const std::string& attribute) const;

 private:
  void receive(const Pipe& pipe);

  /// One that cannot be read matters only if it is asked for.
  std::map<std::string, std::variant<Array, Error>> datasets_;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> strings_;
};

}  // namespace regraft::keras
