#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/format.h"
#include "formats/onnx/schema.pb.h"
#include "regraft/array.h"

namespace regraft::onnx {

/// A model whose tensors do not hold their elements yet, so that those are never copied.
struct ExportedModel {
  std::unique_ptr<proto::ModelProto> model = std::make_unique<proto::ModelProto>();
  /// Each tensor lies somewhere in `model`.
  std::vector<std::pair<proto::TensorProto*, Array>> values;

  /// Sets the type of the tensor, and notes its elements.
  void fill(proto::TensorProto& tensor, const Array& value);
};

/// The bytes of one file. Throws if they exceed 2 GiB.
void serialize(ExportedModel exported, const ByteSink& sink);

/// Writes one file, or if that would exceed 2 GiB, also `path`.data.
void store(ExportedModel exported, const std::string& path);

}  // namespace regraft::onnx
