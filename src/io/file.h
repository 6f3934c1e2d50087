#pragma once

#include "base/files.h"
#include "regraft/data.h"

namespace regraft::data {

/// Puts the path before any error of `use` that is about the file.
template <class Use>
auto about_file(const std::string& path, const Use& use) {
  try {
    return use();
  } catch (const UsageError&) {
    throw;
  } catch (const Error& error) {
    throw error.within(path);
  }
}

/// Calls `decode` with the file's contents.
template <class Decode>
auto decode_file(const std::string& path, const Decode& decode) {
  const std::string bytes = read_file(path);
  return about_file(path, [&] { return decode(std::string_view{bytes}); });
}

}  // namespace regraft::data
