#pragma once

#include <compare>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "regraft/tensor.h"

namespace regraft::keras {

/// The release of Keras that wrote a file. Where releases compute different things, regraft follows this one.
struct Version {
  int major;
  int minor = 0;
  auto operator<=>(const Version&) const = default;
};

/// The options of a layer. One that is null in the file is absent. A layer within the layer, such as the cell of an
/// RNN, is a part: `cell` is its class, and `cell/units` one of its options.
class Config {
 public:
  /// Asking for one of `tensors`, the arguments that only a run can tell, is an error: no default may stand in for it.
  Config(std::string op, const Attributes& attrs, Version version, std::span<const std::string> tensors = {})
      : op_(std::move(op)), attrs_(&attrs), version_(version), tensors_(tensors) {}

  /// The class.
  const std::string& op() const { return op_; }
  Version version() const { return version_; }
  bool is_keras2() const { return version_.major == 2; }

  Config part(std::string_view name) const;
  /// What the names of this part's options and weights start with.
  const std::string& prefix() const { return prefix_; }

  bool has(std::string_view name) const { return find(name) != nullptr; }
  /// For an option that releases name differently: the name that is present, or else the first.
  std::string_view whichever(std::initializer_list<std::string_view> names) const;

  // Without a fallback, the option is required.

  bool flag(std::string_view name, bool fallback = false) const;
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  double number(std::string_view name, std::optional<double> fallback = {}) const;
  std::string word(std::string_view name, const char* fallback = nullptr) const;
  std::vector<std::string> words(std::string_view name) const;
  /// A number, or lists of them to any depth.
  Array array(std::string_view name) const;
  /// The same, flattened, with -1 for a null.
  Shape integers(std::string_view name, const std::optional<Shape>& fallback = {}) const;
  /// `count` integers, which may be given as one.
  Shape repeated(std::string_view name, int count, std::optional<int64_t> fallback = {}) const;

 private:
  const Attribute* find(std::string_view name) const;
  const Attribute& required(std::string_view name) const;
  [[noreturn]] void refuse(std::string_view name, std::string_view expected) const;

  std::string op_;
  const Attributes* attrs_;
  Version version_;
  std::span<const std::string> tensors_;
  std::string prefix_;
};

/// For a layer with `lora_rank`: "lora_kernel_a" for "kernel" and 'a'.
std::string factor_name(std::string_view weight, char which);
double adapter_scale(const Config& layer);

/// "Conv2DTranspose" as "conv2d_transpose", as Keras names things after their class.
std::string to_snake_case(std::string_view name);
/// The group of a .keras archive for a layer that follows `earlier` others of its class: "dense", "dense_1", ...
std::string name_in_archive(std::string_view op, int earlier);

}  // namespace regraft::keras
