#pragma once

#include <string>
#include <utility>
#include <vector>

#include "regraft/array.h"

// Recognising a tensor's name after it has been through another format.
namespace regraft::verify {

/// The positions of the names that mean the same tensor, each at most once. Equal names pair first. The rest may
/// differ by a ":0", by an "/axes_0312", and last by their punctuation, if that leaves only one on each side.
std::vector<std::pair<size_t, size_t>> match_names(const std::vector<std::string>& a,
                                                   const std::vector<std::string>& b);

/// The transpose that a name such as "x/axes_0312" says was applied to x, or else the identity of this rank.
Shape axes_in(const std::string& name, int rank);

}  // namespace regraft::verify
