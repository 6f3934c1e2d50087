#pragma once

#include "formats/tflite/builder.h"

namespace regraft::tflite {

/// Puts the float ops that lie between DEQUANTIZE and QUANTIZE on integers, and stores each other weight in the
/// smallest dtype that holds it. Results move by no more than the runtime's own rounding.
void use_integer_kernels(ModelBuilder& file);

}  // namespace regraft::tflite
