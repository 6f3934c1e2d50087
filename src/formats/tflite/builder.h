#pragma once

#include <deque>
#include <string>
#include <unordered_map>

#include "formats/names.h"
#include "formats/tflite/model.h"

namespace regraft::tflite {

/// A model in the making, and the bytes that it views.
class ModelBuilder {
 public:
  Model model = {.buffers = {{}}};

  /// Gives it a name of its own, and returns its index.
  int64_t add_tensor(Subgraph& subgraph, TensorInfo tensor);
  void reserve_name(const std::string& name) { names_.claim(name); }

  /// Equal bytes are stored once.
  size_t add_buffer(const Array& value);
  size_t add_buffer(std::string bytes);

  /// Of operators, tensors and buffers.
  void remove_unused();

 private:
  size_t index_of(std::string_view bytes);

  NameSet names_;
  std::deque<Array> arrays_;
  std::deque<std::string> encoded_;
  std::unordered_map<std::string_view, size_t> buffers_;
};

}  // namespace regraft::tflite
