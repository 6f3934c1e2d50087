#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "formats/onnx/schema.pb.h"

// The bytes of a model: its own file, and the files of external data beside it.
namespace regraft::onnx {

/// A regular file, open for reading.
class File {
 public:
  explicit File(const std::string& path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  uint64_t size() const { return size_; }
  void read(uint64_t offset, void* destination, uint64_t length) const;

 private:
  int descriptor_;
  uint64_t size_ = 0;
};

/// Some bytes that are certain to lie within a file.
struct Extent {
  std::shared_ptr<const File> file;
  uint64_t offset;
  uint64_t length;
};

/// A parsed model. The raw data of the main graph's initializers stays on disk, to be read straight into arrays.
class ModelFile {
 public:
  explicit ModelFile(const std::string& path);

  const std::shared_ptr<proto::ModelProto>& model() const { return model_; }

  /// Where a tensor's raw data is, unless the message itself holds the data. `length` is what the tensor needs.
  std::optional<Extent> locate(const proto::TensorProto& tensor, uint64_t length) const;

 private:
  Extent locate_external(const proto::TensorProto& tensor, uint64_t length) const;

  std::string path_;
  std::shared_ptr<proto::ModelProto> model_ = std::make_shared<proto::ModelProto>();
  std::unordered_map<const proto::TensorProto*, Extent> left_on_disk_;
};

}  // namespace regraft::onnx
