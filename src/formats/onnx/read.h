#pragma once

#include "formats/format.h"

namespace regraft::onnx {

bool sniff(const ModelSource& source);
void read(const ModelSource& source, const LoadOptions& options, const Graph& result);

}  // namespace regraft::onnx
