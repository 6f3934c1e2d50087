#include "regraft/message.h"

#include <fmt/args.h>

#include <algorithm>
#include <bit>

namespace regraft {
namespace {

/// The length of the printable UTF-8 character that `rest` starts with, or 0.
size_t printable_length(std::string_view rest) {
  const auto lead = static_cast<unsigned char>(rest.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > rest.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(rest[i]);
    if ((next & 0xc0U) != 0x80) return 0;
    code = code << 6U | (next & 0x3fU);
  }
  constexpr uint32_t kLowest[] = {0, 0, 0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= kLowest[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string detail::format(std::string_view pattern, std::initializer_list<Printable> args) {
  fmt::dynamic_format_arg_store<fmt::format_context> store;
  for (const Printable& arg : args) std::visit([&](auto value) { store.push_back(value); }, arg);
  return fmt::vformat(pattern, store);
}

std::string escaped(std::string_view name) {
  std::string result;
  while (!name.empty()) {
    const size_t length = printable_length(name);
    if (length > 0) {
      result += name.substr(0, length);
    } else {
      result += text("\\x{:02x}", static_cast<unsigned>(static_cast<unsigned char>(name.front())));
    }
    name.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string quote(std::string_view name) { return "'" + escaped(name) + "'"; }

std::string quote_all(const std::vector<std::string>& names, size_t limit) {
  if (names.empty()) return "none";
  std::string result;
  for (size_t i = 0; i < std::min(names.size(), limit); ++i) result += (i > 0 ? ", " : "") + quote(names[i]);
  if (names.size() > limit) result += text(" and {} more", names.size() - limit);
  return result;
}

}  // namespace regraft
