#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "formats/format.h"
#include "regraft/array.h"
#include "regraft/error.h"

namespace regraft::keras {

class Pipe;

/// The arrays and the text of an HDF5 file from a stranger, but for the optimizer's state. Nothing that the file says
/// can open another or load a plugin. Paths have no leading slash, and the root's is empty.
class Hdf5File {
 public:
  explicit Hdf5File(const ModelSource& source);

  std::vector<std::string> datasets() const;
  Array read(const std::string& dataset) const;
  /// A group's attribute that is a string or a list of them. Empty if there is none.
  /// A list that is too long for one attribute goes on in those with a number after its name.
  std::vector<std::string> strings(const std::string& group, const std::string& attribute) const;

 private:
  void receive(const Pipe& pipe);

  /// One that cannot be read matters only if it is asked for.
  std::map<std::string, std::variant<Array, Error>> datasets_;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> strings_;
};

/// What to write. Paths are as above, and their groups are made as needed.
struct Hdf5Content {
  NamedArrays datasets;
  std::vector<std::string> empty_groups;
  /// Attributes, by group and name.
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> lists;
};

/// The bytes of a file. Dtypes narrower than 32 bits are widened.
std::string encode_hdf5(Hdf5Content content);

}  // namespace regraft::keras
