#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "regraft/notes.h"

// All that the command prints passes through here, where control characters are escaped: a model's names are anyone's.
namespace regraft::cli {

using Row = std::vector<std::string>;

/// One line on stdout.
void print(std::string_view line = {});

/// Aligned columns on stdout.
void print_table(const std::vector<Row>& rows, std::string_view indent = {});

void print_error(std::string_view message);

}  // namespace regraft::cli
