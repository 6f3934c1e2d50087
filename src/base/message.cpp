#include "regraft/message.h"

#include <fmt/args.h>
#include <unicode/utf8.h>

#include <algorithm>

namespace regraft {

std::string detail::format(std::string_view pattern, std::initializer_list<Printable> args) {
  fmt::dynamic_format_arg_store<fmt::format_context> store;
  for (const Printable& arg : args) std::visit([&](auto value) { store.push_back(value); }, arg);
  return fmt::vformat(pattern, store);
}

std::string escaped(std::string_view name) {
  std::string result;
  for (size_t start = 0, end = 0; start < name.size(); start = end) {
    UChar32 code = 0;
    U8_NEXT(name, end, name.size(), code);
    // An invalid sequence has a negative code.
    const bool is_printable = code >= 0x20 && (code < 0x7f || code >= 0xa0);
    for (const char byte : name.substr(start, end - start))
      result += is_printable ? std::string(1, byte) : text("\\x{:02x}", static_cast<uint8_t>(byte));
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
