#pragma once

#include <span>

#include "formats/format.h"

namespace regraft {

/// In the order in which they are sniffed.
std::span<const Format> model_formats();
std::span<const WeightsFormat> weights_formats();

bool has_extension(const std::string& path, const Extensions& extensions);

/// The model that a path stands for, such as the newest version in a folder that is served. By default, itself.
std::string locate_model(const std::string& path);
/// The folder that a path stands for if it is the main file of a model that is one. Else the path itself.
std::string whole_model(const std::string& path, const std::optional<std::string>& format);

}  // namespace regraft
