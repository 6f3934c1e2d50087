#include <gtest/gtest.h>

#include <filesystem>

#include "base/files.h"
#include "targets.h"

namespace regraft::fuzz {
namespace {

TEST(Fuzzing, InputsThatOnceDidHarmAreReadOrRefused) {
  int count = 0;
  for (const auto& file : std::filesystem::recursive_directory_iterator(REGRAFT_FOUND_INPUTS)) {
    if (!file.is_regular_file()) continue;
    const std::string target = file.path().parent_path().filename();
    EXPECT_NO_THROW(try_input(target, read_file(file.path()))) << file.path();
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace regraft::fuzz
