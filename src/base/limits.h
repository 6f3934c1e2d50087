#pragma once

#include <cstddef>
#include <string_view>

#include "regraft/limits.h"

// Where the limits are enforced. Each refusal names the setting that raises its limit.
namespace regraft {

/// Counts bytes against the memory limit until `release_memory`, or throws.
void reserve_memory(size_t bytes);
void release_memory(size_t bytes);
/// For memory that no Array will own: throws unless this much more would fit.
void check_memory(size_t bytes);

/// `what` is a plural, such as "subgraphs".
void check_nesting(size_t depth, std::string_view what);
void check_node_count(int64_t count);

}  // namespace regraft
