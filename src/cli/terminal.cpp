#include "cli/terminal.h"

#include <algorithm>
#include <cstdio>

#include "regraft/message.h"

namespace regraft::cli {
namespace {

/// A longer cell pushes its own row out of line, and not all the others.
constexpr size_t kWidestColumn = 60;

size_t width_of(std::string_view cell) {
  const auto starts_character = [](unsigned char byte) { return (byte & 0xc0U) != 0x80; };
  return std::ranges::count_if(escaped(cell), starts_character);
}

void write_line(std::FILE* stream, std::string_view line) { std::fputs((escaped(line) + "\n").c_str(), stream); }

}  // namespace

void print(std::string_view line) { write_line(stdout, line); }

void print_table(const std::vector<Row>& rows, std::string_view indent) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::clamp(width_of(row[i]), widths[i], kWidestColumn);
  }
  for (const Row& row : rows) {
    std::string line(indent);
    for (size_t i = 0; i < row.size(); ++i) {
      line += row[i];
      if (i + 1 < row.size()) line.append(widths[i] - std::min(width_of(row[i]), widths[i]) + 2, ' ');
    }
    print(line);
  }
}

void print_error(std::string_view message) {
  std::fflush(stdout);
  write_line(stderr, text("regraft: error: {}", message));
}

}  // namespace regraft::cli
