#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "formats/format.h"
#include "formats/onnx/schema.pb.h"

// The bytes of a model: its own file, and the files of external data beside it.
namespace regraft::onnx {

/// Some bytes that are certain to lie within a file.
struct Extent {
  std::shared_ptr<const FileReader> file;
  uint64_t offset;
  uint64_t length;
};

bool looks_like_model(const ModelSource& source);

/// A parsed model. The raw data of the main graph's initializers stays on disk, to be read straight into arrays.
class ModelFile {
 public:
  explicit ModelFile(const ModelSource& source);

  const std::shared_ptr<proto::ModelProto>& model() const { return model_; }

  /// Where a tensor's raw data is, unless the message itself holds the data. `length` is what the tensor needs.
  std::optional<Extent> locate(const proto::TensorProto& tensor, uint64_t length) const;

 private:
  Extent locate_external(const proto::TensorProto& tensor, uint64_t length) const;

  ModelSource source_;
  std::shared_ptr<proto::ModelProto> model_ = std::make_shared<proto::ModelProto>();
  std::unordered_map<const proto::TensorProto*, Extent> left_on_disk_;
};

}  // namespace regraft::onnx
