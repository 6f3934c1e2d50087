#include "io/records.h"

#include <csv.h>
#include <strings.h>
#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <climits>

#include "regraft/message.h"

namespace regraft::data {
namespace {

std::string normalized(std::string_view utf8, const icu::Normalizer2* (*form)(UErrorCode&)) {
  std::string result;
  icu::StringByteSink sink(&result);
  UErrorCode status = U_ZERO_ERROR;
  if (const icu::Normalizer2* normalizer = form(status)) normalizer->normalizeUTF8(0, utf8, sink, nullptr, status);
  if (U_FAILURE(status)) fail(Error::Kind::file, "cannot decode the text: {}", u_errorName(status));
  return result;
}

std::string_view trimmed(std::string_view cell) {
  const auto is_blank = [](char character) { return character == ' ' || character == '\t'; };
  while (!cell.empty() && is_blank(cell.front())) cell.remove_prefix(1);
  while (!cell.empty() && is_blank(cell.back())) cell.remove_suffix(1);
  return cell;
}

class Tokenizer {
 public:
  explicit Tokenizer(char delimiter) : records_{delimiter} {
    csv_init(&parser_, 0);
    csv_set_delim(&parser_, delimiter);
  }
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  ~Tokenizer() { csv_free(&parser_); }

  /// libcsv does not count lines, so it is given one at a time.
  Records read(std::string_view rest, size_t limit = SIZE_MAX) && {
    records_.text.reserve(rest.size());
    for (; !rest.empty() && records_.rows.size() < limit; ++line_) {
      // `find_first_of` would call memchr for each character.
      const auto ends_line = [](char character) { return character == '\n' || character == '\r'; };
      size_t length = std::find_if(rest.begin(), rest.end() - 1, ends_line) - rest.begin() + 1;
      if (rest.substr(length - 1).starts_with("\r\n")) ++length;
      if (row_.fields == 0 && parser_.entry_pos == 0) row_.line = line_;
      if (csv_parse(&parser_, rest.data(), length, add_cell, end_row, this) != length) throw std::bad_alloc();
      rest.remove_prefix(length);
    }
    // A quote inside a cell is plain text, but one that is left open has swallowed the rest.
    csv_set_opts(&parser_, CSV_STRICT | CSV_STRICT_FINI);
    // With the wrong delimiter, a quote may well seem to be open.
    if (csv_fini(&parser_, add_cell, end_row, this) != 0 && limit == SIZE_MAX)
      fail("line {}: a quote is never closed", row_.line);
    return std::move(records_);
  }

 private:
  static void add_cell(void* data, size_t size, void* tokenizer) {
    Tokenizer& self = *static_cast<Tokenizer*>(tokenizer);
    const std::string_view cell = trimmed({static_cast<const char*>(data), size});
    // Spaces come in runs, to line the columns up.
    if (cell.empty() && self.records_.delimiter == ' ') return;
    std::vector<char>& text = self.records_.text;
    text.insert(text.end(), cell.begin(), cell.end());
    self.row_.cells.emplace_back(text.data() + text.size() - cell.size(), cell.size());
    ++self.row_.fields;
  }

  static void end_row(int /*terminator*/, void* tokenizer) {
    Tokenizer& self = *static_cast<Tokenizer*>(tokenizer);
    Record& row = self.row_;
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    if (!row.cells.empty()) self.records_.rows.push_back(row);
    row.cells.clear();
    row.fields = 0;
  }

  csv_parser parser_{};
  Records records_;
  Record row_{};
  int line_ = 1;
};

bool is_digit(char character) { return character >= '0' && character <= '9'; }

/// How many digits lie in cells that are numbers, or nothing if the delimiter leaves the last row whole.
std::optional<int64_t> digits_set_apart(std::string_view text, char delimiter) {
  constexpr size_t kSampledRows = 1000;
  Records sample = Tokenizer(delimiter).read(text, kSampledRows);
  const auto is_comment = [&](const Record& row) { return starts_with_hash(row, delimiter); };
  if (!std::ranges::all_of(sample.rows, is_comment)) std::erase_if(sample.rows, is_comment);
  if (sample.rows.empty() || sample.rows.back().fields < 2) return std::nullopt;
  int64_t digits = 0;
  for (const Record& row : sample.rows) {
    for (const std::string_view cell : row.cells)
      digits += row.fields > 1 && is_number(cell) ? std::ranges::count_if(cell, is_digit) : 0;
  }
  return digits;
}

/// Text may hold any punctuation, so the delimiter is the one that makes the most of the table numbers. In a tie the
/// comma loses, as it may be the decimal mark.
char delimiter_of(std::string_view text) {
  char best = ',';
  std::optional<int64_t> most;
  for (const char candidate : {';', '\t', '|', ',', ' '}) {
    if (candidate == ' ' && most > 0) break;
    if (const std::optional<int64_t> digits = digits_set_apart(text, candidate); digits > most)
      std::tie(best, most) = std::pair(candidate, digits);
  }
  return best;
}

}  // namespace

std::string decode_text(std::string_view bytes) {
  if (bytes.size() > INT_MAX) unsupported("tables over 2 GB are not supported; save the arrays as .npy");
  const auto size = static_cast<int32_t>(bytes.size());
  int32_t mark = 0;
  UErrorCode status = U_ZERO_ERROR;
  std::string converted;
  if (const char* encoding = ucnv_detectUnicodeSignature(bytes.data(), size, &mark, &status))
    bytes = icu::UnicodeString(bytes.data() + mark, size - mark, encoding).toUTF8String(converted);
  if (bytes.find('\0') != std::string_view::npos)
    fail(Error::Kind::file, "expected text, but it holds NUL bytes, as UTF-16 without a byte-order mark does");
  return normalized(bytes, icu::Normalizer2::getNFCInstance);
}

Records read_records(std::string_view bytes) {
  const std::string text = decode_text(bytes);
  return Tokenizer(delimiter_of(text)).read(text);
}

std::optional<double> parse_number(std::string_view cell, char decimal_mark) {
  if (cell.size() == 4 && strncasecmp(cell.data(), "true", 4) == 0) return 1;
  if (cell.size() == 5 && strncasecmp(cell.data(), "false", 5) == 0) return 0;
  if (decimal_mark == '.') return parse_as<double>(cell);
  // Beside decimal commas, a point would separate thousands.
  if (cell.find('.') != std::string_view::npos) return std::nullopt;
  std::string pointed(cell);
  std::ranges::replace(pointed, decimal_mark, '.');
  return parse_as<double>(pointed);
}

bool is_number(std::string_view cell) { return parse_number(cell, '.') || parse_number(cell, ','); }

bool is_words(std::string_view cell) {
  const size_t digit = cell.find_first_not_of("+-., \t");
  if (cell.empty() || (digit < cell.size() && is_digit(cell[digit])) || is_number(cell)) return false;
  constexpr std::string_view kErrors[] = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"};
  return std::ranges::count(kErrors, cell) == 0;
}

bool starts_with_hash(const Record& record, char delimiter) {
  const std::string_view first = record[0];
  if (first == "#") return delimiter == ' ' || record.fields == 1;
  return first.starts_with("# ") || first.starts_with("#\t") || first.starts_with("##");
}

std::string folded(std::string_view word) {
  if (word.ends_with('.')) word.remove_suffix(1);
  return std::string(trimmed(normalized(word, icu::Normalizer2::getNFKCCasefoldInstance)));
}

}  // namespace regraft::data
