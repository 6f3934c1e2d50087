#include "formats/fixed_values.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "array/convert.h"

namespace regraft {
namespace {

double element(const Array& array, int64_t index) {
  double value = 0;
  convert(static_cast<const char*>(array.data()) + index * size_of(array.dtype()), array.dtype(), &value,
          DType::float64, 1);
  return value;
}

/// Whether `test(line)` holds for the elements along an axis, at every position of the others.
bool holds_along(const Array& array, int axis, const std::function<bool(const std::vector<double>&)>& test) {
  const int64_t length = array.shape()[axis];
  const int64_t stride = element_count(Shape(array.shape().begin() + axis + 1, array.shape().end()));
  std::vector<double> line(length);
  for (int64_t i = 0; i < array.size() / length; ++i) {
    for (int64_t k = 0; k < length; ++k) line[k] = element(array, (i / stride * length + k) * stride + i % stride);
    if (!test(line)) return false;
  }
  return true;
}

double dot(const double* a, const double* b, size_t count) {
  double total = 0;
  for (size_t i = 0; i < count; ++i) total += a[i] * b[i];
  return total;
}

/// Any wave has `x[t - 1] + x[t + 1] = 2 cos(frequency) x[t]`. Gives that cosine.
std::optional<double> cosine_of_wave(const std::vector<double>& x, double tolerance) {
  const size_t inner = x.size() - 2;
  const double energy = dot(&x[1], &x[1], inner);
  const double cosine = energy > 0 ? (dot(x.data(), &x[1], inner) + dot(&x[2], &x[1], inner)) / (2 * energy) : 1;
  for (size_t t = 1; t <= inner; ++t) {
    if (!(std::abs(x[t - 1] + x[t + 1] - 2 * cosine * x[t]) <= 4 * tolerance)) return std::nullopt;
  }
  return cosine;
}

/// A sine and its cosine have squares that add up to 1, also where positions have several axes. A row may be padding.
bool holds_pairs(const std::vector<double>& row, double tolerance) {
  const double energy = dot(row.data(), row.data(), row.size());
  const auto size = static_cast<double>(row.size());
  return energy == 0 || std::abs(energy - size / 2) <= tolerance * size + static_cast<double>(row.size() % 2) / 2;
}

/// The words of a name's last part, in lower case.
std::vector<std::string> last_words(std::string_view name) {
  name = name.substr(0, name.rfind(":0"));
  std::vector<std::string> words(1);
  for (const char letter : name.substr(name.find_last_of("./") + 1)) {
    const auto byte = static_cast<unsigned char>(letter);
    if (std::isalpha(byte) != 0) {
      words.back() += static_cast<char>(std::tolower(byte));
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.size() > 1 && words.back().empty()) words.pop_back();
  return words;
}

bool ends_in(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::count(endings, last_words(name).back()) > 0;
}

/// Data that no weight has touched.
struct Raw {
  bool is_image = false;
  bool is_centred = false;
  /// What has shifted or scaled it, and is not named as a statistic.
  std::vector<const ir::Node*> presumed = {};
};

bool normalizes(const ir::Node& leaf, Arithmetic how, const Raw& data) {
  constexpr int64_t kMostChannels = 4;
  const Array value = leaf.cell->read();
  const std::string& name = leaf.output()->name();
  if (is_named_as_statistic(name)) return true;
  // TensorFlow names a literal after the argument that it was given as.
  const bool is_literal = name.find("BiasAdd/bias") != std::string::npos;
  if (!is_literal && ends_in(name, {"weight", "kernel", "gamma", "bias", "beta"})) return false;
  if (std::ranges::count(value.shape(), value.size()) == 0) return false;
  // Layers multiply and add. They hardly ever learn what to subtract, or what to divide by.
  if (how == Arithmetic::subtract || how == Arithmetic::divide) return true;
  const bool is_fresh = is_uniform(value) && element(value, 0) == (how == Arithmetic::multiply ? 1 : 0);
  const bool scales_centred = how == Arithmetic::multiply && data.is_centred;
  return !is_fresh && (scales_centred || (data.is_image && value.size() <= kMostChannels));
}

constexpr std::pair<ir::Role, std::string_view> kRoles[] = {
    {ir::Role::constant, "constant"}, {ir::Role::state, "state"}, {ir::Role::weight, "weight"}};

}  // namespace

bool is_uniform(const Array& value) {
  const auto* bytes = static_cast<const char*>(value.data());
  const size_t step = size_of(value.dtype());
  return value.size() <= 1 || std::memcmp(bytes, bytes + step, value.bytes() - step) == 0;
}

bool is_sinusoidal(const Array& value) {
  constexpr int64_t kShortest = 4;
  const Shape& shape = value.shape();
  if (std::ranges::count_if(shape, [](int64_t size) { return size > 1; }) < 2 || value.size() == 0) return false;
  double largest = 0;
  bool has_fraction = false;
  for (int64_t i = 0; i < value.size() && largest <= 1; ++i) {
    const double size = std::abs(element(value, i));
    largest = std::max(largest, size);
    has_fraction |= size != 0 && size != 1;
  }
  if (largest > 1 || largest < 0.8 || !has_fraction || is_uniform(value)) return false;

  const double rounding = size_of(value.dtype()) > 2 ? 1e-6 : value.dtype() == DType::float16 ? 5e-4 : 4e-3;
  for (int axis = 0; axis < value.rank(); ++axis) {
    if (shape[axis] < kShortest) continue;
    // An angle in float32 loses digits as it grows.
    const double tolerance = rounding + 2e-7 * static_cast<double>(shape[axis]);
    bool bends = false;
    const auto is_wave = [&](const std::vector<double>& line) {
      const std::optional<double> cosine = cosine_of_wave(line, tolerance);
      bends |= cosine && *cosine < 0.9;
      return cosine.has_value();
    };
    if (holds_along(value, axis, is_wave) && bends) return true;
    if (holds_along(value, axis, [&](const auto& row) { return holds_pairs(row, rounding); }) &&
        (shape[axis] % 2 == 0 || shape[axis] > 4 * kShortest)) {
      return true;
    }
  }
  return false;
}

bool is_mask(const Array& array) {
  constexpr double kHuge = 1e4;
  bool has_zero = false;
  bool has_other = false;
  for (int64_t i = 0; i < array.size(); ++i) {
    const double value = element(array, i);
    if (value != 0 && value != 1 && value > -kHuge) return false;
    (value == 0 ? has_zero : has_other) = true;
  }
  return has_zero && has_other;
}

bool is_named_as_statistic(std::string_view name) {
  // A policy or an autoencoder learns a `log_std`.
  return ends_in(name, {"mean", "std", "stddev", "var", "variance"}) &&
         std::ranges::count(last_words(name), "log") == 0;
}

std::unordered_set<const ir::Node*> input_normalizers(const ir::Nodes& nodes,
                                                      const std::function<Arithmetic(const ir::Node&)>& arithmetic_of) {
  std::unordered_set<const ir::Node*> normalizers;
  std::unordered_map<Tensor, Raw> raw;
  // What is computed from literals, or from those and one stored tensor.
  std::unordered_map<Tensor, const ir::Node*> stored;
  for (const ir::Node* node : nodes) {
    if (node->role == ir::Role::input) {
      raw[node->output()] = {.is_image = node->output()->declared.shape.value_or(Dims()).size() >= 4};
      continue;
    }
    const ir::Node* leaf =
        node->cell && is_float(node->output()->declared.dtype) && node->cell->read().size() > 1 ? node : nullptr;
    std::optional<Raw> data;
    bool is_mixed = !node->regions.empty();
    for (const Tensor input : node->inputs()) {
      if (raw.contains(input)) {
        data = data.value_or(raw.at(input));
      } else if (const auto found = stored.find(input); found == stored.end() || (leaf && found->second)) {
        is_mixed |= static_cast<bool>(input);
      } else if (found->second) {
        leaf = found->second;
      }
    }
    if (is_mixed) continue;
    const Arithmetic how = arithmetic_of(*node);
    // What feeds such a function, as the centres and widths of a radial basis do, is a layer itself.
    if (data && (how == Arithmetic::nonlinear ||
                 (how == Arithmetic::multiply && node->inputs().front() == node->inputs().back()))) {
      for (const ir::Node* presumed : data->presumed) normalizers.erase(presumed);
    }
    if (data && leaf) {
      const bool commutes = how == Arithmetic::add || how == Arithmetic::multiply;
      if (how == Arithmetic::other || how == Arithmetic::nonlinear || (!commutes && !raw.contains(node->input(0))) ||
          !normalizes(*leaf, how, *data))
        continue;
      normalizers.insert(leaf);
      if (!is_named_as_statistic(leaf->output()->name())) data->presumed.push_back(leaf);
      data->is_centred = how == Arithmetic::subtract || how == Arithmetic::add;
    }
    for (const Tensor output : node->outputs()) {
      if (data) raw[output] = *data;
      if (!data) stored[output] = leaf;
    }
  }
  return normalizers;
}

std::string word_for_role(const ir::Node& leaf) {
  const Array value = leaf.cell->read();
  if (!is_float(value.dtype()) || (leaf.role == ir::Role::constant && value.rank() == 0)) return {};
  return std::string(std::ranges::find(kRoles, leaf.role, &std::pair<ir::Role, std::string_view>::first)->second);
}

std::optional<ir::Role> role_for_word(std::string_view word) {
  const auto* found = std::ranges::find(kRoles, word, &std::pair<ir::Role, std::string_view>::second);
  return found == std::end(kRoles) ? std::nullopt : std::optional(found->first);
}

}  // namespace regraft
