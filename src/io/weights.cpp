// Files of named arrays, and a graph's weights in them.
#include "regraft/weights.h"

#include <algorithm>
#include <fstream>
#include <unordered_map>
#include <unordered_set>

#include "array/arrangement.h"
#include "io/checksum.h"
#include "io/file.h"
#include "io/numpy.h"
#include "io/safetensors.h"
#include "regraft/inspect.h"
#include "regraft/named.h"

namespace regraft {
namespace {

std::string head_of(const std::string& path) {
  std::string head(512, '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head));
  return head;
}

/// An optimizer keeps its count and its state under a scope of its own, such as "adam/".
std::string scope_of(const std::string& name) { return name.substr(0, name.find('/') + 1); }

NamedTensors model_variables(const Graph& graph) {
  NamedTensors variables = variables_of(graph);
  std::erase_if(variables, [&](const auto& variable) {
    const std::string scope = scope_of(variable.first);
    return role_of(variable.second) == TensorRole::state && !scope.empty() && graph.contains(scope + "count") &&
           graph.contains(scope + "learning_rate");
  });
  return variables;
}

/// The variables that a file must have. A SavedModel also holds those of its optimizer and metrics.
NamedTensors required_variables(const Graph& graph) {
  NamedTensors variables = model_variables(graph);
  const Tensors outputs = values_of(graph.outputs());
  if (outputs.empty()) return variables;
  std::unordered_set<Tensor> read;
  for (const Node node : backward_walk({outputs.begin(), outputs.end()}, {.control_edges = true, .bodies = false})) {
    for (const Tensor output : node.outputs()) read.insert(output);
  }
  std::erase_if(variables, [&](const auto& variable) {
    return role_of(variable.second) == TensorRole::state && !read.contains(variable.second);
  });
  return variables;
}

/// Floats may change their precision, and nothing else may change its value.
bool can_replace(const Array& array, const Array& old) {
  if (array.shape() != old.shape()) return false;
  if (is_complex(array.dtype()) || is_complex(old.dtype())) return is_complex(old.dtype());
  if (array.dtype() == old.dtype() || (is_float(array.dtype()) && is_float(old.dtype()))) return true;
  return array.cast(old.dtype()).cast(array.dtype()) == array;
}

Arrangement arrangement_of(Tensor stored) { return Arrangement::of(stored.node().attrs()); }

/// Each in its original arrangement, whatever a conversion has made of that.
NamedArrays read_weights(const Graph& graph, const std::string& path) {
  if (data::is_safetensors(head_of(path))) {
    const data::SafetensorsReader reader(path);
    NamedArrays arrays = reader.read();
    for (auto& [name, array] : arrays) array = Arrangement(reader.arrangement_of(name)).undo(array);
    return arrays;
  }
  if (data::holds_arrays(path)) return data::read_arrays(path);
  if (std::optional<NamedArrays> arrays = read_framework_weights(graph, path)) return std::move(*arrays);
  if (!path_exists(path)) fail(Error::Kind::missing_file, "cannot read {}: there is no such file or checkpoint", path);
  fail(Error::Kind::file, "{} is not safetensors, .npz, a TensorFlow checkpoint or a weights file of Keras", path);
}

}  // namespace

bool data::holds_arrays(const std::string& path) {
  const std::string head = head_of(path);
  // A Keras file is a zip archive too, but one that names no array near its start.
  return is_safetensors(head) ||
         (is_npz(head) && (extension_of(path) == ".npz" || head.find(".npy") != std::string::npos));
}

NamedArrays data::read_arrays(const std::string& path) {
  if (is_file(path) && is_safetensors(head_of(path))) return SafetensorsReader(path).read();
  return decode_file(path, [](std::string_view bytes) {
    if (!is_npz(bytes)) fail(Error::Kind::file, "expected an .npz archive or safetensors");
    return decode_npz(bytes);
  });
}

void data::write_arrays(const std::string& path, const NamedArrays& arrays) {
  const std::string extension = extension_of(path);
  if (arrays.empty()) fail("there are no arrays to write to {}", path);
  if (extension == ".safetensors") return write_safetensors(path, arrays);
  if (extension == ".npz") return replace_file(path, [&](FileWriter& file) { write_npz(file, arrays); });
  if (extension != ".npy" || arrays.size() > 1)
    fail("cannot write {} array(s) to {}; expected .npz, .safetensors, or .npy for one", arrays.size(), path);
  const Npy npy = encode_npy(arrays[0].second);
  replace_file(path, [&](FileWriter& file) {
    file.write(npy.header);
    file.write(bytes_of(npy.array));
  });
}

void Graph::save_weights(const std::string& path) const {
  const NamedTensors variables = model_variables(*this);
  if (is_folder(path)) fail(Error::Kind::file, "cannot write {}: it is a folder; name a file in it", path);
  if (variables.empty()) fail("cannot write {}: the graph has no weights, only constants; save the model", path);
  if (const std::string extension = extension_of(path); extension != ".safetensors" && extension != ".npz") {
    if (write_framework_weights(*this, path)) return;
    fail("cannot tell a format from {}; end it in .safetensors, .npz, .weights.h5 for Keras, or .ckpt for TensorFlow",
         quote(path));
  }
  NamedArrays arrays;
  for (const auto& [name, variable] : variables)
    arrays.emplace_back(name, arrangement_of(variable).undo(variable.value()));
  data::write_arrays(path, arrays);
}

void Graph::load_weights(const std::string& path, bool strict) {
  const NamedArrays arrays = read_weights(*this, path);
  const std::vector<std::string> keys = keys_of(arrays);
  const std::unordered_set<std::string> names(keys.begin(), keys.end());
  std::unordered_map<std::string, Tensor> variables;
  for (const auto& variable : variables_of(*this)) variables.insert(variable);
  // In ONNX, a running mean from TensorFlow has the name of its tensor, which ends in ":0".
  for (const auto& [name, variable] : variables_of(*this)) {
    const std::string other = name.ends_with(":0") ? name.substr(0, name.size() - 2) : name + ":0";
    if (!names.contains(name) && !contains(other)) variables.emplace(other, variable);
  }

  std::unordered_map<Tensor, Array> values;
  std::vector<std::string> unexpected;
  std::string misfits;
  for (const auto& [name, array] : arrays) {
    // What was trained in the graph that wrote the file may be a constant in this one.
    const Tensor stored = variables.contains(name) ? variables[name] : contains(name) ? (*this)[name] : Tensor();
    if (stored && is_stored(stored)) {
      const Arrangement arrangement = arrangement_of(stored);
      const Array value = stored.value();
      const Array old = arrangement.undo(value);
      const bool fits = can_replace(array, old);
      if (!fits) misfits += text("; {} is {} in the file, but {} in the graph", quote(name), array, old);
      values[stored] = fits ? arrangement.apply(array.cast(old.dtype()), value.shape()) : Array();
      continue;
    }
    // A checkpoint also holds its optimizer's state, and PyTorch counts the batches that a norm has seen.
    const bool is_optimizers = !scope_of(name).empty() && names.contains(scope_of(name) + "count");
    if (!is_optimizers && !name.ends_with("num_batches_tracked")) unexpected.push_back(name);
  }
  NamedTensors missing = required_variables(*this);
  std::erase_if(missing, [&](const auto& variable) { return values.contains(variable.second); });

  // A file of which nothing fits is a slip, however lenient the caller.
  if (strict || values.empty()) {
    constexpr size_t kMostNamed = 20;
    if (!unexpected.empty()) misfits = text("; the graph has no {}{}", quote_all(unexpected, kMostNamed), misfits);
    if (!missing.empty()) misfits = text("; the file has no {}{}", quote_all(keys_of(missing), kMostNamed), misfits);
  }
  if (!misfits.empty()) fail("the weights in {} do not fit the graph: {}", path, misfits.substr(2));
  for (const auto& [stored, value] : values) assign(stored, value);
}

}  // namespace regraft
