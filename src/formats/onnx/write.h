#pragma once

#include "formats/format.h"

// Nodes from ONNX files are written as they were read, where the opset allows. All others are lowered and raised.
namespace regraft::onnx {

void write(const SaveRequest& request, const std::string& path);
void encode(const SaveRequest& request, const ByteSink& sink);

}  // namespace regraft::onnx
