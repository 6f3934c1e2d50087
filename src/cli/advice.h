#pragma once

#include <string>
#include <string_view>

namespace regraft::cli {

/// The library's advice may name a call, or an option of another command. This puts it in terms that `command` takes.
std::string in_terms_of(std::string_view command, std::string message);

}  // namespace regraft::cli
