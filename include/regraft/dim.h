#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace regraft {

class Dim;

/// Whether the two are certain to be equal. False means "different or undecided".
bool operator==(const Dim& a, const Dim& b);

Dim operator+(const Dim& a, const Dim& b);
Dim operator-(const Dim& a, const Dim& b);
Dim operator*(const Dim& a, const Dim& b);
/// Rounds down.
Dim operator/(const Dim& a, const Dim& b);
Dim min(const Dim& a, const Dim& b);
Dim max(const Dim& a, const Dim& b);
std::string to_string(const Dim& dim);

/// The size of one axis: a constant, an expression over named sizes such as `2*batch`, or unknown.
class Dim {
 public:
  // Implicit, so that a shape reads {"batch", 3, Dim::unknown()}.
  template <std::integral T>
  Dim(T size) : constant_(static_cast<int64_t>(size)) {}
  Dim(const std::string& symbol);
  Dim(const char* symbol) : Dim(std::string(symbol)) {}

  /// A size of which nothing is known: it equals no size, not even itself.
  static Dim unknown();

  bool is_static() const { return !terms_; }
  bool is_unknown() const;
  /// The constant. Throws unless is_static().
  int64_t size() const;
  /// The name, if this is a lone symbol that a user or a file chose.
  std::optional<std::string> name() const;

  /// Whether this is certain to be at least zero, given that every symbol is.
  bool is_nonnegative() const;

 private:
  friend bool operator==(const Dim&, const Dim&);
  friend Dim operator+(const Dim&, const Dim&);
  friend Dim operator-(const Dim&, const Dim&);
  friend Dim operator*(const Dim&, const Dim&);
  friend Dim operator/(const Dim&, const Dim&);
  friend Dim min(const Dim&, const Dim&);
  friend Dim max(const Dim&, const Dim&);
  friend std::string to_string(const Dim&);
  friend struct Atoms;
  struct Polynomial;
  explicit Dim(Polynomial polynomial);
  Polynomial polynomial() const;

  int64_t constant_ = 0;
  std::shared_ptr<const Polynomial> terms_;
};

using Dims = std::vector<Dim>;
/// A shape whose rank may be unknown too.
using PartialShape = std::optional<Dims>;

std::string to_string(const Dims& dims);

}  // namespace regraft

#pragma GCC visibility pop
