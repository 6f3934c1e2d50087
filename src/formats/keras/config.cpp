#include "formats/keras/config.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "regraft/message.h"

namespace regraft::keras {

Config Config::part(std::string_view name) const {
  Config inner = *this;
  inner.op_ = word(name, "");
  inner.prefix_ += text("{}/", name);
  return inner;
}

std::string_view Config::whichever(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    if (has(name)) return name;
  }
  return *names.begin();
}

bool Config::flag(std::string_view name, bool fallback) const { return has(name) ? number(name) != 0 : fallback; }

int64_t Config::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return repeated(name, 1, fallback)[0];
}

double Config::number(std::string_view name, std::optional<double> fallback) const {
  if (fallback && !has(name)) return *fallback;
  const Array value = array(name);
  if (value.size() != 1) refuse(name, "one number");
  return value.to_doubles()[0];
}

std::string Config::word(std::string_view name, const char* fallback) const {
  if (fallback && !has(name)) return fallback;
  if (const auto* value = std::get_if<std::string>(&required(name))) return *value;
  refuse(name, "a string");
}

std::vector<std::string> Config::words(std::string_view name) const {
  if (const auto* values = std::get_if<std::vector<std::string>>(&required(name))) return *values;
  refuse(name, "a list of strings");
}

Array Config::array(std::string_view name) const {
  const Attribute& value = required(name);
  if (const auto* truth = std::get_if<bool>(&value)) return Array::scalar(*truth);
  if (const auto* whole = std::get_if<int64_t>(&value)) return Array::scalar(*whole);
  if (const auto* real = std::get_if<double>(&value)) return Array::scalar(*real);
  if (const auto* wholes = std::get_if<Shape>(&value)) return Array(*wholes);
  if (const auto* reals = std::get_if<std::vector<double>>(&value)) return Array(*reals);
  if (const auto* nested = std::get_if<Array>(&value)) return *nested;
  refuse(name, "numeric");
}

Shape Config::integers(std::string_view name, const std::optional<Shape>& fallback) const {
  if (fallback && !has(name)) return *fallback;
  if (const auto* shape = std::get_if<PartialShape>(&required(name)); shape && *shape) {
    Shape sizes;
    for (const Dim& size : **shape) sizes.push_back(size.is_static() ? size.size() : -1);
    return sizes;
  }
  const Array value = array(name);
  // Bounded, so that lowerings may multiply them.
  for (const double element : value.to_doubles()) {
    if (!(std::abs(element) <= INT32_MAX) || element != std::floor(element)) refuse(name, "made of 32-bit integers");
  }
  return value.to_integers();
}

Shape Config::repeated(std::string_view name, int count, std::optional<int64_t> fallback) const {
  Shape values = fallback && !has(name) ? Shape{*fallback} : integers(name);
  if (values.size() == 1) values = Shape(count, values[0]);
  if (std::ssize(values) != count) refuse(name, count == 1 ? "one integer" : text("{} integers", count));
  return values;
}

const Attribute* Config::find(std::string_view name) const {
  const auto entry = attrs_->find(prefix_ + std::string(name));
  if (entry != attrs_->end()) return &entry->second;
  if (prefix_.empty() && std::ranges::count(tensors_, name) > 0) {
    unsupported("its argument {} is a symbolic tensor, and must be a constant; write a SavedModel with model.export()",
                quote(name));
  }
  return nullptr;
}

const Attribute& Config::required(std::string_view name) const {
  if (const Attribute* value = find(name)) return *value;
  refuse(name, "given");
}

void Config::refuse(std::string_view name, std::string_view expected) const {
  fail("the option {} must be {}", quote(prefix_ + std::string(name)), expected);
}

std::string factor_name(std::string_view weight, char which) { return text("lora_{}_{}", weight, which); }

double adapter_scale(const Config& layer) {
  return layer.number("lora_alpha", layer.number("lora_rank")) / layer.number("lora_rank");
}

std::string to_snake_case(std::string_view name) {
  const auto is_small = [&](size_t i) { return i < name.size() && name[i] >= 'a' && name[i] <= 'z'; };
  std::string snake;
  for (size_t i = 0; i < name.size(); ++i) {
    const auto letter = static_cast<unsigned char>(name[i]);
    if (i > 0 && std::isupper(letter) && (is_small(i - 1) || is_small(i + 1))) snake += '_';
    snake += static_cast<char>(std::tolower(letter));
  }
  return snake;
}

std::string name_in_archive(std::string_view op, int earlier) {
  const std::string name = to_snake_case(op == "GroupQueryAttention" ? "GroupedQueryAttention" : op);
  return earlier == 0 ? name : text("{}_{}", name, earlier);
}

}  // namespace regraft::keras
