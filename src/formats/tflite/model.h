#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regraft/tensor.h"

// A TFLite file as plain structs. All that knows FlatBuffers is behind this header.
namespace regraft::tflite {

/// A value is `scale * (level - zero_point)`. If there are several of each, they lie along `axis`.
struct Quantization {
  std::vector<float> scales = {};
  Shape zero_points = {};
  int64_t axis = 0;
  /// If it is above 0, each run of so many elements has its own instead, and the scales are float16 in the file.
  int64_t block = 0;

  explicit operator bool() const { return !scales.empty(); }
  bool operator==(const Quantization&) const = default;
};

/// A tree with a level for each axis, and then one for each axis of a block.
struct Sparsity {
  /// Dense with this size, or else compressed as the rows of a CSR matrix are.
  struct Level {
    bool is_compressed;
    int64_t size;
    Shape segments;
    Shape indices;
    bool operator==(const Level&) const = default;
  };

  Shape order;
  Shape blocked_axes;
  std::vector<Level> levels;
  bool operator==(const Sparsity&) const = default;
};

struct TensorInfo {
  std::string name;
  /// Unknown for a resource or a variant.
  DType dtype = DType::unknown;
  /// -1 is an open size.
  Shape shape = {};
  size_t buffer = 0;
  Quantization quantization = {};
  std::optional<Sparsity> sparsity = {};
  /// The state of a recurrent op.
  bool is_variable = false;
  /// Why regraft cannot use it, if it cannot.
  std::string obstacle = {};

  /// Where the file has these fields, for saving over them.
  struct Places {
    size_t buffer = 0;
    size_t scales = 0;
    size_t zero_points = 0;
  } places = {};
};

/// An operand that is omitted.
inline constexpr int64_t kNoTensor = -1;

struct Operator {
  /// The name of a built-in op, or of a custom one.
  std::string op;
  Shape inputs = {};
  Shape outputs = {};
  Attributes options = {};
  int version = 1;
  bool is_custom = false;
};

struct Subgraph {
  std::string name = {};
  std::vector<TensorInfo> tensors = {};
  Shape inputs = {};
  Shape outputs = {};
  std::vector<Operator> operators = {};
};

using NamedIndices = std::vector<std::pair<std::string, int64_t>>;

struct Signature {
  std::string key;
  size_t subgraph = 0;
  NamedIndices inputs = {};
  NamedIndices outputs = {};
};

/// It does not own the bytes that it views.
struct Model {
  std::vector<Subgraph> subgraphs = {};
  /// The first is empty.
  std::vector<std::string_view> buffers = {};
  std::vector<Signature> signatures = {};
  /// Buffers by name.
  NamedIndices metadata = {};
  /// The zip archive of label files that may follow the model.
  std::string_view archive = {};
};

bool has_identifier(std::string_view head);

/// Checks every offset and index, but for those of subgraphs in options.
Model decode_model(std::string_view file);
/// Of built-in ops and plain tensors, with no blocks or sparsity.
std::string encode_model(const Model& model);

/// The same file with more buffers. A new root goes before the old tables, so fields that regraft does not know stay.
std::string append_buffers(std::string_view file, const std::vector<std::string>& buffers);

}  // namespace regraft::tflite
