#pragma once

#include <functional>

#include "io/examples.h"

namespace regraft::data {

/// `feed_labels` moves them among the arrays: first those for training, and then any for validation.
Datasets bind_examples(const Source& source, const std::optional<Source>& validation, const Wanted& wanted,
                       const std::function<void(Examples&)>& feed_labels);

/// LoadOptions::classes.
const std::vector<std::string>& chosen_classes(const Source& source);

}  // namespace regraft::data
