#pragma once

#include <optional>
#include <string>

namespace regraft {

/// Throws if `path` is a folder that saving a model there would refuse to replace.
void check_destination(const std::string& path);

/// The path itself, or for the `saved_model.pb` of a SavedModel its folder, unless another format is asked for.
std::string model_path(const std::string& path, const std::optional<std::string>& format);

}  // namespace regraft
