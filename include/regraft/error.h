#pragma once

#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)

namespace regraft {

/// Every failure that regraft reports. The message is one line, and names the file, node or tensor at fault.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    invalid,         ///< A bad argument, shape or model.
    dtype,           ///< An array or tensor of the wrong element type.
    not_found,       ///< A name that the graph or the file does not have.
    missing_file,    ///< A path that leads nowhere.
    file,            ///< A file that cannot be read or written.
    unsupported,     ///< A valid op, attribute value or dtype that regraft does not implement.
    needs_constant,  ///< An operand, such as a list of axes, that must be known before the run and is not.
    memory,          ///< More memory than is allowed or available.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

  /// The same error with `context: ` in front.
  Error within(const std::string& context) const { return {kind_, context + ": " + what()}; }

 private:
  Kind kind_;
};

}  // namespace regraft

#pragma GCC visibility pop
